"""Every primitive that JAX offers has a rule, or a stated reason for having none."""

import jax
import jax.extend.core.primitives
from jax.extend.core import Primitive

from planner.graph.build import INLINED, PINS, REGIONS
from planner.rules import shardable
from planner.rules.registry import BUILT_IN, UNSPLIT
from tests.rules.edges import EDGES

MODULES = (jax.lax, jax.lax.linalg, jax.random, jax.extend.core.primitives)
TESTED_ELSEWHERE = ("custom_partitioning", "pallas_call", "shard_map", *shardable.RULES)
"""Their rules come from the user's own code, and so do their assumptions."""


def is_tested_elsewhere(name):
    return name in TESTED_ELSEWHERE or name.startswith(("attention", "dot_product_attention"))


def test_every_primitive_has_a_rule_or_a_reason():
    offered = {
        value.name
        for module in MODULES
        for value in vars(module).values()
        if isinstance(value, Primitive)
    }
    assert {"dot_general", "cholesky", "random_bits"} < offered
    assert offered - BUILT_IN.keys() - UNSPLIT.keys() - INLINED - PINS - REGIONS == set()


def test_no_primitive_has_both():
    assert BUILT_IN.keys().isdisjoint(UNSPLIT)


def test_every_rule_has_an_edge_case():
    """Primitives that share a rule, as the elementwise ones do, need one case between them."""
    tried = {BUILT_IN[edge.primitive] for edge in EDGES.values()}
    untried = [name for name, rule in BUILT_IN.items() if rule not in tried]
    assert [name for name in untried if not is_tested_elsewhere(name)] == []
