"""`PassPair`: what a forward pass computes for its backward pass, in terms of value numbers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from planner.graph.ir import Op, Type


@dataclass(frozen=True, eq=False)
class Recipe:
    """An operation that the backward pass could run."""

    op: Op
    reads: tuple[int | None, ...]
    """The operands' numbers. `None` stands for one that is at hand as the operation has it."""
    makes: tuple[int, ...]


@dataclass(eq=False)
class PassPair:
    """Two scans, or if `forward` and `backward` are one scope, its two phases."""

    forward: int
    backward: int
    numbers: Sequence[int]
    """By value of the graph: see `graph.numbering`. Most fields are by these numbers."""
    recipes: dict[int, Recipe] = field(default_factory=dict)
    """For each that can be computed in the backward pass."""
    twins: dict[int, Recipe] = field(default_factory=dict)
    """For each that the forward pass computes: how it does."""
    keepable: dict[int, int] = field(default_factory=dict)
    """The value of the graph that would be kept, by which a plan names it."""
    types: dict[int, Type] = field(default_factory=dict)
    made_at: dict[int, int] = field(default_factory=dict)
    """The forward operation that makes it, or the last of those that it follows from."""
    read_until: dict[int, int] = field(default_factory=dict)
    """The last forward operation that reads it."""
    inputs: dict[int, int] = field(default_factory=dict)
    """The edge by which a forward scan is given it."""
    weights: set[int] = field(default_factory=set)
    """Those that are only casts or views of what the forward pass is given."""
    readers: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By operation that stays, and by operand position: the number that it needs."""
    replaced: set[int] = field(default_factory=set)
    """The operations by which the user's checkpoints recompute."""
    fuller: dict[int, Recipe] = field(default_factory=dict)
    """By forward operation: a form of it that also gives what only the backward pass needs."""
    walls: list[int] = field(default_factory=list)
    """The first backward operation after each run of forward ones."""

    @property
    def is_scanned(self) -> bool:
        return self.forward != self.backward

    @property
    def needed(self) -> list[int]:
        """In the order in which the backward pass first reads them."""
        return list(dict.fromkeys(n for each in self.readers.values() for n in each.values()))

    def closure(
        self, wanted: Iterable[int], is_held: Callable[[int], bool]
    ) -> tuple[list[Recipe], list[int]]:
        """What must run, in order, to have `wanted` from `held`; and the numbers it starts from."""
        recipes, leaves, seen = dict[Recipe, None](), list[int](), set[int]()
        pending: list[int | Recipe] = [*reversed(list(wanted))]
        while pending:
            if isinstance(each := pending.pop(), Recipe):
                recipes[each] = None
            elif each not in seen:
                seen.add(each)
                if is_held(each) or (recipe := self.recipes.get(each)) is None:
                    leaves.append(each)
                else:
                    pending += [recipe, *(n for n in recipe.reads[::-1] if n is not None)]
        return list(recipes), leaves
