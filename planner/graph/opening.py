"""Looks inside a library's own primitive, as those of Lineax, Equinox and sparse matrices are.

Such a primitive is usually a JAX function, which serves both as its `impl` and as its lowering.
JAX shows only the first, and the two can differ: a kernel may have a slow reference as its `impl`.
So the function stands in for the primitive only if both lower to the same module.
"""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from planner import compat
from planner.graph.modules import OwnLowering, lowered, same_code


def opened_primitive(own: OwnLowering) -> Any | None:
    """A closed jaxpr that computes the equation's results from its operands, if one is found."""
    eqn = own.eqn

    def function(*operands: Any) -> list[Any]:
        results = eqn.primitive.impl(*operands, **eqn.params)
        return list(results) if eqn.primitive.multiple_results else [results]

    avals = [var.aval for var in eqn.invars]
    try:
        with eqn.ctx.manager:
            jaxpr = compat.low_level(jax.make_jaxpr(function)(*avals), avals)
        types = [[(a.shape, a.dtype) for a in side] for side in (jaxpr.out_avals, _avals(eqn))]
        inner = compat.opened(jaxpr)[0].eqns
        if types[0] != types[1] or _binds_itself(eqn, inner):
            return None
        theirs = own.modules and lowered(eqn, function)
        same = theirs and all(same_code(own.modules[x], theirs[x]) for x in own.modules)
    except Exception:  # an `impl` may be missing, or be any code at all
        return None
    return jaxpr if same else None


def _avals(eqn: JaxprEqn) -> list[Any]:
    return [var.aval for var in eqn.outvars]


def _binds_itself(eqn: JaxprEqn, inner: list[JaxprEqn]) -> bool:
    """Whether the `impl` only compiles the primitive and runs it, as JAX's own do."""
    while len(inner) == 1 and inner[0].primitive.name == "jit":
        inner = compat.opened(compat.callee(inner[0]))[0].eqns
    return len(inner) == 1 and inner[0].primitive is eqn.primitive
