"""`TimeCut`, which says what runs in parts; and the search for the batch and for a large loss."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from planner import tuning
from planner.graph.ir import Graph, Phase
from planner.rules.factors import OpShardingRule
from planner.rules.registry import RuleBook
from planner.transforms.microbatches.loop import looped
from planner.transforms.microbatches.marks import Mark, Marks, follow
from planner.transforms.microbatches.region import PartsLoop, find_loop

_WIDE = 2
"""Logits are at least this many times as wide as what they are made from."""
_PER_TOKEN = 8
"""A loss's chunk takes in the values that have up to this many elements for each token."""


class TimeCut(NamedTuple):
    """A dimension of one of the graph's values, whose `count` parts run in turn."""

    value: int
    dim: int
    count: int  # type: ignore[assignment]
    is_loss: bool = False
    """Whether only the value, which is logits, and what is as large as they are, is cut."""


class Cutter:
    """Cuts one graph in any number of ways."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.loop = functools.cache(self._loop)

    @functools.cached_property
    def rules(self) -> Sequence[OpShardingRule]:
        book = RuleBook()
        return [book.rule(self.graph, op) for op in self.graph.ops]

    def applied(self, cut: TimeCut) -> Graph:
        """The graph itself if nothing can be cut so, as when a saved plan is for another."""
        found = self.loop(cut)
        return looped(self.graph, *found, cut.count) if found else self.graph

    def batch(self, seeds: Iterable[tuple[int, int]], count: int | None = None) -> TimeCut | None:
        """Of some values' dimensions, the one whose loop holds most.

        The parts are `count`, or else the fewest that there can be.
        """
        cuts = []
        for value, dim in seeds:
            length = self.graph.types[value].shape[dim]
            cut = TimeCut(
                value, dim, count or next(n for n in range(2, length + 1) if length % n == 0)
            )
            if found := self.loop(cut):
                cuts.append((found[1].made_bytes, cut))
        return max(cuts, key=lambda each: each[0])[1] if cuts else None

    def length(self, cut: TimeCut) -> int:
        return self.graph.types[cut.value].shape[cut.dim]

    def loss(self, devices: int) -> TimeCut | None:
        """The largest logits' longest other dimension, in chunks, if that is safe."""
        graph, found = self.graph, []
        for op in graph.ops:
            if op.primitive == "dot_general" and op.phase in (Phase.FORWARD, Phase.PLAIN):
                kind, (_, batched) = graph.types[op.results[0]], op.eqn.params["dimension_numbers"]
                operands = [graph.types[value].size for value in op.operands]
                if len(kind.shape) > 1 and not batched[0] and kind.size >= _WIDE * min(operands):
                    found.append((kind.nbytes, op.results[0]))
        if not found:
            return None
        shape = graph.types[value := max(found)[1]].shape
        dim = max(range(len(shape) - 1), key=shape.__getitem__)
        tokens = math.prod(shape[:-1]) // devices
        count = min(max(tokens // tuning.CHUNK_TOKENS, tuning.CHUNKS[0]), tuning.CHUNKS[1])
        counts = [n for n in range(2, 2 * count) if shape[dim] % n == 0]
        cut = TimeCut(value, dim, min(counts, key=lambda n: abs(n - count), default=0), True)
        loop = self.loop(cut)
        return cut if loop and loop[1].saved_bytes > 0 else None

    def _loop(self, cut: TimeCut) -> tuple[Marks, PartsLoop] | None:
        graph = self.graph
        maker = graph.maker(cut.value) if cut.value < len(graph.types) else None
        if maker is None or cut.dim >= len((seed := graph.types[cut.value]).shape):
            return None
        if cut.count < 2 or seed.shape[cut.dim] % cut.count:
            return None

        def goes_through(value: int) -> bool:
            size, tokens = graph.types[value].size, seed.size // seed.shape[-1]
            return not cut.is_loss or size >= seed.size * 0.75 or size <= _PER_TOKEN * tokens

        marks = follow(graph, self.rules, (cut.value, Mark(cut.dim)), cut.count, goes_through)
        loop = find_loop(graph, self.rules, marks, maker.scope)
        return (marks, loop) if loop else None
