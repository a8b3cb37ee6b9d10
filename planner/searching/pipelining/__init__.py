"""Decides whether to pipeline, along which axis, and with how many microbatches.

The plan without a pipeline comes first. Only if an outlook says that one could beat it are a few
searched, each with its own shardings and its own choice of what to keep.
"""
