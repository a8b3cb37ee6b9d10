"""Evaluates, while planning, the values that a kernel's cost depends on: masks and group sizes.

A value is known if it follows from constants. A mixture of experts' routing depends on data, so it
is taken to be even: `top_k` and `argmax` choose each index in turn, and all devices have the same.
"""

import math
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from numpy.typing import NDArray

from planner import compat
from planner.graph.build import build_graph
from planner.graph.ir import EdgeKind, Graph, Op, OpKind, spec_axes
from planner.graph.trips import with_stated_trips

_MOST_ELEMENTS = 2**24
"""A larger array is taken as unknown, to bound the time and memory of evaluating it."""
_MOST_TRIPS = 64
"""A longer scan is not run for its results. This is enough for any binary search."""
_UNCHANGED = frozenset(
    {"copy", "device_put", "name", "pmax", "pmin", "ppermute", "pvary", "stop_gradient"}
)
_CHOICES = {"top_k": 1, "argmax": 0, "argmin": 0}
"""Which result holds the chosen indices."""


class Frame:
    """The graph of a function, or of the body of `op`, a `shard_map` in the `outer` frame.

    In the bodies within it, a primitive that is not `is_known` is opened if it can be.
    """

    def __init__(
        self,
        graph: Graph,
        outer: "Frame | None" = None,
        op: Op | None = None,
        is_known: Callable[[Primitive], bool] = lambda primitive: True,
    ) -> None:
        self.graph, self.outer, self.op, self.is_known = graph, outer, op, is_known
        self.sizes: Mapping[str, int] = {}
        """The size of each mesh axis that is manual here."""
        if outer is not None and op is not None:
            mesh = op.eqn.params["mesh"].shape
            self.sizes = {**outer.sizes, **{a: mesh[a] for a in compat.manual_axes(op.eqn)}}
        self._bodies: dict[tuple[int, ...], Frame] = {}
        self._found: dict[_Want, Any] = outer._found if outer else {}

    def inside(self, op: Op) -> "Frame":
        key = (id(op.eqn), *op.operands)
        if key not in self._bodies:
            self._bodies[key] = Frame(
                self.body(op, op.eqn.params["jaxpr"]), self, op, self.is_known
            )
        return self._bodies[key]

    def body(self, op: Op, jaxpr: Any, *, annotations: bool = True) -> Graph:
        """The graph of the code that one of its operations runs."""
        graph = build_graph(jaxpr, annotations=annotations, is_known=self.is_known)
        return with_stated_trips(graph, op.detail or ())

    def known(self, value: int, *, last: bool) -> NDArray[Any] | None:
        """The value on the first device or on the `last`, in the first trip of its loops."""
        stack = [(want := _Want(self, value, (), last), _find(want))]
        answer = None
        # Whatever the caller is doing, this runs at once, on one device of this process.
        with (
            jax.set_mesh(None),
            jax.ensure_compile_time_eval(),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
        ):
            while stack:  # the chains are too long for recursion
                try:
                    needed = stack[-1][1].send(answer)
                except StopIteration as done:
                    answer = self._found[stack.pop()[0]] = done.value
                    continue
                answer = self._found.get(needed)
                if needed not in self._found:
                    stack.append((needed, _find(needed)))
        return answer if isinstance(answer, np.ndarray) else None


class _Want(NamedTuple):
    """A request for a value, in one trip of its loops, on the first device or on the `last`."""

    frame: Frame
    value: int
    trips: tuple[int, ...]
    """The trip of each loop around it, innermost last. Loops further out are in their first."""
    last: bool

    def of(self, value: int, trips: tuple[int, ...] | None = None) -> "_Want":
        return self._replace(value=value, trips=self.trips if trips is None else trips)


class _Block(NamedTuple):
    """One device's block of a `shard_map`'s result, which only another `shard_map` can use."""

    array: NDArray[Any]


_Finding = Generator[_Want, Any, Any]
"""Yields a request for each value that it needs, is sent that, and returns its own or `None`."""


def _find(want: _Want) -> _Finding:
    graph = want.frame.graph
    if want.value in graph.constants:
        constant, kind = graph.constants[want.value], graph.types[want.value]
        plain = isinstance(kind.dtype, np.dtype) and kind.size <= _MOST_ELEMENTS
        at_hand = getattr(constant, "is_fully_addressable", True)
        return np.asarray(constant, kind.dtype) if plain and at_hand else None
    op = graph.ops[graph.producers[want.value]]
    if op.kind is OpKind.SOURCE:
        return (yield from _through_edge(want, op))
    if op.kind is not OpKind.PRIMITIVE or op.primitive in _UNCHANGED:
        return (yield want.of(op.operands[op.results.index(want.value)]))
    if op.primitive == "shard_map":
        return (yield from _out_of_body(want, op))
    return (yield from _computed(want, op))


