"""Profiles, topologies and the cost model."""
