"""A small problem that costs no more than the whole one, for meshes on which that is too large.

Its choices are outlines, as in `sharding.outlines`: each stands for all candidates that have it,
and takes the least of their times and of their bytes. So its bound counts the traffic that every
plan sends along the counted axes, and takes the other axes to divide all work for nothing.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from planner.analysis.tasks import Task
from planner.formulation.guides import Guide, three_bundles
from planner.formulation.nodes import NodeMember
from planner.formulation.problem import formulate
from planner.formulation.space import Charge, SearchSpace, Size
from planner.formulation.tables import Choices, Tables, TaskCosts
from planner.graph.ir import Type
from planner.sharding.caching import cached_method
from planner.sharding.candidates import Domain
from planner.sharding.outlines import Codes, Outline, OutlineRouter
from planner.sharding.routes import Column, Router
from planner.sharding.specs import Axes, FactorView, TensorSharding
from planner.solver.problem import Costs
from planner.tuning import BUDGETS

_MOST_PLACEMENTS = 1000
"""Of the counted axes on one array. The routes between all pairs of them are priced."""


class Relaxation:
    """Of one search space on one mesh. Its `problem` has no limit yet."""

    def __init__(self, space: SearchSpace, router: Router) -> None:
        self.space, self._tables = space, _affordable(space, router)
        self._round = formulate(space, self._tables, (), None)
        self.problem = self._round.problem

    def guide(self, answers: Sequence[Sequence[int]]) -> Guide:
        """To the candidates that have the outlines of some answers."""
        outlines, uses = defaultdict(set), defaultdict[Outline, float](float)
        nodes = zip(self.space.nodes.domains, self._round.choices, strict=True)
        for node, (domain, choices) in enumerate(nodes):
            for answer in answers:
                outline = tuple(choices.cuts[answer[node]].tolist())
                outlines[domain.sizes].add(outline)
                uses[outline] += self.problem.costs[node][answer[node]]
        sizes, codes = self._tables.sizes, self._tables.codes
        return Guide(sizes, three_bundles(sizes, codes, uses), codes, dict(outlines))


def _affordable(space: SearchSpace, router: Router) -> "_OutlineTables":
    """They count the axes on slow links if that is at all affordable, and others if it is cheap."""
    topology, sizes = router.prices.model.topology, router.sizes
    speeds = {axis: min(span.link.bandwidth for span in topology.spans([axis])) for axis in sizes}
    axes = sorted(speeds, key=speeds.__getitem__)
    slow = sum(speeds[axis] < speeds[axes[-1]] for axis in axes) or len(axes)
    # A factor that no size has keeps a fast axis from standing in for a slow one.
    mark = next(n for n in itertools.count(2) if math.gcd(n, math.prod(sizes.values())) == 1)
    codes = {axis: size * (mark if axis in axes[slow:] else 1) for axis, size in sizes.items()}
    places = 2 + max((len(domain.sizes) for domain in space.nodes.domains), default=0)
    most = max(int(math.log(_MOST_PLACEMENTS, places)), 1)
    for count in range(min(len(axes), most), 0, -1):
        tables = _OutlineTables(router, {a: codes[a] for a in sizes if a in axes[:count]})
        if space.table_entries(tables.count) <= BUDGETS.relaxed[count <= slow]:
            break
    return tables


@dataclass(frozen=True, eq=False)
class _Outlines(Choices):
    """Its `cuts` are the outlines themselves."""

    whole_cuts: NDArray[np.int64]
    """By all axes, for the candidates of one outline after those of another."""
    first: NDArray[np.int64]
    """By outline: its first row there."""


class _OutlineTables(Tables):
    """An outline is written as a sharding whose axes are named for its entries."""

    def __init__(self, router: Router, codes: Codes) -> None:
        super().__init__(router)
        self.codes, self.outlines = codes, OutlineRouter(self.sizes, codes, self.prices)
        self.others = math.prod(size for axis, size in self.sizes.items() if axis not in codes)
        self.blocks = {1: 1}
        """By entry of an outline."""
        for axis, code in codes.items():
            self.blocks |= {old * code: n * self.sizes[axis] for old, n in self.blocks.items()}

    @cached_method
    def count(self, domain: Domain) -> int:
        """A node's outlines, or a few more."""
        found = {(1,) * len(domain.sizes)}
        free = [f for f in range(len(domain.sizes)) if not domain.fixed or domain.fixed[f] is None]
        for code in self.codes.values():
            found |= {
                (*old[:f], old[f] * code, *old[f + 1 :])
                for old in found
                for f in free
                if domain.sizes[f] % self.blocks[old[f] * code] == 0
            }
        return len(found)

    @cached_method
    def choices(self, domain: Domain, *_: object) -> _Outlines:
        count = len(domain.sizes)
        fixed = domain.fixed or (None,) * count
        pinned = {axis: [f] for f, axes in enumerate(fixed) for axis in axes or ()}
        free = [*(f for f, axes in enumerate(fixed) if axes is None), count]
        places = np.array(list(itertools.product(*(pinned.get(a, free) for a in self.sizes))))
        whole, own = np.ones((2, len(places), count + 1), np.int64)
        for (axis, size), place in zip(self.sizes.items(), places.T, strict=True):
            whole[np.arange(len(places)), place] *= size
            own[np.arange(len(places)), place] *= self.codes.get(axis, 1)
        valid = (np.array(domain.sizes, np.int64)[free[:-1]] % whole[:, free[:-1]] == 0).all(axis=1)
        for major, minor in domain.chains:
            valid &= (whole[:, minor] == 1) | (whole[:, major] == domain.sizes[major])
        rows = sorted(set(map(tuple, np.hstack([own[:, :-1], whole[:, :-1]])[valid].tolist())))
        both = np.array(rows, np.int64).reshape(len(rows), 2 * count)
        first = np.flatnonzero([True, *(both[1:, :count] != both[:-1, :count]).any(axis=1)])
        cuts = both[first, :count]
        assignments = tuple(tuple(map(_axes, row)) for row in cuts.tolist())
        return _Outlines(assignments, {}, cuts, both[:, count:], first)

    @cached_method
    def column(self, choices: Choices, view: FactorView) -> Column:
        groups = (*view.dims, view.partial)
        rows = np.stack([choices.cuts[:, list(each)].prod(axis=1) for each in groups], axis=1)
        spelt = ([*map(_axes, row)] for row in rows.tolist())
        return self.column_of(*(TensorSharding(tuple(dims), terms) for *dims, terms in spelt))

    @cached_method
    def column_of(self, *shardings: TensorSharding) -> Column:
        return Column(shardings, {str(entry): n for entry, n in self.blocks.items()})

    def is_smaller(self, first: Column, second: Column) -> NDArray[np.bool_]:
        return first.blocks[:, None] > second.blocks * self.others

    def _held_bytes(self, kind: Type, column: Column, size: Size) -> NDArray[np.float64]:
        """What an operation holds while it runs is left out."""
        copies = size if isinstance(size, int | float) else 0.0
        return np.asarray(column.nbytes(kind) // self.others * copies, np.float64)

    @cached_method
    def task(self, choices: _Outlines, task: Task, member: NodeMember) -> TaskCosts:
        seconds = task.seconds(choices.whole_cuts[:, member.factors], self.prices.model)
        least = np.minimum.reduceat(seconds, choices.first)
        if (fixed := task.rule.fixed) and task.rule.exchanges and None not in fixed:
            least = least + self._inside(task, tuple(axes or () for axes in fixed), seconds.max())
        return TaskCosts(least, np.zeros(len(least)))

    @cached_method
    def transfer(self, kind: Type, sources: Column, targets: Column, charge: Charge) -> Costs:
        (window, combined, sent_as, share, in_matmul), weight = charge
        ends = self._rows(sources), self._rows(targets)
        seconds = self.outlines.table(sent_as or kind, *ends, combined, window, in_matmul)
        return seconds * weight * share

    @cached_method
    def _rows(self, column: Column) -> NDArray[np.int64]:
        groups = ((*each.dims, each.partial) for each in column.shardings)
        return np.array([[math.prod(map(int, axes)) for axes in each] for each in groups])


def _axes(entry: int) -> Axes:
    return (str(entry),) * (entry > 1)
