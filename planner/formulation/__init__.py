"""graph + candidates + constraints + costs -> `Problem`, and its answer -> `Schedule`."""
