"""Sets the planner's choices of recomputation, offload and microbatches against hand-tuned ones."""
