"""Cost vectors and tables over candidates. Equal ones are made once, and are the same object."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.analysis.interiors import Interior
from planner.analysis.tasks import Task
from planner.backend.fusion import Fusion, Scratch
from planner.formulation.guides import Guide
from planner.formulation.nodes import NodeMember
from planner.formulation.space import Charge, Size
from planner.graph.ir import Type
from planner.rules.factors import Assignment, Split
from planner.sharding.caching import cached_method
from planner.sharding.candidates import Domain, candidates
from planner.sharding.routes import Column, Router
from planner.sharding.specs import Axes, FactorView, TensorSharding, ways
from planner.solver.problem import Costs


@dataclass(frozen=True, eq=False)
class Choices:
    """A node's candidates."""

    assignments: tuple[Assignment, ...]
    index: dict[Assignment, int]
    cuts: NDArray[np.int64]
    """By candidate and factor: the number of blocks."""


class TaskCosts(NamedTuple):
    """By candidate."""

    seconds: Costs
    """With the collectives inside the operation. Infinite where the split cannot be done."""
    result_bytes: Costs
    """To break ties."""


class Tables:
    """Prices candidates on one mesh, and remembers what it has priced."""

    def __init__(self, router: Router) -> None:
        self.router, self.sizes, self.prices = router, router.sizes, router.prices
        self.padding: Fusion | None = None

    def pad(self, fusion: Fusion) -> None:
        """From now on, live ranges count this compiler's `row_padding`."""
        self.padding = fusion
        self.held_bytes.cache_clear()

    def forget(self) -> None:
        """Frees the tables between nodes, which the next set of candidates will hardly need."""
        self.transfer.cache_clear()

    @cached_method
    def choices(
        self,
        domain: Domain,
        bundles: tuple[Axes, ...],
        base: Assignment | None,
        guide: Guide | None,
    ) -> Choices:
        found = guide.candidates(domain) if guide else candidates(domain, self.sizes, bundles, base)
        return self.among(*found)

    @cached_method
    def among(self, *assignments: Assignment) -> Choices:
        cuts = [[ways(axes, self.sizes) for axes in each] for each in assignments]
        index = {each: n for n, each in enumerate(assignments)}
        return Choices(assignments, index, np.array(cuts, np.int64, ndmin=2))

    @cached_method
    def column(self, choices: Choices, view: FactorView) -> Column:
        return self.column_of(*[view.sharding(each, self.sizes) for each in choices.assignments])

    @cached_method
    def column_of(self, *shardings: TensorSharding) -> Column:
        return Column(shardings, self.sizes)

    def is_smaller(self, first: Column, second: Column) -> NDArray[np.bool_]:
        """Whether each sharding of `first` has smaller blocks than each of `second`."""
        return first.blocks[:, None] > second.blocks

    @cached_method
    def held_bytes(self, kind: Type, column: Column, size: Size) -> NDArray[np.int64]:
        """The bytes of a `LiveRange` in each of a column's shardings."""
        return np.array(self._held_bytes(kind, column, size), np.int64)

    def _held_bytes(self, kind: Type, column: Column, size: Size) -> Any:
        if isinstance(size, Interior):
            return [size.nbytes(Split(each.dims, self.sizes)) for each in column.shardings]
        blocks = (each.block(kind.shape, self.sizes) for each in column.shardings)
        if isinstance(size, Scratch):
            return [size.nbytes(kind, block) for block in blocks]
        nbytes = column.nbytes(kind) * size
        if self.padding is None or len(kind.shape) < 2 or not kind.size:
            return nbytes
        return nbytes * self.padding.row_padding(kind.shape[-1], column.cuts[:, -1])

    @cached_method
    def task(self, choices: Choices, task: Task, member: NodeMember) -> TaskCosts:
        """Of one operation, under each candidate of its node."""
        seconds, held = np.zeros((2, len(choices.assignments)))
        if choices.assignments:
            seconds = seconds + task.seconds(choices.cuts[:, member.factors], self.prices.model)
        if task.rule.exchanges:
            pairs = zip(choices.assignments, seconds.tolist(), strict=True)
            seconds += [self._inside(task, member.own(each), own) for each, own in pairs]
        for kind, view in zip(task.results, member.results, strict=True):
            held += self.column(choices, view).nbytes(kind)
        return TaskCosts(seconds, held)

    def _inside(self, task: Task, assignment: Assignment, compute: float) -> float:
        """The seconds of an operation's own collectives. Nothing forbids those of a `shard_map`."""
        rule, split = task.rule, Split(assignment[: len(task.rule.sizes)], self.sizes)
        if (found := self.prices.inside(rule, split)) is None:
            return math.inf
        price = self.prices.seconds if rule.fixed is None else self.prices.cost
        saved = sum(self.prices.saved_inside(rule, split, compute)) if rule.body else 0.0
        return sum(price(each.kind, each.axes, each.bytes) * each.trips for each in found) - saved

    @cached_method
    def transfer(self, kind: Type, sources: Column, targets: Column, charge: Charge) -> Costs:
        """The exposed seconds a step of resharding a value from each source to each target."""
        (window, combined, sent_as, share, in_matmul), weight = charge
        seconds = self.router.table(sent_as or kind, sources, targets, combined, window, in_matmul)
        return np.ascontiguousarray(seconds * weight * share)
