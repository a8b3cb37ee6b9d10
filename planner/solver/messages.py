"""Sequential tree-reweighted message passing (TRW-S), at any temperature.

Each edge sends each of its nodes a message, a vector over that node's choices. A node's belief is
its costs plus its messages. Nodes are put in levels with no edge inside a level, and a sweep goes
up the levels and down again, setting each message in its direction to

    message[j -> i](a) = softmin_b  table(a, b) + belief[j](b) / chains[j] - message[i -> j](b)

where `chains[j]` is the larger of j's numbers of edges up and down, and the softmin at
temperature `t` is `-t log sum exp(-x / t)`. At zero that is the minimum, and the sweep's value
is a lower bound on every answer's cost (Kolmogorov, 2006).

A level is one batch of array operations. An exact sweep reads every table. It also keeps the
terms of each softmin that matter as a sparse matrix, so that the sweeps after it, at the same
temperature, are matrix-vector products, until the messages have moved too far for that.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from planner.solver.arrays import Floats, Ints, join, offsets_of, ranges, segment_min, sum_by
from planner.solver.clock import Clock
from planner.solver.model import Model

_LEVELS = 12
"""More levels carry news further in a sweep. Fewer make larger batches, which run faster."""
_REACH = 300.0
"""A term this many temperatures above the least one is left out of a softmin, as negligible."""
_DENSE = 0.7
"""If this share of the terms is within reach, it is quicker to keep them all."""
_BATCH_CELLS = 1 << 16
"""A level is split into batches of about this many table entries, which stay in the cache."""
_CACHED_CELLS = 12_000_000
"""Up to this many table entries are kept laid out for exact sweeps, at 12 bytes each."""
_KERNEL_CELLS = 50_000_000
"""Kernels are kept for up to this many table entries, at 12 bytes each."""


@dataclass
class _MessageBatch:
    """Messages that can be updated at once: the slice `rows` of `Messages.values`.

    The `source_` fields gather what their senders believe. `cells` and `kernel` are caches.
    """

    rows: slice
    downward: bool
    starts: Ints
    lengths: Ints
    weights: Floats
    slots: Ints
    source_rows: Ints
    source_slots: Ints
    source_shares: Floats
    source_starts: Ints
    tables: Ints
    keeps_kernel: bool
    cells: tuple[Ints, Floats, Ints] | None = None
    kernel: tuple[Any, Floats, Floats, float] | None = None


class Messages:
    """The messages of a model in which every choice has an allowed partner on every edge.

    The message along arc `a` starts at `values[position[a]]`. `level` overrides each node's level.
    In a tied model, edge `e` stands for `weights[e]` copies with equal messages, and has a table of
    its own, which is their sum.
    """

    def __init__(
        self, model: Model, clock: Clock, weights: Floats | None = None, level: Ints | None = None
    ) -> None:
        self.model, self.clock = model, clock
        self.level = level = _levels(model) if level is None else level
        target, source = model.arc_targets, model.arc_sources
        self.weights = np.ones(len(target)) if weights is None else np.tile(weights, 2)
        downward = level[source] > level[target]
        below = sum_by(target, self.weights * ~downward, model.num_nodes)
        above = sum_by(target, self.weights * downward, model.num_nodes)
        self.chains = np.maximum(np.maximum(below, above), 1.0)
        self._kept_shares = (1 - above / self.chains, 1 - below / self.chains)

        turn = np.where(downward, 2 * level.max(initial=0) + 1 - level[target], level[target])
        order = np.argsort(turn, kind="stable")
        lengths = model.sizes[target[order]]
        offsets = offsets_of(lengths)
        self.position = np.empty(len(target), np.int64)
        self.position[order] = offsets[:-1]
        self.values = np.zeros(offsets[-1])
        self._slots = ranges(model.offsets[target[order]], lengths)
        self._row_weights = None if weights is None else np.repeat(self.weights[order], lengths)
        self.beliefs = model.costs.copy()

        self._tables = _SparseTables(model, self.weights[: len(model.first)])
        table = np.concatenate([model.table, model.table + len(model.tables)])
        work = np.cumsum(self._tables.counts[table[order]])
        self._cache = not len(work) or work[-1] <= _CACHED_CELLS
        keys = turn[order] * len(order) + work // _BATCH_CELLS
        cuts = [*np.flatnonzero(np.diff(keys, prepend=-1)).tolist(), len(order)]
        self._batches = []
        for low, high in pairwise(cuts):
            arcs, rows = order[low:high], slice(offsets[low], offsets[high])
            widths = model.sizes[source[arcs]]
            reverse = (arcs + len(model.first)) % len(target)
            batch = _MessageBatch(
                rows,
                bool(downward[arcs[0]]),
                offsets[low:high] - offsets[low],
                lengths[low:high],
                self.weights[arcs],
                self._slots[rows],
                ranges(self.position[reverse], widths),
                ranges(model.offsets[source[arcs]], widths),
                np.repeat(1 / self.chains[source[arcs]], widths),
                offsets_of(widths)[:-1],
                table[arcs],
                bool(work[high - 1] <= _KERNEL_CELLS),
            )
            self._batches.append(batch)

    def reset(self, values: Floats, costs: Floats) -> None:
        """Takes new messages, and new node costs."""
        self.values = values
        self.beliefs = costs + sum_by(self._slots, self.weighted(values), len(costs))

    def weighted(self, values: Floats) -> Floats:
        return values if self._row_weights is None else values * self._row_weights

    def sweep(self, temperature: float, downward: bool) -> float:
        """Updates the messages in one direction. At zero temperature, returns a bound."""
        total = 0.0
        for batch in self._batches:
            if batch.downward != downward:
                continue
            self.clock.spend(40 + 0.035 * len(batch.slots))
            incoming = self.beliefs.take(batch.source_slots)
            incoming *= batch.source_shares
            incoming -= self.values.take(batch.source_rows)
            outgoing = _by_kernel(batch, incoming, temperature)
            if outgoing is None:
                outgoing = self._exact(batch, incoming, temperature)
            least = np.minimum.reduceat(outgoing, batch.starts)
            outgoing = outgoing - least.repeat(batch.lengths)
            change = outgoing - self.values[batch.rows]
            if self._row_weights is not None:
                change *= self._row_weights[batch.rows]
            np.add.at(self.beliefs, batch.slots, change)
            self.values[batch.rows] = outgoing
            total += (least * batch.weights).sum()
        least = segment_min(self.beliefs, self.model.offsets)
        return float(total + (least * self._kept_shares[downward]).sum() + self.model.constant)

    def _exact(self, batch: _MessageBatch, incoming: Floats, temperature: float) -> Floats:
        """Returns the softmins from the tables themselves, and keeps the terms that matter."""
        cells = batch.cells or self._tables.lay_out(batch)
        if self._cache and temperature:
            batch.cells = cells
        columns, costs, offsets = cells
        self.clock.spend(len(costs) * (0.02 if temperature or not batch.cells else 0.005))
        terms = incoming.take(columns)
        terms += costs
        least = segment_min(terms, offsets)
        if not temperature:
            return least
        terms -= least.repeat(np.diff(offsets))
        terms *= -1 / temperature
        is_near = terms > -_REACH
        if np.count_nonzero(is_near) < _DENSE * len(terms):
            near = np.flatnonzero(is_near)
            terms, columns, offsets = (
                terms.take(near),
                columns.take(near),
                near.searchsorted(offsets),
            )
        else:
            np.maximum(terms, -_REACH, out=terms)
        parts = np.exp(terms, out=terms), columns, offsets.astype(np.int32)
        kernel = sparse.csr_array(parts, shape=(len(least), len(incoming)))
        if batch.keeps_kernel:
            batch.kernel = (kernel, incoming, least, temperature)
        return least - temperature * np.log(kernel @ np.ones(len(incoming)))


def _by_kernel(batch: _MessageBatch, incoming: Floats, temperature: float) -> Floats | None:
    """Returns the softmins, unless a term that the kernel left out could now matter."""
    if not batch.kernel or batch.kernel[3] != temperature:
        return None
    kernel, origin, least, _ = batch.kernel
    moved = origin - incoming
    moved *= 1 / temperature
    if moved.max() - moved.min() > _REACH - 10:
        return None
    sums = np.log(kernel @ np.exp(moved, out=moved))
    sums *= -temperature
    sums += least
    return sums


class _SparseTables:
    """The allowed entries of each distinct table, and then of each one's transpose."""

    def __init__(self, model: Model, weights: Floats) -> None:
        tables = list(model.tables)
        for edge in np.flatnonzero(weights != 1).tolist():
            tables[model.table[edge]] = model.tables[model.table[edge]] / weights[edge]
        tables += [table.T for table in tables]
        heights, sizes = np.array([(len(t), t.size) for t in tables], np.int64).reshape(-1, 2).T
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BATCH_CELLS, prepend=-1)).tolist()
        parts = [_allowed(tables[low:high]) for low, high in pairwise([*cuts, len(tables)])]
        self.row_counts, self.columns, self.costs = (
            join([part[n] for part in parts], dtype)
            for n, dtype in enumerate((np.int64, np.int32, np.float64))
        )
        self.first_row, row_offsets = offsets_of(heights), offsets_of(self.row_counts)
        self.starts = row_offsets[self.first_row]
        self.counts = np.diff(self.starts)

    def lay_out(self, batch: _MessageBatch) -> tuple[Ints, Floats, Ints]:
        """Returns a batch's entries as a CSR matrix from incoming to outgoing rows."""
        counts = self.counts[batch.tables]
        rows = ranges(self.first_row[batch.tables], batch.lengths)
        entries = ranges(self.starts[batch.tables], counts)
        columns = self.columns.take(entries)
        columns += batch.source_starts.astype(np.int32).repeat(counts)
        return columns, self.costs.take(entries), offsets_of(self.row_counts.take(rows))


def _allowed(tables: list[Floats]) -> tuple[Ints, Any, Floats]:
    """Returns the number of allowed entries in each row, and each such entry's column and cost."""
    heights, widths = np.array([table.shape for table in tables], np.int64).T
    entries, rows = join(tables, np.float64), offsets_of(widths.repeat(heights))
    allowed = np.flatnonzero(entries < np.inf)
    counts = np.diff(allowed.searchsorted(rows))
    return counts, (allowed - rows[:-1].repeat(counts)).astype(np.int32), entries[allowed]


def _levels(model: Model) -> Ints:
    """Colours the graph so that paths tend to climb, which carries news far in one sweep."""
    earlier: list[list[int]] = [[] for _ in range(model.num_nodes)]
    for first, second in zip(model.first.tolist(), model.second.tolist(), strict=True):
        earlier[max(first, second)].append(min(first, second))
    levels: list[int] = []
    for neighbours in earlier:
        used = {levels[node] for node in neighbours}
        wanted = levels[max(neighbours)] + 1 if neighbours else 0
        cycle = ((wanted + step) % _LEVELS for step in range(_LEVELS))
        levels.append(next((level for level in cycle if level not in used), max(used | {0}) + 1))
    return np.array(levels, np.int64)
