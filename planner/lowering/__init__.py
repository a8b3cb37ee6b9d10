"""graph + choices -> a function annotated with shardings."""
