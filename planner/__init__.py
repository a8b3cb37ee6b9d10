"""Finds the shardings for a JAX function."""
