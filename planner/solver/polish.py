"""Local search that leaves no single node able to do better, or as well at a lower index."""

import numpy as np

from planner.solver.arrays import Floats, Ints, Mask, offsets_of, ranges, sum_by
from planner.solver.clock import Clock
from planner.solver.model import Model

_ROUNDING = 1e-14
_MOST_ROUNDS = 200


def polish(model: Model, choices: Ints, clock: Clock) -> Ints:
    """Improves a valid answer until no node can move, or until time is up."""
    choices, memory = choices.copy(), model.memory
    free = -memory.excess(choices)
    usages = _grouped(memory.node, np.arange(len(memory.node)), model.num_nodes)
    ends = np.concatenate([model.first, model.second])
    neighbours = _grouped(ends, np.roll(ends, len(model.first)), model.num_nodes)
    active = np.ones(model.num_nodes, bool)
    for _ in range(_MOST_ROUNDS):
        if not active.any() or clock.left <= 0:
            break
        slots = _better_slots(model, choices, active)
        wanting = np.zeros(model.num_nodes, bool)
        wanting[model.owner[slots]] = True
        stale = np.zeros(model.num_nodes, bool)
        for slot in slots[_may_fit(model, choices, free)[slots]].tolist():
            node = model.owner[slot]
            if stale[node] or clock.left <= 0:
                continue
            choice, own = slot - model.offsets[node], _group(usages, node)
            first = memory.offsets[own]
            growth = memory.sizes[first + choice] - memory.sizes[first + choices[node]]
            if not _take(free, memory.start[own], memory.end[own], growth):
                continue
            choices[node] = choice
            stale[node] = stale[_group(neighbours, node)] = True
        active = stale | wanting if stale.any() else stale
    return choices


def _grouped(keys: Ints, values: Ints, count: int) -> tuple[Ints, Ints]:
    return values[np.argsort(keys, kind="stable")], offsets_of(np.bincount(keys, minlength=count))


def _group(grouped: tuple[Ints, Ints], key: int) -> Ints:
    return grouped[0][grouped[1][key] : grouped[1][key + 1]]


def _take(free: Ints, starts: Ints, ends: Ints, growth: Ints) -> bool:
    """Takes the growth of some usages out of `free`, if there is that much."""
    spans = [span for span in zip(starts, ends, growth, strict=True) if span[2]]
    for start, end, amount in spans:
        free[start:end] -= amount
    if all(amount < 0 or free[start:end].min() >= 0 for start, end, amount in spans):
        return True
    for start, end, amount in spans:
        free[start:end] += amount
    return False


def _may_fit(model: Model, choices: Ints, free: Ints) -> Mask:
    """Rules out, all at once, the moves that would overfill the tightest step."""
    if not len(free):
        return np.ones(len(model.costs), bool)
    held = model.charges((np.arange(len(free)) == free.argmin()).astype(np.float64))
    return held - held[model.offsets[:-1] + choices][model.owner] <= free.min()


def _better_slots(model: Model, choices: Ints, active: Mask) -> Ints:
    """Returns the moves of the active nodes that gain, or tie at a lower index, best first."""
    costs: Floats = model.costs.copy()
    for near, far in (model.first, model.second), (model.second, model.first):
        edges = np.flatnonzero(active[near])
        lengths, width = model.sizes[near[edges]], model.sizes[model.second[edges]]
        position = ranges(np.zeros(len(edges), np.int64), lengths)
        if near is model.first:
            origin, index = choices[far[edges]], position * width.repeat(lengths)
        else:
            origin, index = choices[far[edges]] * width, position
        paid = model.pool[(model.base[edges] + origin).repeat(lengths) + index]
        costs += sum_by(model.offsets[near[edges]].repeat(lengths) + position, paid, len(costs))
    taken = (model.offsets[:-1] + choices)[model.owner]
    change = costs - costs[taken]
    better = (change < -_ROUNDING * costs[taken]) | (change <= 0) & (np.arange(len(costs)) < taken)
    slots = np.flatnonzero(better & active[model.owner])
    return slots[np.argsort(change[slots], kind="stable")]
