"""Every primitive that JAX offers has a rule, or a stated reason for having none."""

import jax
import jax.extend.core.primitives
from jax.extend.core import Primitive

from planner.graph.build import INLINED, PINS, REGIONS
from planner.rules.registry import BUILT_IN, UNSPLIT

MODULES = (jax.lax, jax.lax.linalg, jax.random, jax.extend.core.primitives)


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
