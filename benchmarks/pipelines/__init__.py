"""Checks pipelines against the compiler, a slowed link, published runs and MaxText's own."""
