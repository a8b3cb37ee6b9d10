"""A `Plan` as the plain data that `planner.report` shows."""
