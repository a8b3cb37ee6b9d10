"""The two primitives behind `planner.attention`: its forward pass and its backward pass.

They name no kernel, so a traced step is the same for every platform. The kernel is chosen when
they are lowered, by `planner.lowering.attention`.

    forward:   query, key, value                               -> output, statistics
    backward:  query, key, value, output, statistics, cotangent -> three gradients

Any number of batch dimensions lead each array. If `segmented`, the queries' and the keys' segment
ids follow. If `end` is set, the position of the first query comes last.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from planner.errors import PlannerError

source_info_util.register_exclusion(__file__)  # an operation's line is its caller's

FORWARD, BACKWARD = Primitive("attention"), Primitive("attention_backward")

QUERIES, KEYS, STATISTICS, QUERY_IDS, KEY_IDS = "tnh", "skh", "nt", "t", "s"
"""The dimensions that follow the batch: `t` is a query, `s` a key, `n` a query head, `k` a key
head, and `h` the width."""


def dimensions(backward: bool, segmented: bool) -> tuple[list[str], list[str]]:
    """Those of each operand but the offset, and those of each result."""
    inputs, ids = [QUERIES, KEYS, KEYS], [QUERY_IDS, KEY_IDS] * segmented
    if backward:
        return [*inputs, QUERIES, STATISTICS, QUERIES, *ids], inputs
    return [*inputs, *ids], [QUERIES, STATISTICS]


def _forward_types(query: Any, *_: Any, **__: Any) -> list[Any]:
    def heads_first(entries: Sequence[Any]) -> tuple[Any, ...]:
        return (*entries[:-3], entries[-2], entries[-3])

    spec = query.sharding.spec
    statistics = query.update(
        shape=heads_first(query.shape),
        dtype=max(jnp.dtype("float32"), query.dtype, key=lambda each: each.itemsize),
        sharding=query.sharding.update(spec=spec.update(partitions=heads_first(spec.partitions))),
        weak_type=False,
    )
    return [query.update(weak_type=False), statistics]


def _backward_types(*operands: Any, **_: Any) -> list[Any]:
    return [each.update(weak_type=False) for each in operands[:3]]


@functools.lru_cache(maxsize=256)
def _jitted(primitive: Primitive, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))


def _eagerly(primitive: Primitive, *arrays: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(primitive, **params)(*arrays)


def _batched(
    primitive: Primitive, arrays: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[Any], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    leading = [
        jnp.broadcast_to(array, (size, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    results = primitive.bind(*leading, **params)
    return results, [0] * len(results)


def _no_derivative(*_: Any, **__: Any) -> NoReturn:
    raise PlannerError(
        "planner.attention has first derivatives in reverse mode only, and this asks for a second "
        "one. Use jax.nn.dot_product_attention there."
    )


for _primitive, _types in (FORWARD, _forward_types), (BACKWARD, _backward_types):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_types)
    _primitive.def_impl(functools.partial(_eagerly, _primitive))
    batching.primitive_batchers[_primitive] = functools.partial(_batched, _primitive)
    ad.primitive_jvps[_primitive] = _no_derivative
