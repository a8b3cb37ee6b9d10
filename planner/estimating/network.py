"""A program as Shardy sees it: tensors that have a sharding, and the rules that link them.

Most tensors are the graph's values. The differences are those of the StableHLO that JAX emits:

- A data-flow edge is one tensor, which all of its sources give. Only carries and results have one.
- An elementwise operation's operand that lacks a dimension is broadcast first.
- A value that is made from constants alone is made again for each use, so it links nothing.
- A sharding constraint also holds for its operand, unless another constraint disagrees.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from planner.analysis.program import Program
from planner.constraints.demands import Wanted
from planner.estimating.order import post_order
from planner.estimating.projection import Layout
from planner.estimating.subaxes import CutMesh
from planner.graph.ir import EdgeKind, Op, OpKind, spec_axes
from planner.rules.elementwise import ARITHMETIC
from planner.rules.factors import WHOLE, Dims, Factors, OpShardingRule, Work
from planner.sharding.specs import Sizes

ELEMENTWISE = ARITHMETIC | {"convert_element_type", "copy", "device_put"}
_RELABELS = frozenset({"reshape", "squeeze", "transpose"})
_ALONG_A_SEQUENCE = ("cum", "fft", "sort")
_UNLOWERED = frozenset({"name", "stop_gradient", "stage", "random_clone"})
_OF_CONSTANTS = ELEMENTWISE | _UNLOWERED | {"broadcast_in_dim", "iota", "reshape", "slice"}


class LinkKind(Enum):
    """What decides how early a link propagates, and in which direction."""

    ELEMENTWISE = auto()
    RELABEL = auto()
    """A reshape, a transpose or a data-flow edge."""
    WINDOW = auto()
    """A dynamic slice or its update."""
    BROADCAST = auto()
    OTHER = auto()


class LinkEnd(NamedTuple):
    """One of a link's tensors, with the factors of each of its dimensions."""

    tensor: int
    dims: Dims


class TensorLink(NamedTuple):
    """An operation through which shardings propagate."""

    kind: LinkKind
    rule: OpShardingRule
    operands: tuple[LinkEnd, ...]
    results: tuple[LinkEnd, ...]


@dataclass(eq=False)
class Network:
    """Tensors are known by their numbers. Propagation adds axes to their `layouts`."""

    mesh: CutMesh
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    closed: list[tuple[bool, ...]] = field(default_factory=list)
    """By tensor and dimension: whether it can take no more axes."""
    links: list[TensorLink] = field(default_factory=list)
    """In the order in which XLA lists their operations."""
    returns: list[TensorLink] = field(default_factory=list)
    """From each returned value to the function's result."""
    of_value: dict[int, int] = field(default_factory=dict)
    """The tensor of each value that is not made from constants alone."""
    of_edge: dict[int, int] = field(default_factory=dict)
    read_as: dict[tuple[int, int], int] = field(default_factory=dict)
    """By operation and operand's position: the constrained tensor that stands in for it."""

    @property
    def sizes(self) -> Sizes:
        return self.mesh.sizes

    def tensor(self, shape: tuple[int, ...]) -> int:
        self.shapes.append(shape)
        self.layouts.append(((),) * len(shape))
        self.closed.append((False,) * len(shape))
        return len(self.shapes) - 1

    def state(self, tensor: int, wanted: Wanted) -> None:
        """Gives a tensor a sharding, which is open where `wanted` has `None`."""
        self.layouts[tensor] = tuple(axes or () for axes in wanted)
        self.closed[tensor] = tuple(axes is not None for axes in wanted)


def wanted_by(spec: PartitionSpec, rank: int, mesh: CutMesh) -> Wanted:
    entries = (*spec.partitions, *[None] * rank)[:rank]
    return tuple(
        None if entry is PartitionSpec.UNCONSTRAINED else mesh.parts(spec_axes(entry))
        for entry in entries
    )


def build_network(program: Program, given: Mapping[int, Wanted], mesh: CutMesh) -> Network:
    """`given` has the shardings of some arguments and results, by edge."""
    return _NetworkBuilder(program, given, mesh).build()


