"""What a function's earlier plans mean for its next call."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jax.sharding import NamedSharding, PartitionSpec

from planner.api.plan import Plan
from planner.api.signature import Place, Signature


def serves(plan: Plan, typed: Sequence[PartitionSpec | None]) -> bool:
    """The plan for code that may depend on its arguments' specs serves only those that it was
    traced for, and those that its own results have."""
    traced = plan._executable.traced
    return not traced.given or all(
        spec is None
        or any(
            NamedSharding(plan.mesh, spec).is_equivalent_to(known, len(array.shape))
            for known in (NamedSharding(plan.mesh, first), wanted)
        )
        for spec, first, wanted, array in zip(
            typed,
            traced.given,
            plan._argument_shardings,
            plan._executable.signature.arrays,
            strict=True,
        )
    )


def earlier_layouts(
    plans: Iterable[Plan], places: Sequence[Place], signature: Signature
) -> dict[int, PartitionSpec]:
    """The layouts that earlier plans gave to state, and to arguments that have not changed."""
    found: dict[int, PartitionSpec] = {}
    by_argument: dict[str, list[int]] = defaultdict(list)
    for number, place in enumerate(places):
        by_argument[place.keys[0]].append(number)
    for plan in plans:
        state = {plan._paths[number] for number in plan._state}
        for numbers in by_argument.values():
            same = {
                n: leaf.sharding.spec
                for n in numbers
                if (leaf := plan._leaves.get(places[n].path)) is not None
                and (leaf.shape, leaf.dtype) == signature.arrays[n][:2]
            }
            for n, spec in same.items():
                if len(same) == len(numbers) or places[n].path in state:
                    found.setdefault(n, spec)
    return found