def _through_edge(want: _Want, op: Op) -> _Finding:
    graph = want.frame.graph
    edge_kind, trip = graph.edges[op.edge].kind, (want.trips or (0,))[-1]
    if edge_kind is EdgeKind.ARGUMENT:
        return (yield from _into_body(want, graph.arguments.index(op.edge)))
    if edge_kind is EdgeKind.SHARED:
        return (yield want.of(graph.at_edge(op.edge), want.trips[:-1]))
    region = next(scope for scope in graph.scopes if op.edge in scope.edges)
    if region.kind != "scan" or (graph.is_outer(op) and not 0 < region.trips <= _MOST_TRIPS):
        return None
    if edge_kind is EdgeKind.SLICED:
        stack = graph.at_edge(op.edge)
        if (maker := graph.maker(stack)) and graph.edge_kind(maker) is EdgeKind.STACKED:
            return (yield want.of(graph.sunk(maker.edge)))
        whole = yield want.of(stack, want.trips[:-1])
        trip = -1 - trip if op.context.callers[0].params["reverse"] else trip
        return np.asarray(whole[trip]) if isinstance(whole, np.ndarray) else None
    if edge_kind is not EdgeKind.CARRIED:
        return None
    returned = graph.sunk(op.edge)
    if graph.is_outer(op):
        return (yield want.of(returned, (*want.trips, region.trips - 1)))
    if trip:
        return (yield want.of(returned, (*want.trips[:-1], trip - 1)))
    return (yield want.of(graph.at_edge(op.edge), want.trips[:-1]))


def _into_body(want: _Want, position: int) -> _Finding:
    frame = want.frame
    if frame.outer is None or frame.op is None:
        return None
    whole = yield _Want(frame.outer, frame.op.operands[position], (), want.last)
    shape = frame.graph.types[want.value].shape
    if isinstance(whole, _Block):
        return whole.array if whole.array.shape == shape else None
    ends = tuple(slice(-size, None) if want.last else slice(size) for size in shape)
    return None if whole is None else np.asarray(whole[ends])


def _out_of_body(want: _Want, op: Op) -> _Finding:
    body = want.frame.inside(op)
    edge = body.graph.results[op.results.index(want.value)]
    block = yield _Want(body, body.graph.at_edge(edge), (), want.last)
    if not isinstance(block, np.ndarray):
        return None
    return block if block.shape == want.frame.graph.types[want.value].shape else _Block(block)


def _computed(want: _Want, op: Op) -> _Finding:
    types, position = want.frame.graph.types, op.results.index(want.value)
    kind = types[want.value]
    if kind.size > _MOST_ELEMENTS or not isinstance(kind.dtype, np.dtype):
        return None
    operands = []
    for value in op.operands:
        operands.append((yield want.of(value)))
        if not isinstance(operands[-1], np.ndarray):
            chooses = _CHOICES.get(op.primitive) == position
            return _in_turn(op, types[value].shape, kind.shape, kind.dtype) if chooses else None
    if "axis_name" in op.eqn.params or op.primitive.startswith("psum"):
        return _among_equals(want, op, operands[position] if operands else None)
    if op.eqn.effects or op.primitive.endswith(("_call", "_callback")):
        return None
    params = {k: None if k in ("sharding", "out_sharding") else v for k, v in op.eqn.params.items()}
    try:
        results = op.eqn.primitive.bind(*operands, **op.eqn.primitive.get_bind_params(params))
    except Exception:  # anyone's primitive may be one that this machine cannot run
        return None
    return np.asarray(results[position] if op.eqn.primitive.multiple_results else results)


def _in_turn(op: Op, scores: tuple[int, ...], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """The indices that `top_k` or `argmax` would choose if routing were even."""
    (axis,) = op.eqn.params.get("axes") or (op.eqn.params.get("axis", -1),)
    choices = np.arange(math.prod(shape)) % scores[axis]
    choices[:1] = scores[axis] - 1  # real groups do not end where tiles do, so neither do these
    return choices.reshape(shape).astype(dtype)


def _among_equals(want: _Want, op: Op, array: Any) -> NDArray[Any] | None:
    """A collective's result, if every device has the same `array`."""
    name, params, kind = op.primitive, op.eqn.params, want.frame.graph.types[want.value]
    axes = spec_axes(params.get("axis_name", params.get("axes")))
    count = math.prod(want.frame.sizes.get(axis, 1) for axis in axes)
    index = (count - 1) * want.last
    if name == "axis_index":
        return np.asarray(index, kind.dtype)
    if name.startswith("psum"):
        return np.asarray(array * count, kind.dtype)
    if name.startswith("all_gather"):
        join: Any = np.concatenate if params["tiled"] else np.stack
        return join([array] * count, params["all_gather_dimension"])
    if name == "all_to_all":
        mine = np.split(array, count, params["split_axis"])[index]
        return np.concatenate([mine] * count, params["concat_axis"])
    return None
