"""The kernel in plain JAX, on blocks so small that short sequences have many."""

import itertools

import jax
import numpy as np
import pytest

from planner.backend import AttentionCase, BlockwiseAttention, Positions, Window
from planner.kernels.sequences import SequenceSplit
from tests.helpers import shaped
from tests.kernels.reference import assert_kernel_is_right, inputs, segments

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(
    ("queries", "keys", "window", "more"),
    [
        (37, 37, Window(None, 0), {"rows": range(9, 30)}),
        (41, 19, Window(5, 2), {}),
        (32, 32, Window(9, None), {"ids": (segments(2, 32, 4), segments(2, 32, 3, seed=1))}),
    ],
)
def test_both_passes(queries, keys, window, more):
    assert_kernel_is_right(BlockwiseAttention(8), inputs(2, queries, keys), window, **more)


def test_tiles_outside_the_window_are_never_read():
    """A tile that was computed and then masked would multiply its NaNs by zero."""
    query, key, value = inputs(1, 32)
    value[:, :8] = value[:, 24:] = np.nan
    case = AttentionCase(shaped(*query.shape), shaped(*key.shape), 1.0, Window(4, 0))
    run = jax.jit(lambda *arrays: BlockwiseAttention(8).forward(case, *arrays, Positions()))
    finite = np.isfinite(run(query, key, value)[0]).all((0, 2, 3))
    assert list(np.flatnonzero(finite)) == list(range(16, 24))


def test_a_window_counts_what_it_allows():
    for window in itertools.starmap(Window, itertools.product([None, 0, 3, 40], repeat=2)):
        allowed = window.allows(np.arange(5, 20)[:, None], np.arange(12))
        assert window.scores(5, 20, 12) == np.broadcast_to(allowed, (15, 12)).sum()


@pytest.mark.parametrize("count", [2, 3, 8, 64])
def test_trading_balances_causal_work(count):
    length = 128 * count
    split = SequenceSplit(length, length, count, Window(None, 0))
    assert split.busiest(split.traded) == length * (length + 1) / 2 / count
    assert split.busiest(0) > 1.49 * split.busiest(split.traded)


@pytest.mark.parametrize("window", [Window(), Window(100, 0), Window(500, 500)])
def test_balanced_work_is_not_traded(window):
    assert SequenceSplit(8192, 8192, 8, window).traded == 0
