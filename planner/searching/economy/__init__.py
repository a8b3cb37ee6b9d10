"""Chooses what a step holds in memory: recomputation, offload and microbatches.

These change the graph, and so come before the ILP. They are chosen as if everything were split
evenly, and chosen again when the ILP's plan shows how much memory that really leaves.
"""
