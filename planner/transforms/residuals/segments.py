"""Cuts a forward pass into segments, each of which is recomputed just before its own gradients.

What one segment hands to the next is always kept. The cuts are those for which that, together with
all that the largest segment holds for its backward pass, takes the least memory.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.graph.ir import Graph, OpKind
from planner.transforms.residuals.pair import PassPair

_MOST_PLACES = 400
"""The places for a cut that are compared: a few for each layer of the deepest models."""
_STORED = 0.5
"""About this share of the bytes that a backward pass reads is in memory. The rest is fused."""
_FEW_SCANS = 4


def find_cuts(graph: Graph, pairs: Sequence[PassPair]) -> tuple[int, ...]:
    """The operations at which segments start, in all the pairs."""
    regions = {op.detail[0]: n for n, op in enumerate(graph.ops) if op.kind is OpKind.REGION}
    cuts: set[int] = set()
    for pair in pairs:
        # A scan of layers holds far more than what comes before it or after it.
        scans = [
            regions[each.forward]
            for each in pairs
            if each.is_scanned and graph.scopes[each.forward].parent == pair.forward
        ]
        walls = sorted([*pair.walls, *scans * (len(scans) <= _FEW_SCANS)])
        trips = graph.scopes[pair.forward].trips if pair.is_scanned else 1
        for start, end in itertools.pairwise([0, *walls, len(graph.ops)]):
            cuts.update(_best_cuts(pair, start, end, trips))
        cuts.update(walls)
    return tuple(sorted(cuts))


def segment_of(pair: PassPair, cuts: Sequence[int], number: int) -> int:
    return bisect.bisect_right(cuts, pair.made_at[number])


def own_cuts(graph: Graph, pair: PassPair, cuts: Sequence[int]) -> list[int]:
    """Those in a pair's own scopes."""
    return [n for n in cuts if n < len(graph.ops) and graph.ops[n].scope == pair.forward]


def segmented(pair: PassPair, cuts: Sequence[int]) -> PassPair:
    """The pair with no recipes for what crosses one of its own `cuts`, nor for the last segment
    before a backward pass in the same scope, which would be computed again at once."""
    last = {bisect.bisect_right(cuts, wall - 1) for wall in pair.walls}

    def stays(number: int) -> bool:
        own = segment_of(pair, cuts, number)
        crosses = bisect.bisect_right(cuts, pair.read_until.get(number, 0)) > own
        return number in pair.keepable and (crosses or own in last)

    return replace(pair, recipes={n: each for n, each in pair.recipes.items() if not stays(n)})


def _best_cuts(pair: PassPair, start: int, end: int, trips: int) -> list[int]:
    ours = [n for n, index in pair.made_at.items() if start <= index < end and n in pair.types]
    places = np.array(sorted({pair.made_at[n] for n in ours if n in pair.twins}))
    if len(places) < 2:
        return []
    made = np.searchsorted(places, [pair.made_at[n] for n in ours], "right") - 1
    read = np.searchsorted(places, [pair.read_until.get(n, 0) for n in ours], "right") - 1
    made, needed = np.maximum(made, 0), set(pair.needed)
    read, sizes = np.maximum(read, made), np.array([float(pair.types[n].nbytes) for n in ours])
    held = _STORED * sizes * [n in needed and n not in pair.weights for n in ours]

    count = len(places)
    crossing = np.cumsum(np.bincount(made, sizes, count) - np.bincount(read, sizes, count))
    windows = np.array_split(np.arange(count - 1), min(_MOST_PLACES, count - 1))
    ends = np.array([*(each[np.argmin(crossing[each])] for each in windows), count - 1])
    made, read, count = np.searchsorted(ends, made), np.searchsorted(ends, read), len(ends)
    # `handed[i, j]`: what a segment of the stretches from `i` to `j` makes for later ones.
    flows = np.zeros((count, count + 1))
    np.add.at(flows, (made, read), sizes)
    later = np.triu(np.cumsum(flows[:, ::-1], 1)[:, -2::-1])
    handed = trips * np.cumsum(later[::-1], 0)[::-1]
    total = np.cumsum([0, *np.bincount(made, held, count)])
    holds = total[1:] - total[:-1, None]

    best: tuple[float, list[int]] = total[-1], []
    most = total[-1] / 1.4
    while most >= max(holds.diagonal().max(), 1):
        firsts, cost = _cheapest(np.where(holds <= most, handed, np.inf))
        spans = itertools.pairwise([*firsts, count])
        best = min(best, (cost + max(holds[i, j - 1] for i, j in spans), firsts[1:]))
        most /= 1.4
    return [int(places[ends[first - 1] + 1]) for first in best[1]]


def _cheapest(costs: np.ndarray) -> tuple[list[int], float]:
    """The first stretch of each segment, where `costs[i, j]` is that of one from `i` to `j`."""
    count = len(costs)
    least, before = np.zeros(count + 1), [0] * count
    for j in range(count):
        options = least[: j + 1] + costs[: j + 1, j]
        before[j] = int(np.argmin(options))
        least[j + 1] = options[before[j]]
    firsts = [count]
    while firsts[-1]:
        firsts.append(before[firsts[-1] - 1])
    return firsts[:0:-1], float(least[-1])
