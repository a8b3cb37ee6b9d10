"""Flattens a jaxpr into a `Graph`: calls are inlined, and loops and branches become regions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from planner import compat
from planner.graph.ir import Context, DataFlowEdge, EdgeKind, Graph, Op, OpKind, Phase, Scope, Type
from planner.graph.modules import OwnLowering
from planner.graph.opening import opened_primitive
from planner.graph.prune import prune
from planner.graph.trips import count_trips

INLINED = compat.CALLS | {"custom_linear_solve", "optimization_barrier"}
REGIONS = frozenset({"cond", "scan", "while"})
PINS = frozenset({"reshard", "sharding_constraint"})
_MERGED = ("convert_element_type", "dot_general", "reduce_max", "reduce_sum")
"""Repeats of these are merged, as XLA would, or each could be priced for a collective."""


def build_graph(
    jaxpr: Any,
    *,
    annotations: bool = True,
    narrow: bool = False,
    is_known: Callable[[Primitive], bool] = lambda primitive: True,
) -> Graph:
    """The graph of a closed jaxpr, without its dead code.

    Without `annotations`, the user's sharding constraints are dropped. A primitive that is not
    `is_known` is inlined if it can be opened. A `narrow` graph is one as some saved plans have it:
    nothing is opened, a `device_put` of several arrays stays one operation, and a loop whose count
    is not exact has one trip.
    """
    graph = prune(_Builder(annotations, narrow, is_known).function(jaxpr))
    return count_trips(graph, guess=not narrow)


def type_of(aval: Any) -> Type:
    """The type of a value with this abstract value."""
    if not isinstance(aval, jax.core.ShapedArray):
        return Type((), None, 0, opaque=True)
    shape, itemsize = tuple(aval.shape), aval.dtype.itemsize
    host = aval.memory_space == jax.memory.Space.Host
    return Type(shape, aval.dtype, itemsize, host, opaque=math.prod(shape) * itemsize == 0)


def _untyped(constant: Any) -> Any:
    """A closed-over array without Explicit axes in its type, which no Auto program could use."""
    sharding = getattr(constant, "sharding", None) if isinstance(constant, jax.Array) else None
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return constant
    types = (AxisType.Auto,) * len(sharding.mesh.axis_names)
    return jax.device_put(constant, sharding.update(mesh=sharding.mesh.update(axis_types=types)))


def _leaf(eqn: JaxprEqn, position: int) -> JaxprEqn:
    """One array's part of a `device_put`, all of whose parameters have an entry for each."""
    params = {name: (entries[position],) for name, entries in eqn.params.items()}
    return eqn.replace(
        invars=[eqn.invars[position]], outvars=[eqn.outvars[position]], params=params
    )


class _Position(NamedTuple):
    """Where in the program the builder stands."""

    scope: int
    phase: Phase
    context: Context

    def within(self, call: JaxprEqn) -> "_Position":
        names = self.context.names + call.source_info.name_stack
        return self._replace(context=Context(names, (call, *self.context.callers)))


def _phase(outer: Any, own: Any) -> Phase:
    """Reads an equation's phase from the name stack of its callers, and its own."""
    text = str(outer + own)
    if text.rfind("rematted_computation") > text.rfind("transpose("):
        return Phase.RECOMPUTE
    if "transpose(" in text:
        return Phase.BACKWARD
    return Phase.FORWARD if "jvp(" in text else Phase.PLAIN


