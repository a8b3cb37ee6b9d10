import pytest

from planner.solver import search, tree


@pytest.fixture
def without_shortcuts(monkeypatch):
    """Sends even tiny problems through the dual and the tree, where brute force can check them."""
    monkeypatch.setattr(search, "LEAF_COLUMNS", 0)
    monkeypatch.setattr(tree, "LEAF_COLUMNS", 0)
