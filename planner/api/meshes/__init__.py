"""Lays a mesh on a `Cluster`: which shape, and on which devices."""
