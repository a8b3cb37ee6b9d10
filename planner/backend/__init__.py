"""The plugin contract, the registry of backends, and the reader of compiled modules."""
