"""What an expert would try: each hand layout, with each of the usual checkpoint policies, with and
without offload and accumulation. `planner.estimate` prices them, by our own simulator."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax

import planner
from benchmarks.experts import by_hand
from benchmarks.models import MODELS

_PROJECTIONS = ["query", "key", "value", "out"]
_TO_HOST = {"offload_src": "device", "offload_dst": "pinned_host"}
_OF_JAX = jax.checkpoint_policies


def _by_name(saved: list[str], offloaded: list[str]) -> Any:
    return _OF_JAX.save_and_offload_only_these_names(
        names_which_can_be_saved=saved, names_which_can_be_offloaded=offloaded, **_TO_HOST
    )


EACH_LAYER = "full"
POLICIES: dict[str, dict[str, Any]] = {
    "none": {"checkpoint": False},
    EACH_LAYER: {"checkpoint": True},
    "dots": {"checkpoint": True, "policy": _OF_JAX.dots_with_no_batch_dims_saveable},
    "projections": {"checkpoint": True, "policy": _by_name(_PROJECTIONS, [])},
    "full, offloaded": {"checkpoint": True, "policy": _by_name([], ["input"])},
    "dots, offloaded": {
        "checkpoint": True,
        "policy": _OF_JAX.offload_dot_with_no_batch_dims(**_TO_HOST),
    },
    "projections, offloaded": {
        "checkpoint": True,
        "policy": _by_name([], ["input", *_PROJECTIONS]),
    },
}
"""By name: the changes to a model's configuration."""
ACCUMULATIONS = (1, 2, 4, 8)
_FINALISTS = 2


class Rival(NamedTuple):
    layout: str
    policy: str
    microbatches: int
    seconds: float
    peak_bytes: int
    host_bytes: int

    def __str__(self) -> str:
        return f"{self.layout}, {self.policy}" + f", {self.microbatches} parts" * (
            self.microbatches > 1
        )


def rivals_of(model: str, config: Any, cluster: planner.Cluster) -> list[Rival]:
    """Every layout with a checkpoint on each layer. The two quickest, and the leanest, then get
    every policy and every count that leaves each device an example."""
    plain = list(_priced(model, config, cluster, EACH_LAYER, 1, None))
    best = [
        *sorted(plain, key=lambda x: x.seconds)[:_FINALISTS],
        min(plain, key=lambda x: x.peak_bytes),
    ]
    counts = [n for n in ACCUMULATIONS if n == 1 or config.batch % (n * cluster.num_devices) == 0]
    for policy, count in itertools.product(POLICIES, counts):
        if (policy, count) != (EACH_LAYER, 1):
            plain += _priced(model, config, cluster, policy, count, {x.layout for x in best})
    return plain


def _priced(
    model: str,
    config: Any,
    cluster: planner.Cluster,
    policy: str,
    count: int,
    only: set[str] | None,
) -> Iterator[Rival]:
    config, mesh = replace(config, **POLICIES[policy], microbatches=count), cluster.jax_mesh()
    case = MODELS[model].build(config, abstract=True)
    for name, hand in by_hand.hand_layouts(model, config, mesh, case).items():
        if only is None or name in only:
            shardings = {
                "in_shardings": hand.in_shardings,
                "out_shardings": (hand.in_shardings[0], None),
            }
            step = planner.estimate(hand.step.__wrapped__, mesh, donate_argnums=0, **shardings)
            plan = step.plan(*case.args)
            yield Rival(name, policy, count, plan.seconds, plan.peak_bytes, plan.host_bytes)
