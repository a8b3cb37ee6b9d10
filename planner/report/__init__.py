"""Plain data -> text and HTML."""
