"""The checkpoint policy that comes nearest to a plan's own choices, for `as_python`."""

from collections.abc import Callable, Sequence

from planner.graph.ir import Op
from planner.searching.economy.choices import CARRY, STATE, Choice, Fate
from planner.searching.plan_data import PlanData
from planner.transforms.residuals.segments import own_cuts, segmented

_POLICIES = "jax.checkpoint_policies"
_SAVES: dict[str, Callable[[Op], bool]] = {
    "dots_with_no_batch_dims_saveable": lambda op: (
        op.primitive == "dot_general" and not op.eqn.params["dimension_numbers"][1][0]
    ),
    "dots_saveable": lambda op: op.primitive in ("conv_general_dilated", "dot_general"),
    "nothing_saveable": lambda op: False,
    "everything_saveable": lambda op: True,
}
_NAMED = 0.9
"""Names make the policy if they stand for this share of the bytes that one would keep."""


def policy_lines(plan: PlanData, choices: Sequence[Choice]) -> list[str]:
    """Code that defines `policy`, and comments on what a policy cannot say."""
    parts = [each.what for each in choices if each.fate is Fate.PARTS]
    lines = [f"# The plan also runs {what} in turn, which this code does not." for what in parts]
    if plan.variant.pipeline:
        lines.append(
            "# These layouts are for a pipeline, which jax.jit does not make of the layers."
        )
    if plan.variant.parked:
        lines.append(
            "# It fetches the state that is on the host, with jax.device_put, to update it."
        )
    if plan.variant.keeping:
        lines.append(
            "# For jax.checkpoint(layer, policy=policy): the nearest to what the plan keeps."
        )
        lines.append(f"policy = {_POLICIES}.{_by_names(choices) or _by_products(plan)}")
    return lines


def _by_names(choices: Sequence[Choice]) -> str:
    """A layer's input is kept under any policy, so it needs no name."""
    held = [x for x in choices if x.fate in (Fate.KEPT, Fate.OFFLOADED)]
    held = [each for each in held if each.what not in (CARRY, STATE)]
    named = [each for each in held if each.is_named]
    if not named or sum(x.nbytes for x in named) < _NAMED * sum(x.nbytes for x in held):
        return ""
    kept, hosted = (
        [x.what for x in named if x.fate is fate] for fate in (Fate.KEPT, Fate.OFFLOADED)
    )
    if not hosted:
        return f"save_only_these_names({', '.join(map(repr, kept))})"
    kept = [name for name in kept if name not in hosted]
    return (
        "save_and_offload_only_these_names(\n"
        f"    names_which_can_be_saved={kept!r},\n    names_which_can_be_offloaded={hosted!r},\n"
        '    offload_src="device",\n    offload_dst="pinned_host",\n)'
    )


def _by_products(plan: PlanData) -> str:
    """The one that recomputes most nearly as many FLOPs."""
    cutter, keeping = plan.variant.cutter(plan.request), plan.variant.keeping
    assert keeping is not None
    graph, held = cutter.graph, {*keeping.kept, *keeping.offloaded}

    def flops(is_kept: Callable[[int, Op], bool]) -> float:
        total = 0.0
        for pair in plan.variant.pairs(plan.request):
            pair = segmented(pair, own_cuts(graph, pair, keeping.cuts))
            kept = {n for n, v in pair.keepable.items() if is_kept(v, graph.ops[pair.made_at[n]])}
            recipes, _ = pair.closure(pair.needed, kept.__contains__)
            again = {pair.made_at[n] for each in recipes for n in each.makes if n in pair.twins}
            total += graph.runs[pair.forward] * sum(cutter.rules[index].flops for index in again)
        return total

    ours = flops(lambda value, _: value in held)
    return min(_SAVES, key=lambda name: abs(flops(lambda _, op: _SAVES[name](op)) - ours))
