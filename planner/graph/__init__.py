"""jaxpr -> a flat list of operations over numbered values."""
