"""Cuts a batch, or a loss's sequence, into parts that run in turn: a mesh axis in time."""
