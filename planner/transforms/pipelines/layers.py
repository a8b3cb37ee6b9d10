"""Finds the scans over layers and the batch that passes through them, or what stands in the way."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from planner.graph import sources
from planner.graph.ir import EdgeKind, Graph, Op, OpKind, Phase, Type
from planner.rules.factors import OpShardingRule
from planner.rules.registry import RuleBook
from planner.transforms.microbatches.forms import TERM, Forms, acts, forms_of, units_of
from planner.transforms.microbatches.marks import Mark, Marks, follow
from planner.transforms.pipelines.late_sums import with_late_sums

_KERNELS = ("custom_partitioning", "ffi_call", "pallas_call", "shard_map")


class Obstacle(Exception):
    """Why a program cannot be pipelined, as a clause that names the user's line."""

    def __init__(self, op: Op, what: str, why: str) -> None:
        super().__init__(f"{what} at {sources.located(op)} {why}")


class Layers(NamedTuple):
    """What a pipeline would be made of."""

    graph: Graph
    marks: Marks
    scans: dict[int, Forms]
    """By the index of each scan's region, forward and backward."""


def find_layers(graph: Graph, stages: int, count: int) -> Layers:
    """For a batch in `count` parts. Scans of fewer trips than `stages` are left as they are."""
    finder = _Finder(graph, stages)
    for region in finder.candidates:
        obstacle = None
        for seed, probe in finder.seeds(region, count):
            try:
                if found := finder.layers(region, seed, probe):
                    return found
            except Obstacle as error:
                obstacle = obstacle or error
        if obstacle:
            raise obstacle
    raise finder.absence(count)


