"""A `what_if` starts from the first search's analyses, and only the latest search keeps them."""

from unittest import mock

import jax
import pytest

import planner
from planner.analysis.workload import Workload
from tests.searching.test_economy import GIB, HOST, arguments, training

COSTLY = planner.Pin("*/params/up", jax.P(None, None, None))


def planned(*constraints):
    options = {"donate_argnums": 0, "memory_limit": 4 * GIB, "constraints": constraints}
    return planner.search(training(), HOST, **options).plan(*arguments(2**17))


def analyses_of(ask):
    with mock.patch.object(Workload, "of", wraps=Workload.of) as analysed:
        return ask(), analysed.call_count


@pytest.mark.parametrize("constraint", [COSTLY, planner.Forbid("all_gather")])
def test_it_finds_what_a_new_search_does_with_fewer_analyses(constraint):
    fresh, every = analyses_of(lambda: planned(constraint))
    first = planned()
    other, some = analyses_of(lambda: first.what_if(constraint))
    assert other.seconds == fresh.seconds > 1.005 * first.seconds
    assert (other.peak_bytes, other.in_shardings) == (fresh.peak_bytes, fresh.in_shardings)
    assert some < every
    assert analyses_of(lambda: first.what_if(constraint))[1] == 0


def test_another_function_s_search_frees_them():
    first = planned()
    before = first.what_if(COSTLY)
    planner.search(lambda x: x + 1, HOST).plan(1.0)
    after, count = analyses_of(lambda: first.what_if(COSTLY))
    assert count > 0 and after.seconds == before.seconds
