"""Rewrites what a backward pass gets from its forward pass: kept, offloaded or recomputed."""
