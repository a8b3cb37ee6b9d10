"""Plain data -> text."""
