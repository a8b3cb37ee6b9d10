"""Works out what `jax.jit` would make of a step, with no search and no compiler."""
