"""The conformance suite for backends. Subclass `BackendSuite` in a file that pytest collects."""

from planner.testing.suite import BackendSuite

__all__ = ["BackendSuite"]
