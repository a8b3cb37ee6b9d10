"""primitive -> factor rule, with one file for each family of primitives."""
