"""Layouts, an operation's candidates, and routes between layouts."""
