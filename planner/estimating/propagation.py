"""Shardy's propagation: spreads the given shardings to every tensor, through the rules' factors.

Each link gathers, for each factor, the axes on which its tensors agree, and adds them to the
tensors that lack them. An axis is never taken away, so the order decides conflicts. Elementwise
operations and reshapes go first, then the factors that an operation hands on, then those that it
sums over, and broadcasts go forward last. Within one link, the largest tensor's axes win.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Flag, auto

from planner.analysis.program import Program
from planner.constraints.demands import Wanted
from planner.estimating.network import LinkEnd, LinkKind, Network, TensorLink, build_network
from planner.estimating.projection import Layout, Projection, capacity, evenly, project
from planner.estimating.subaxes import CutMesh
from planner.sharding.specs import Axes, Sizes, ways


class _Direction(Flag):
    NONE = 0
    FORWARD = auto()
    BACKWARD = auto()
    BOTH = FORWARD | BACKWARD


_SOLE_READERS, _PASS_THROUGH, _KEPT_FACTORS, _ALL_FACTORS, _EVERYTHING = _STAGES = range(5)


_MOST_CUTTINGS = 3


def propagated(program: Program, given: Mapping[int, Wanted], sizes: Sizes) -> Network:
    """With every tensor's layout. `given` has those of some arguments and results, by edge.

    Where a reshape needs a part of an axis, it starts again with that axis cut into sub-axes.
    """
    mesh, graph = CutMesh.whole(sizes), program.graph
    for cuttings in itertools.count():
        network = build_network(program, given, mesh)
        propagation = _Propagation(network)
        for stage in _STAGES:
            propagation.run(stage)
        if cuttings == _MOST_CUTTINGS or not (majors := dict(_straddling(network))):
            break
        mesh = mesh.cut(majors)
    for edge in graph.arguments + graph.results:  # they have neither padding nor sub-axes
        tensor = network.of_edge[edge]
        wholes = tuple(map(mesh.leading, network.layouts[tensor]))
        even = evenly(wholes, network.shapes[tensor], sizes)
        network.layouts[tensor] = tuple(map(mesh.parts, even))
    return network


def _straddling(network: Network) -> Iterator[tuple[str, int]]:
    """Each axis of which a reshape could hand on only a major part, and that part's size."""
    sizes = network.sizes
    for link in network.links:
        for tensor, dims in link.operands + link.results if link.kind is LinkKind.RELABEL else ():
            if any(dim[1:] for dim in dims) and any(layout := network.layouts[tensor]):
                view = project(link.rule, dims, network.shapes[tensor], layout, sizes)
                for d, (axis, *_) in view.spare.items():
                    rooms = (link.rule.sizes[f] // ways(view.axes[f], sizes) for f in dims[d])
                    room = next((each for each in rooms if each > 1), 1)
                    if 1 < (major := math.gcd(room, sizes[axis])) < sizes[axis]:
                        yield axis, major


class _Propagation:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.touching: list[list[int]] = [[] for _ in network.shapes]
        """By tensor: the links that have it."""
        for number, link in enumerate(network.links):
            for end in link.operands + link.results:
                self.touching[end.tensor].append(number)
        every = network.links + network.returns
        self.readers = Counter(end.tensor for link in every for end in link.operands)
        self._known: dict[object, tuple[Layout, ...]] = {}

    def run(self, stage: int) -> None:
        """To a fixed point. As in MLIR's driver, links go top down, but one that has been passed
        is taken up again as soon as one of its tensors changes."""
        links = self.network.links
        for link in self.network.returns:
            self.visit(link, _EVERYTHING)
        stack, waiting = list(range(len(links)))[::-1], [True] * len(links)
        while stack:
            waiting[number := stack.pop()] = False
            for tensor in self.visit(links[number], stage):
                for other in self.touching[tensor]:
                    if not waiting[other] and other != number:
                        waiting[other] = True
                        stack.append(other)
        for link in self.network.returns:
            self.visit(link, _EVERYTHING)

    def visit(self, link: TensorLink, stage: int) -> list[int]:
        """Returns the tensors that have changed. Layers are alike, so answers are remembered."""
        if stage < _KEPT_FACTORS and link.kind in (LinkKind.BROADCAST, LinkKind.OTHER):
            return []
        if stage == _SOLE_READERS and any(self.readers[e.tensor] > 1 for e in link.operands):
            return []
        network, ends = self.network, link.operands + link.results
        before = tuple([network.layouts[end.tensor] for end in ends])
        facts = [(dims, network.closed[t], network.shapes[t]) for t, dims in ends]
        key = link.rule, link.kind, len(link.operands), stage, before, *facts
        if (after := self._known.get(key)) is None:
            after = self._known[key] = _Visit(network, link, stage).layouts()
        if after == before:
            return []
        changed = []
        for end, old, new in zip(ends, before, after, strict=True):
            if new != old and end.tensor not in changed:
                network.layouts[end.tensor] = new
                changed.append(end.tensor)
        return changed


class _Visit:
    """One visit to one link."""

    def __init__(self, network: Network, link: TensorLink, stage: int) -> None:
        self.network, self.link, self.rule, self.stage = network, link, link.rule, stage
        self.ends, self.sizes = link.operands + link.results, network.sizes
        self.views = [
            project(link.rule, dims, network.shapes[t], network.layouts[t], network.sizes)
            for t, dims in self.ends
        ]

    def layouts(self) -> tuple[Layout, ...]:
        """Of its operands and then its results, after the visit."""
        count = len(self.link.operands)
        offers = {f: axes for f in range(len(self.rule.sizes)) if (axes := self.agreed(f))}
        order = sorted(offers, key=lambda factor: self.precedence(factor, offers[factor]))
        for number in (*range(count, len(self.ends)), *range(count)):
            way = _Direction.BACKWARD if number < count else _Direction.FORWARD
            for factor in order:
                axes = offers[factor]
                if number < count and self.link.kind is LinkKind.ELEMENTWISE:
                    # An operand gains nothing from an axis that the result could not take.
                    axes = axes[: len(self.views[-1].axes.get(factor, ()))]
                if way in self.direction(factor):
                    self.extend(self.ends[number], self.views[number], factor, axes)
        return tuple(
            tuple(
                sum((view.axes[f] for f in dim), ()) + view.spare.get(d, ())
                for d, dim in enumerate(end.dims)
            )
            for end, view in zip(self.ends, self.views, strict=True)
        )

    def direction(self, factor: int) -> _Direction:
        kind, rule, stage = self.link.kind, self.rule, self.stage
        if rule.fixed is not None and kind is LinkKind.OTHER and rule.fixed[factor] is not None:
            return _Direction.NONE
        if kind is LinkKind.BROADCAST:
            return _Direction.BOTH if stage == _EVERYTHING else _Direction.BACKWARD
        if kind is LinkKind.WINDOW and stage < _KEPT_FACTORS:
            return _Direction.FORWARD
        if kind is LinkKind.OTHER and stage == _KEPT_FACTORS:
            is_kept = any(factor in dim for dims in rule.results for dim in dims)
            if not is_kept or factor in rule.sliding or factor in rule.reduction_factors:
                return _Direction.NONE
        return _Direction.BOTH

    def agreed(self, factor: int) -> Axes:
        """The longest list of axes with which no tensor that has the factor disagrees."""
        direction, count = self.direction(factor), len(self.link.operands)
        numbers = range(len(self.views))
        sources = {
            _Direction.NONE: numbers[:0],
            _Direction.FORWARD: numbers[:count],
            _Direction.BACKWARD: numbers[count:],
            _Direction.BOTH: numbers,
        }[direction]
        found = max((self.views[n].axes.get(factor, ()) for n in sources), key=len, default=())
        for view in self.views:
            for at, (ours, theirs) in enumerate(
                zip(found, view.axes.get(factor, ()), strict=False)
            ):
                if ours != theirs:
                    found = found[:at]
                    break
        return found

    def precedence(self, factor: int, axes: Axes) -> tuple[int, ...]:
        """Lower for the factor whose axes come from the larger tensor."""
        size, number = min(
            (-math.prod(self.network.shapes[end.tensor]), number)
            for number, (end, view) in enumerate(zip(self.ends, self.views, strict=True))
            if view.axes.get(factor, ())[: len(axes)] == axes
        )
        blocks = ways(axes, self.sizes) if self.link.kind is LinkKind.ELEMENTWISE else 0
        return size, -blocks, number, factor

    def extend(self, end: LinkEnd, view: Projection, factor: int, axes: Axes) -> None:
        """Gives a tensor's factor as many of `axes` as it has room for and does not yet use."""
        own = view.axes.get(factor)
        if own is None or len(own) >= len(axes):
            return
        d, dim = next((d, dim) for d, dim in enumerate(end.dims) if factor in dim)
        majors = dim[: dim.index(factor)] if self.rule.chained else ()
        if self.network.closed[end.tensor][d] or d in view.spare:
            return
        if any(ways(view.axes[f], self.sizes) != self.rule.sizes[f] for f in majors):
            return
        length = self.network.shapes[end.tensor][d]
        axes = axes[: capacity(self.rule, dim, factor, length, axes, self.sizes)]
        taken = {axis for each in (*view.axes.values(), *view.spare.values()) for axis in each}
        for axis in axes[len(own) :]:
            if axis in taken:
                break
            view.axes[factor] += (axis,)
