"""A step whose saved plans have each field that names a rewrite, such as what is recomputed.

Those fields count a graph's values, so a change to how graphs are built can break them. The files
were saved by `python -m tests.storage.released.choices`. Do not save them again: migrate.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import planner
from planner.searching.economy.guesses import Economy
from planner.searching.preparation import prepare
from planner.transforms.residuals.halving import Halving
from tests.helpers import EAGER
from tests.storage.released import programs
from tests.transforms.running import plan_of, random_keeping, request_of

FOLDER = programs.FOLDER.with_name(f"choices-{programs.FOLDER.name}")
FIELDS = {
    "parts": ("cuts", "keeping"),
    "halves": ("halving", "keeping", "parked"),
    "stages": ("pipeline", "keeping"),
    "estimate": ("as_jit",),
}
"""By file: those that it has."""


def arguments():
    random = np.random.default_rng(0)
    shapes = {"layers": (4, 16, 16), "head": (16, 128)}
    weights = {name: random.standard_normal(x, np.float32) / 4 for name, x in shapes.items()}
    state = weights, jax.tree.map(np.zeros_like, weights)
    return state, random.standard_normal((16, 8, 16), np.float32)


def step(state, batch):
    def loss(weights):
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.sin(x @ w), None), batch, weights["layers"])
        return jax.nn.logsumexp(x @ weights["head"], axis=-1).mean()

    weights, momenta = state
    value, gradients = jax.value_and_grad(loss)(weights)
    momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, gradients)
    return (jax.tree.map(lambda w, m: w - 0.1 * m, weights, momenta), momenta), value


def facts(plan):
    return programs.facts(plan) | {
        name: getattr(plan, name)
        for name in ("microbatches", "pipeline_axis", "host_bytes", "peak_bytes")
    }


def _forced(name):
    wish = {"parts": [planner.Microbatches(2)], "stages": [planner.Pipeline("x", 2)]}.get(name, [])
    request = request_of(step, arguments(), programs.mesh(), donate_argnums=0, constraints=wish)
    economy = Economy(prepare(request))
    variant = economy.variant(economy.forced)
    if name == "parts":
        variant = variant._replace(cuts=(*variant.cuts, variant.cutter(request).loss(8)))
    if name == "halves":
        (pair,) = (each for each in variant.pairs(request) if each.is_scanned)
        halving = Halving(pair.forward, pair.backward, 1)
        variant = variant._replace(halving=halving, parked=((2, 2),))
    offloaded = 0.6 * (name != "stages")
    variant = random_keeping(request, variant, np.random.default_rng(0), offloaded=offloaded)
    return planner.Plan(plan_of(request, variant))


if __name__ == "__main__":
    FOLDER.mkdir()
    plans = {name: _forced(name) for name in FIELDS if name != "estimate"}
    rows = {"profile": EAGER, "in_shardings": (P(), P(("x", "y")))}
    plans["estimate"] = planner.estimate(step, programs.mesh(), **rows).plan(*arguments())
    for name, plan in plans.items():
        plan.save(FOLDER / f"{name}.json")
    said = {name: facts(plan) for name, plan in plans.items()}
    (FOLDER / "facts.json").write_text(json.dumps(said) + "\n")
