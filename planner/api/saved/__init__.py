"""Plans as documents: saved, loaded and cached."""