class _Finder:
    def __init__(self, graph: Graph, stages: int) -> None:
        book = RuleBook()
        self.graph, self.stages = graph, stages
        self.rules: Sequence[OpShardingRule] = [book.rule(graph, op) for op in graph.ops]
        flops, phases = Counter[int](), [set[Phase]() for _ in graph.scopes]
        for op, rule in zip(graph.ops, self.rules, strict=True):
            for scope in self._around(op.scope) if rule.flops else ():
                flops[scope] += int(rule.flops) * graph.runs[op.scope]
                phases[scope].add(op.phase)
        self.scans = [
            index
            for index, op in enumerate(graph.ops)
            if op.kind is OpKind.REGION and (own := graph.scopes[op.detail[0]]).kind == "scan"
            if flops[op.detail[0]] and not own.parts and self._given(index, EdgeKind.SLICED)
            if self._given(index, EdgeKind.CARRIED)
            if not {Phase.FORWARD, Phase.BACKWARD} <= phases[op.detail[0]]  # it accumulates
        ]
        self.scans.sort(
            key=lambda n: (graph.ops[n].phase is Phase.BACKWARD, -flops[self._scope(n)])
        )
        self.candidates = [n for n in self.scans if graph.scopes[self._scope(n)].trips >= stages]
        """The forward ones first, the largest first."""

    def seeds(self, region: int, count: int) -> Iterator[tuple[tuple[int, Mark], int]]:
        """Where the scan's largest carry may have the batch, and the count to try that with.

        If its rows are tokens, parts must be blocks of them. Any count will do in place of one.
        """
        value = self._carry(region)
        for dim, length in enumerate(self.graph.types[value].shape):
            probe = (
                count
                if count > 1
                else next((n for n in range(2, length) if length % n == 0), length)
            )
            if length > 1 and length % probe == 0:
                for stride in dict.fromkeys((1, length // probe)):
                    yield (value, Mark(dim, stride)), probe
            elif length > 1:
                return  # what follows is no batch

    def layers(self, region: int, seed: tuple[int, Mark], count: int) -> Layers | None:
        """`None` if by that seed the scan is over examples, or over time, and not over weights."""
        graph, marks = self.graph, follow(self.graph, self.rules, seed, count)
        regions = [n for n in self.candidates if self._has_layers(n, marks)]
        scopes = set(map(self._scope, regions))
        regions = [n for n in regions if scopes.isdisjoint(self._around(graph.ops[n].scope))]
        if region not in regions:
            return None
        scans = {}
        for each in sorted(regions):
            ops = [n for unit, n in units_of(graph, graph.ops[each].scope) if unit == each]
            scans[each] = forms_of(graph, marks, ops)
        if (changed := with_late_sums(graph, marks, scans)) is not graph:
            finder = _Finder(changed, self.stages)
            own = next(n for n in finder.candidates if finder._carry(n) == seed[0])
            return finder.layers(own, seed, count)
        for forms in scans.values():
            self._check(forms, marks)
        return Layers(graph, marks, scans)

    def absence(self, count: int) -> Obstacle:
        """For a program in which no scan will do."""
        graph = self.graph
        if not self.scans:
            op = graph.ops[max(range(len(graph.ops)), key=self._weight)]
            why = "is in no scan over layers. Stack their weights, and use jax.lax.scan"
            return Obstacle(op, op.primitive or "the step", why)
        op = graph.ops[region := (self.candidates or self.scans)[0]]
        if not self.candidates:
            trips = graph.scopes[self._scope(region)].trips
            return Obstacle(op, "the scan", f"has {trips} layers, too few for {self.stages} stages")
        shape = list(graph.types[self._carry(region)].shape)
        why = f"carries {shape} through no weights, or {count} microbatches do not divide its batch"
        return Obstacle(op, "the scan", why)

    def _weight(self, index: int) -> tuple[bool, float]:
        op = self.graph.ops[index]
        return bool(op.primitive) and op.phase is not Phase.BACKWARD, self.rules[index].flops

    def _check(self, forms: Forms, marks: Marks) -> None:
        graph = self.graph
        for index in forms.wants:
            op = graph.ops[index]
            if any(graph.types[value].host for value in op.results):
                raise Obstacle(op, "the offloading", "is in the layers. Let the plan choose it")
        if not forms.blockers:
            return
        acting = [index for index in forms.blockers if acts(graph, index)]
        op = graph.ops[index := (acting or forms.blockers)[0]]
        given = [value for value in op.operands if forms.values.get(value) is TERM]
        if acting:
            why = "has an effect, which would be repeated for each microbatch"
        elif op.primitive in _KERNELS:
            why = "has sizes that were fixed when it was traced. Wrap it in planner.shardable"
        elif given:
            why = "needs a sum over the whole batch, as a batch norm does"
        else:
            why = "mixes the examples of the batch"
        raise Obstacle(op, op.primitive or "the loop", why)

    def _has_layers(self, region: int, marks: Marks) -> bool:
        """Whether it carries the batch, and takes slices of something else."""
        carried, sliced = (self._given(region, x) for x in (EdgeKind.CARRIED, EdgeKind.SLICED))
        return any(n in marks.ops for n in carried) and any(n not in marks.ops for n in sliced)

    def _given(self, region: int, kind: EdgeKind) -> list[int]:
        """The sinks by which a scan gets arrays of numbers through edges of this kind."""
        graph = self.graph
        edges = (n for n in graph.scopes[self._scope(region)].edges if graph.edge_ops[n])
        return [graph.edge_ops[n][0] for n in edges if _is_array(graph.edges[n][:2], kind)]

    def _carry(self, region: int) -> int:
        values = (self.graph.ops[n].operands[0] for n in self._given(region, EdgeKind.CARRIED))
        return max(values, key=lambda value: self.graph.types[value].nbytes)

    def _scope(self, region: int) -> int:
        return int(self.graph.ops[region].detail[0])

    def _around(self, scope: int) -> Iterator[int]:
        while scope >= 0:
            yield scope
            scope = self.graph.scopes[scope].parent


def _is_array(edge: tuple[EdgeKind, Type], kind: EdgeKind) -> bool:
    own, array = edge
    return own is kind and array.size > 1 and jnp.issubdtype(array.dtype, jnp.number)
