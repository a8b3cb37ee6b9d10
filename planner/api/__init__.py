"""`search`, `Plan` and `Cluster`, and look-up by name."""
