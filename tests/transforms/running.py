"""Runs a function under a variant of one's own choosing, where a search would choose."""

import contextlib
import math
from collections import Counter
from unittest import mock

import jax
import numpy as np

import planner
from planner.api.planning import Plans
from planner.searching.deadline import Deadline
from planner.searching.economy.guesses import Economy, Guess
from planner.searching.fit import MemoryFit
from planner.searching.preparation import prepare
from planner.transforms.residuals.keeping import Keeping
from planner.transforms.residuals.segments import find_cuts
from planner.transforms.variant import Variant
from tests.helpers import EAGER, mesh_of


def request_of(fn, args, mesh=None, **options):
    step = planner.search(fn, mesh or mesh_of(1), **{"profile": EAGER, **options})
    call = step._call(args, {})
    return Plans.request(step._plans_for(call), step._adapter, step._options, call)


def random_keeping(request, variant, rng, kept=0.3, offloaded=0.0):
    """`variant`, keeping each value that could be kept with these probabilities."""
    pairs = variant.pairs(request)
    values = sorted(value for pair in pairs for value in pair.keepable.values())
    graph, draws = variant.cutter(request).graph, rng.random(len(values))
    hosted = [v for v, draw in zip(values, draws, strict=True) if draw > 1 - offloaded]
    hosted = [v for v in hosted if graph.types[v].size > 1 and not graph.types[v].host]
    own = [v for v, draw in zip(values, draws, strict=True) if draw < kept]
    return variant._replace(keeping=Keeping(find_cuts(graph, pairs), tuple(own), tuple(hosted)))


def plan_of(request, variant=None):
    prepared = prepare(request, variant or Variant.quickest(request))
    return MemoryFit(prepared, Deadline(math.inf)).within(2**60).plan


def run(plan, args):
    return plan.executable.run(jax.device_put(jax.tree.leaves(args), plan.boundary.in_shardings))


def flops_by_phase(plan):
    graph, found = plan.schedule.graph, Counter()
    for op, rule in zip(graph.ops, plan.schedule.workload.program.rules, strict=True):
        found[op.phase.name.lower()] += rule.flops * graph.runs[op.scope]
    return found


@contextlib.contextmanager
def forcing(seed, *, kept=0.3, offloaded=0.0):
    """Has searches take a random policy, with the loss in chunks."""

    def guesses(economy, goal):
        request, variant = economy.request, economy.variant(economy.forced)
        loss = variant.cutter(request).loss(economy.devices)
        if loss and economy.allows((*variant.cuts, loss)):
            variant = variant._replace(cuts=(*variant.cuts, loss))
        rng = np.random.default_rng(seed)
        return [Guess(random_keeping(request, variant, rng, kept, offloaded), 0.0, 0.0)]

    with mock.patch.object(Economy, "on_device", guesses):
        yield