class _Builder:
    """Walks a jaxpr, and appends to the graph's lists. Saved plans depend on its numbering."""

    def __init__(
        self, annotations: bool, narrow: bool, is_known: Callable[[Primitive], bool]
    ) -> None:
        self.annotations, self.narrow, self.is_known = annotations, narrow, is_known
        self.ops: list[Op] = []
        self.types: list[Type] = []
        self.constants: dict[int, Any] = {}
        self.scopes = [Scope(-1, "function", 1, ())]
        self.edges: list[DataFlowEdge] = []
        self._repeatable: dict[Any, list[Op]] = {}
        self._opened: dict[Any, list[tuple[OwnLowering, Any]]] = {}
        self._type_of, self._phase = functools.cache(type_of), functools.cache(_phase)

    def function(self, closed: Any) -> Graph:
        jaxpr, _ = compat.opened(closed)
        at = _Position(0, Phase.PLAIN, Context(source_info_util.new_name_stack(), ()))
        arguments = [self.edge(EdgeKind.ARGUMENT, var) for var in jaxpr.invars]
        values = self.inline(closed, self.sources(arguments, jaxpr.invars, at), at)
        results = [self.edge(EdgeKind.RESULT, var) for var in jaxpr.outvars]
        self.sinks(results, values, at)
        return Graph(
            tuple(self.ops),
            tuple(self.types),
            self.constants,
            tuple(self.scopes),
            tuple(self.edges),
            tuple(arguments),
            tuple(results),
        )

    def value(self, var: Any) -> int:
        self.types.append(self._type_of(var.aval))
        return len(self.types) - 1

    def constant(self, var: Any, content: Any) -> int:
        value = self.value(var)
        self.constants[value] = content if isinstance(var, Literal) else _untyped(content)
        return value

    def edge(self, edge_kind: EdgeKind, var: Any) -> int:
        self.edges.append(DataFlowEdge(edge_kind, self._type_of(var.aval)))
        return len(self.edges) - 1

    def sources(self, edges: Sequence[int], variables: Sequence[Any], at: _Position) -> list[int]:
        values = [self.value(var) for var in variables]
        for edge, value in zip(edges, values, strict=True):
            self.ops.append(Op(OpKind.SOURCE, (), (value,), *at, edge=edge))
        return values

    def sinks(self, edges: Sequence[int], values: Sequence[int], at: _Position) -> None:
        for edge, value in zip(edges, values, strict=True):
            self.ops.append(Op(OpKind.SINK, (value,), (), *at, edge=edge))

    def inline(self, closed: Any, arguments: Sequence[int], at: _Position) -> list[int]:
        """Adds the equations of a closed jaxpr, and returns its results' values."""
        jaxpr, consts = compat.opened(closed)
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, content in zip(jaxpr.constvars, consts, strict=True):
            env[var] = self.constant(var, content)

        def read(var: Any) -> int:
            return self.constant(var, var.val) if isinstance(var, Literal) else env[var]

        for eqn in jaxpr.eqns:
            phase = self._phase(at.context.names, eqn.source_info.name_stack)
            here = _Position(at.scope, phase, at.context)
            results = self.equation(eqn, [read(var) for var in eqn.invars], here)
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, operands: list[int], at: _Position) -> list[int]:
        """Adds whatever an equation becomes, and returns its results' values."""
        name, params = eqn.primitive.name, eqn.params
        if name == "optimization_barrier":
            self.barrier(operands, eqn, at)
            return operands
        if name in PINS:
            sharding = params.get("sharding") or params["dst_sharding"]
            if name == "reshard" and not sharding.mesh.explicit_axes:
                return operands  # only changes the value's type, on entering `auto_axes`
            return self.pins(operands, [sharding], eqn, at)
        if name in INLINED or name in REGIONS:
            nested = {"scan": self.scan, "while": self.loop, "cond": self.branch}
            return nested.get(name, self.call)(eqn, operands, at.within(eqn))
        own, inside = (
            (None, None) if self.narrow or self.is_known(eqn.primitive) else self.opened(eqn)
        )
        if inside:
            return self.inline(inside, operands, at.within(eqn))
        if name == "device_put" and len(operands) > 1 and not self.narrow:
            leaves = (self.equation(_leaf(eqn, n), [v], at) for n, v in enumerate(operands))
            return [result for (result,) in leaves]
        results = self.primitive(eqn, tuple(operands), at, own)
        if name == "device_put":
            return self.pins(results, params["devices"], eqn, at)
        # Under Explicit axes JAX itself writes replicated shardings here, so those say nothing.
        typed = params.get("out_sharding") or params.get("sharding")
        if isinstance(typed, NamedSharding) and any(typed.spec.partitions) and len(results) == 1:
            return self.pins(results, [typed], eqn, at)
        return results

    def opened(self, eqn: JaxprEqn) -> tuple[OwnLowering, Any | None]:
        """With `opened_primitive`, which is slow, and so runs once for equations that are alike."""
        alike = self._opened.setdefault((eqn.primitive, *(var.aval for var in eqn.invars)), [])
        for own, found in alike:
            if all(own.eqn.params.get(name) is value for name, value in eqn.params.items()):
                return own, found
        alike.append((own := OwnLowering(eqn), opened_primitive(own)))
        return alike[-1]

    def primitive(
        self, eqn: JaxprEqn, operands: tuple[int, ...], at: _Position, own: OwnLowering | None
    ) -> list[int]:
        """Adds an operation, unless it repeats one that XLA would merge it with."""
        if eqn.primitive.name == "mul" and isinstance(eqn.invars[0], Literal):
            operands = operands[::-1]  # between two scalars, a partial sum passes through the first
        key = (at.scope, at.phase, eqn.primitive, operands)
        for earlier in self._repeatable.get(key, ()):
            if earlier.eqn.params == eqn.params:
                return list(earlier.results)
        results = [self.value(var) for var in eqn.outvars]
        self.ops.append(Op(OpKind.PRIMITIVE, operands, tuple(results), *at, eqn, detail=own))
        if eqn.primitive.name in _MERGED:
            self._repeatable.setdefault(key, []).append(self.ops[-1])
        return results

    def barrier(self, operands: Sequence[int], eqn: JaxprEqn, at: _Position) -> None:
        own = eqn.primitive.name == "optimization_barrier"
        self.ops.append(Op(OpKind.BARRIER, tuple(operands), (), *at, eqn, detail=own))
        self._repeatable.clear()

    def pins(
        self, values: Sequence[int], shardings: Sequence[Any], eqn: JaxprEqn, at: _Position
    ) -> list[int]:
        """`values` after a sharding constraint on each one that has a `NamedSharding`."""
        pinned = list(values)
        for index, (value, sharding) in enumerate(zip(values, shardings, strict=True)):
            kind = self.types[value]
            if self.annotations and isinstance(sharding, NamedSharding) and not kind.opaque:
                pinned[index] = len(self.types)
                self.types.append(kind)
                # What is reduced, and when, is for the search to say.
                plain = sharding.update(spec=PartitionSpec(*sharding.spec.partitions))
                self.ops.append(Op(OpKind.PIN, (value,), (pinned[index],), *at, eqn, detail=plain))
        return pinned

    def call(self, eqn: JaxprEqn, operands: list[int], at: _Position) -> list[int]:
        """Inlines a call, keeping the shardings of a `jit` and the barrier of a checkpoint."""
        name, params = eqn.primitive.name, eqn.params
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            first = lengths.matvec + lengths.vecmat
            operands = operands[first : first + lengths.solve] + operands[sum(lengths) :]
            return self.inline(params["jaxprs"].solve, operands, at)
        if name == "jit":
            operands = self.pins(operands, params["in_shardings"], eqn, at)
            results = self.inline(compat.callee(eqn), operands, at)
            return self.pins(results, params["out_shardings"], eqn, at)
        if name == "remat2" and params["differentiated"]:
            # All that is left of a differentiated checkpoint is the barrier that keeps XLA from
            # merging the recomputation with the forward pass.
            flags = params["prevent_cse"]
            flags = flags if isinstance(flags, tuple) else (flags,) * len(operands)
            guarded = tuple(value for value, flag in zip(operands, flags, strict=True) if flag)
            self.barrier(guarded, eqn, at)
        return self.inline(compat.callee(eqn), operands, at)

    def region(
        self, eqn: JaxprEqn, blocks: int, trips: int, edges: Sequence[int], at: _Position
    ) -> list[_Position]:
        """Opens a region, and returns the place of each of its blocks."""
        scopes = tuple(range(len(self.scopes), len(self.scopes) + blocks))
        self.scopes += [Scope(at.scope, eqn.primitive.name, trips, tuple(edges))] * blocks
        self.ops.append(Op(OpKind.REGION, (), (), *at, eqn, detail=scopes))
        return [at._replace(scope=scope) for scope in scopes]

    def block(self, closed: Any, ins: Sequence[int], outs: Sequence[int], at: _Position) -> None:
        jaxpr, _ = compat.opened(closed)
        self.sinks(outs, self.inline(closed, self.sources(ins, jaxpr.invars, at), at), at)

    def scan(self, eqn: JaxprEqn, operands: list[int], at: _Position) -> list[int]:
        body, _ = compat.opened(eqn.params["jaxpr"])
        consts, carries = compat.scan_counts(eqn)
        edge_kinds = [EdgeKind.SHARED] * consts + [EdgeKind.CARRIED] * carries
        edge_kinds += [EdgeKind.SLICED] * (len(operands) - len(edge_kinds))
        ins = [self.edge(*pair) for pair in zip(edge_kinds, body.invars, strict=True)]
        stacked = [self.edge(EdgeKind.STACKED, var) for var in body.outvars[carries:]]
        outs = ins[consts : consts + carries] + stacked
        self.sinks(ins, operands, at)
        (inside,) = self.region(eqn, 1, eqn.params["length"], ins + stacked, at)
        self.block(eqn.params["jaxpr"], ins, outs, inside)
        return self.sources(outs, eqn.outvars, at)

    def loop(self, eqn: JaxprEqn, operands: list[int], at: _Position) -> list[int]:
        params = eqn.params
        tested, consts = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        shared = [self.edge(EdgeKind.SHARED, var) for var in eqn.invars[:consts]]
        carried = [self.edge(EdgeKind.CARRIED, var) for var in eqn.invars[consts:]]
        control = [self.edge(EdgeKind.CONTROL, compat.opened(params["cond_jaxpr"])[0].outvars[0])]
        self.sinks(shared + carried, operands, at)
        test, body = self.region(eqn, 2, 1, shared + carried + control, at)
        self.block(params["cond_jaxpr"], shared[:tested] + carried, control, test)
        self.block(params["body_jaxpr"], shared[tested:] + carried, carried, body)
        return self.sources(carried, eqn.outvars, at)

    def branch(self, eqn: JaxprEqn, operands: list[int], at: _Position) -> list[int]:
        branches = eqn.params["branches"]
        control = [self.edge(EdgeKind.CONTROL, eqn.invars[0])]
        shared = [self.edge(EdgeKind.SHARED, var) for var in eqn.invars[1:]]
        chosen = [self.edge(EdgeKind.CHOSEN, var) for var in eqn.outvars]
        self.sinks(control + shared, operands, at)
        places = self.region(eqn, len(branches), 1, control + shared + chosen, at)
        for closed, inside in zip(branches, places, strict=True):
            self.block(closed, shared, chosen, inside)
        return self.sources(chosen, eqn.outvars, at)
