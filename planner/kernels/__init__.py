"""Fused attention: its primitives, what a backend's kernel must do, and a kernel in plain JAX."""