class _NetworkBuilder:
    def __init__(self, program: Program, given: Mapping[int, Wanted], mesh: CutMesh) -> None:
        self.graph, self.rules, self.given = program.graph, program.rules, given
        self.network = Network(mesh)
        self.stated: set[int] = set()
        """The tensors whose sharding the program or the caller has given."""
        self.demands: dict[int, list[tuple[Wanted, int]]] = defaultdict(list)
        """By tensor: what each constraint or `shard_map` asks of it, and the tensor that has it."""
        self.arriving: dict[int, list[LinkEnd]] = defaultdict(list)
        """By edge: what its sinks take. One link joins them all, and stands after the region."""
        self.owners: list[int] = []
        """By link: its operation."""

    def build(self) -> Network:
        for index, (op, rule) in enumerate(zip(self.graph.ops, self.rules, strict=True)):
            if op.edge >= 0:
                self.edge_end(op, rule)
            elif op.kind is OpKind.MOVE or op.primitive in _UNLOWERED:
                if op.operands[0] in self.network.of_value:
                    self.network.of_value[op.results[0]] = self.network.of_value[op.operands[0]]
            elif op.kind is OpKind.PIN:
                self.constraint(op, rule)
            elif op.kind is OpKind.PRIMITIVE and not self.is_constant(op):
                self.primitive(op, rule)
            self.owners += [index] * (len(self.network.links) - len(self.owners))
        self.apply_constraints()
        self.sort_links()
        return self.network

    def sort_links(self) -> None:
        """A region's edges come right after it, whenever their values are first read."""
        graph, network = self.graph, self.network
        place = {index: number for number, index in enumerate(post_order(graph))}
        last = [0] * len(graph.scopes)
        for index, op in enumerate(graph.ops):
            last[op.scope] = max(last[op.scope], place[index])
        end_of = {edge: last[n] for n, scope in enumerate(graph.scopes) for edge in scope.edges}
        for index, op in enumerate(graph.ops):
            if op.kind is OpKind.SOURCE and graph.is_outer(op):
                place[index] = end_of[op.edge]
        numbers = sorted(range(len(network.links)), key=lambda n: place[self.owners[n]])
        network.links = [network.links[number] for number in numbers]

    def is_constant(self, op: Op) -> bool:
        tensors = (self.network.of_value.get(value) for value in op.operands)
        known = [tensor for tensor in tensors if tensor is not None]
        if op.primitive == "broadcast_in_dim" and not any(self.network.shapes[t] for t in known):
            return True
        return op.primitive in _OF_CONSTANTS and not known

    def new(self, value: int) -> int:
        tensor = self.network.of_value[value] = self.network.tensor(self.graph.types[value].shape)
        return tensor

    def state(self, tensor: int, wanted: Wanted) -> None:
        self.network.state(tensor, wanted)
        self.stated.add(tensor)

    def ends(self, values: tuple[int, ...], dims: tuple[Dims, ...]) -> list[LinkEnd]:
        known = self.network.of_value
        return [
            LinkEnd(known[v], each) for v, each in zip(values, dims, strict=False) if v in known
        ]

    def link(
        self, kind: LinkKind, rule: OpShardingRule, ins: list[LinkEnd], outs: list[LinkEnd]
    ) -> None:
        if rule.sizes and len(ins) + len(outs) > 1:
            self.network.links.append(TensorLink(kind, rule, tuple(ins), tuple(outs)))

    def edge_end(self, op: Op, rule: OpShardingRule) -> None:
        """A region reads what it does not change from where it lies, so such an edge is the
        tensor outside. A scan's stack is one tensor too, and a trip has a slice of it."""
        network, edge = self.network, self.graph.edges[op.edge]
        (dims,), (value,) = rule.operands + rule.results, op.operands + op.results
        if op.edge not in network.of_edge:
            network.of_edge[op.edge] = self.edge_tensor(op)
        tensor = network.of_edge[op.edge]
        own = LinkEnd(tensor, (WHOLE,) * (len(network.shapes[tensor]) - len(dims)) + dims)
        if op.kind is OpKind.SOURCE:
            if edge.kind is EdgeKind.SLICED:
                self.link(LinkKind.WINDOW, rule, [own], [LinkEnd(self.new(value), dims)])
            else:
                network.of_value[value] = tensor
            if self.graph.is_outer(op):
                self.link(LinkKind.RELABEL, rule, self.arriving[op.edge], [own])
            return
        ins = self.ends(op.operands, rule.operands)
        if edge.kind is EdgeKind.RESULT:
            network.returns += [TensorLink(LinkKind.RELABEL, rule, (end,), (own,)) for end in ins]
        elif edge.kind is EdgeKind.STACKED:
            self.link(LinkKind.WINDOW, rule, ins, [own])
        elif edge.kind in (EdgeKind.CARRIED, EdgeKind.CHOSEN):
            self.arriving[op.edge] += ins

    def edge_tensor(self, first: Op) -> int:
        network, graph = self.network, self.graph
        edge, (value,) = graph.edges[first.edge], first.operands + first.results
        if edge.kind in (EdgeKind.SHARED, EdgeKind.SLICED) and value in network.of_value:
            return network.of_value[value]
        shape = graph.types[value].shape
        if edge.kind is EdgeKind.STACKED:
            shape = (graph.scopes[first.scope].trips, *shape)
        tensor = network.tensor(shape)
        if first.edge in self.given:
            self.state(tensor, tuple(x and network.mesh.parts(x) for x in self.given[first.edge]))
        return tensor

    def constraint(self, op: Op, rule: OpShardingRule) -> None:
        tensor = self.new(op.results[0])
        wanted = wanted_by(op.detail.spec, len(self.network.shapes[tensor]), self.network.mesh)
        self.state(tensor, wanted)
        ins = self.ends(op.operands, rule.operands)
        for end in ins:
            self.demands[end.tensor].append((wanted, tensor))
        self.link(LinkKind.ELEMENTWISE, rule, ins, [LinkEnd(tensor, rule.results[0])])

    def primitive(self, op: Op, rule: OpShardingRule) -> None:
        ins = self.ends(op.operands, rule.operands)
        tensors = [self.new(value) for value in op.results]
        outs = [LinkEnd(*pair) for pair in zip(tensors, rule.results, strict=False)]
        for tensor, var in zip(tensors, op.eqn.outvars, strict=False):
            self.typed(tensor, var.aval)
        name, kind = op.primitive, LinkKind.OTHER
        if name.startswith("scatter") and op.operands[0] not in self.network.of_value:
            # Its table decides how it is split, even one of zeros, which takes what it is offered.
            table = self.network.tensor(self.network.shapes[tensors[0]])
            self.network.read_as[self.graph.producers[op.results[0]], 0] = table
            ins.insert(0, LinkEnd(table, rule.operands[0]))
        if rule.fixed is not None:
            ins = [self.entering(end, rule) for end in ins]
            for end in outs:
                self.manual(end, rule)
        elif name in ELEMENTWISE:
            kind, ins = LinkKind.ELEMENTWISE, [self.spread(end, outs[0], rule) for end in ins]
        elif name in _RELABELS or (name == "broadcast_in_dim" and rule.work is Work.VIEW):
            kind = LinkKind.RELABEL
        elif name == "broadcast_in_dim":
            kind = LinkKind.BROADCAST
        elif name in ("dynamic_slice", "dynamic_update_slice"):
            kind = LinkKind.WINDOW
        elif name == "conv_general_dilated":
            rule = self.strided(op, rule)
        self.link(kind, rule, [end for end in ins if end.dims], outs)
        if name.startswith(_ALONG_A_SEQUENCE):
            self.past_whole_dimensions([end.tensor for end in ins], tensors)

    def strided(self, op: Op, rule: OpShardingRule) -> OpShardingRule:
        """Shardy hands an axis through a strided window only if it divides the windows' number."""
        shapes = [self.graph.types[value].shape for value in (op.operands[1], op.results[0])]
        # A filter's gradient has the windows' number in its second operand.
        lengths = zip(rule.operands[1] + rule.results[0], shapes[0] + shapes[1], strict=True)
        windows = {dim[0]: length for dim, length in lengths if dim and dim[0] in rule.sliding}
        rows = zip(rule.operands[0], self.graph.types[op.operands[0]].shape, strict=True)
        strided = {d[0] for d, length in rows if d and length >= 2 * windows.get(d[0], length)}
        if not strided:
            return rule
        sizes = tuple(windows[f] if f in strided else n for f, n in enumerate(rule.sizes))
        return replace(rule, sizes=sizes, sliding=tuple(set(rule.sliding) - strided))

    def past_whole_dimensions(self, operands: list[int], results: list[int]) -> None:
        """A dimension that an operation needs whole still hands its sharding on to the result."""
        shapes = [self.network.shapes[tensor] for tensor in operands + results]
        if len({len(shape) for shape in shapes}) == 1:
            factors = Factors()
            differing = (
                d for d, each in enumerate(zip(*shapes, strict=True)) if len(set(each)) > 1
            )
            dims = factors.each(shapes[0], differing)
            ins, outs = ([LinkEnd(tensor, dims) for tensor in side] for side in (operands, results))
            self.link(LinkKind.OTHER, factors.rule([dims], [], summed=dims), ins, outs)

    def typed(self, tensor: int, aval: Any) -> None:
        """JAX constrains every result to the Explicit axes in its type."""
        sharding = getattr(aval, "sharding", None)
        if sharding is not None and sharding.mesh.explicit_axes:
            network = self.network
            self.state(tensor, wanted_by(sharding.spec, len(aval.shape), network.mesh))
            if not network.mesh.cuts.keys().isdisjoint(sharding.mesh.auto_axes):
                network.closed[tensor] = (False,) * len(aval.shape)

    def spread(self, operand: LinkEnd, result: LinkEnd, rule: OpShardingRule) -> LinkEnd:
        """An elementwise operation's operand, after the broadcast that JAX adds if it needs one."""
        if not operand.dims or operand.dims == result.dims:
            return operand
        whole = LinkEnd(self.network.tensor(self.network.shapes[result.tensor]), result.dims)
        self.link(LinkKind.BROADCAST, rule, [operand], [whole])
        return whole

    def manual(self, end: LinkEnd, rule: OpShardingRule) -> Wanted:
        """Gives one of a `shard_map`'s arrays its spec. Only automatic axes can be added to it."""
        fixed, network = rule.fixed or (), self.network
        layout = tuple(
            network.mesh.parts(a for f in dim for a in fixed[f] or ()) for dim in end.dims
        )
        self.state(end.tensor, layout)
        closed = tuple(all(fixed[f] is not None for f in dim) for dim in end.dims)
        network.closed[end.tensor] = closed
        return tuple(axes if shut else None for axes, shut in zip(layout, closed, strict=True))

    def entering(self, operand: LinkEnd, rule: OpShardingRule) -> LinkEnd:
        """A `shard_map`'s operand on the inside, to which the one outside is linked."""
        shape = self.network.shapes[operand.tensor]
        inner = LinkEnd(self.network.tensor(shape), operand.dims)
        self.demands[operand.tensor].append((self.manual(inner, rule), inner.tensor))
        dims = tuple((d,) for d in range(len(shape)))
        same = OpShardingRule((dims,), (dims,), shape)
        self.link(
            LinkKind.RELABEL, same, [LinkEnd(operand.tensor, dims)], [LinkEnd(inner.tensor, dims)]
        )
        return inner

    def apply_constraints(self) -> None:
        """A closed constraint holds for its operand too. An edge keeps its own sharding, so there
        the operand's other readers take the constrained tensor instead."""
        network, graph = self.network, self.graph
        edges = {
            tensor
            for edge, tensor in network.of_edge.items()
            if graph.edges[edge].kind in (EdgeKind.CARRIED, EdgeKind.CHOSEN, EdgeKind.STACKED)
        }
        replaced = {}
        for tensor, demands in self.demands.items():
            wanted, holder = demands[0]
            if tensor in self.stated or None in wanted or any(w != wanted for w, _ in demands):
                continue
            if tensor in edges:
                replaced[tensor] = holder
            else:
                network.state(tensor, wanted)
        scopes = {
            link.results[0].tensor: graph.ops[owner].scope
            for link, owner in zip(network.links, self.owners, strict=True)
            if link.results
        }

        def stand_in(tensor: int, scope: int) -> int:
            holder = replaced.get(tensor)
            return holder if holder is not None and scopes.get(holder) == scope else tensor

        for number, link in enumerate(network.links if replaced else ()):
            scope = graph.ops[self.owners[number]].scope
            results = {end.tensor for end in link.results}
            ins = [LinkEnd(stand_in(end.tensor, scope), end.dims) for end in link.operands]
            if results.isdisjoint(end.tensor for end in ins):
                network.links[number] = link._replace(operands=tuple(ins))
        for value, tensor in network.of_value.items() if replaced else ():
            for user, position in graph.uses[value] if tensor in replaced else ():
                if (holder := stand_in(tensor, graph.ops[user].scope)) != tensor:
                    network.read_as[user, position] = holder
