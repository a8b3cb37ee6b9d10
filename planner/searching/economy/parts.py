"""Finds the batch and the loss that could run in parts, and guesses what the parts would send."""

import functools
import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp

from planner import text, tuning
from planner.analysis.roles import Role, Roles
from planner.backend.optimization import MICROBATCHING, OVERLAP
from planner.errors import PlannerError
from planner.frontend.constraints import Microbatches
from planner.frontend.request import PlanRequest
from planner.graph.names import Names
from planner.hardware.collectives import ALL_GATHER
from planner.transforms.microbatches.cuts import Cutter, TimeCut
from planner.transforms.microbatches.region import PartsLoop
from planner.transforms.variant import Variant

Cuts = tuple[TimeCut, ...]
_SEEDS = 3
"""The arguments that the batch is followed from. They differ only where it is lost on the way."""


class Parts:
    """For one request. `plain` is its variant with no cuts, and `roles` are that one's."""

    def __init__(self, request: PlanRequest, plain: Variant, roles: Roles) -> None:
        self.request, self.plain, self.roles, self.target = request, plain, roles, request.target
        self.devices, self.is_allowed = (
            self.target.mesh.size,
            MICROBATCHING in self.target.optimizations,
        )

    @functools.cached_property
    def batch(self) -> TimeCut | None:
        """In the fewest parts, if its loop would hold enough to be worth it."""
        cutter = self._cutter(())
        cut = cutter.batch(self._seeds) if self.is_allowed else None
        return cut if cut and (found := cutter.loop(cut)) and found[1].saved_bytes > 0 else None

    def counts(self, batch: TimeCut) -> list[int]:
        length = self._cutter(()).length(batch)
        return [n for n in range(2, min(length, tuning.MOST_MICROBATCHES) + 1) if length % n == 0]

    def forced(self, count: int) -> TimeCut:
        """The batch in so many parts, or else an error that says why not."""
        cutter, wish = self._cutter(()), Microbatches(count)
        if not self.is_allowed:
            raise PlannerError(
                f"{wish!r} needs the optimization 'microbatching', which is disabled or which the "
                f"backend {self.target.backend.name!r} does not list. Drop one or the other."
            )
        if cut := cutter.batch(self._seeds, count):
            return cut
        if (cut := cutter.batch(self._seeds)) is None:
            raise PlannerError(
                f"{wish!r} finds no batch in {self.request.options.name}: no argument has a "
                "dimension along which any of its operations could run in parts. Drop it."
            )
        path = Names(cutter.graph, self.request.paths).of(cut.value)
        raise PlannerError(
            f"{wish!r} does not divide the batch of {text.printable(path)}, which is "
            f"{cutter.length(cut)}. Give a count that does."
        )

    def with_loss(self, cuts: Cuts, least: float) -> list[Cuts]:
        """These cuts with chunks of the loss too, if a device's logits are over `least` bytes."""
        cutter = self._cutter(cuts)
        if not self.is_allowed or not (cut := cutter.loss(self.devices)):
            return []
        return [(*cuts, cut)] * bool(4 * cutter.graph.types[cut.value].size / self.devices > least)

    def summed(self, cuts: Cuts) -> int:
        """The elements that the last cut's loop adds up: about as many as the weights it reads."""
        return self._loop(cuts).summed

    def held_bytes(self, cuts: Cuts) -> int:
        """Of all that the last cut's loop makes in parts, on all devices."""
        return self._loop(cuts).made_bytes

    def sending(self, cuts: Cuts, seconds: float) -> float:
        """What the loops add to the communication of a step that computes for `seconds`."""
        total, repeats = 0.0, 1
        for n, cut in enumerate(cuts):
            own, weights = seconds / repeats, self.summed(cuts[: n + 1])
            if cut.is_loss:
                *tokens, _ = self._cutter(cuts[:n]).graph.types[cut.value].shape
                flops = 6 * math.prod(tokens) * weights / self.devices
                own = min(own, flops / self.target.profile.flops["default"])
            total += repeats * self.sent(cut, weights, own)
            repeats *= cut.count
        return total

    def sent(self, cut: TimeCut, weights: int, seconds: float) -> float:
        """Each part gathers the `weights` twice and scatters their gradients, as in FSDP. Or, if
        they are few, each device adds up whole gradients, and they are reduced once."""
        if self.devices == 1:
            return 0.0
        target = self.target
        once = 3 * float(target.costs.collective_seconds(ALL_GATHER, (*target.sizes,), 2 * weights))
        share = target.costs.hidden_share if OVERLAP in target.optimizations else 1.0

        def exposed(count: int) -> float:
            return count * once - (1 - share) * min(count * once, seconds)

        extra = exposed(cut.count) - exposed(1)
        if 10 * weights <= tuning.GATHERED_SHARE * self.request.options.memory_limit:
            extra = min(extra, cut.count * 12 * weights / target.profile.memory_bandwidth)
        return extra + tuning.SPLIT_EXAMPLES * seconds * self.splits_examples(cut)

    def splits_examples(self, cut: TimeCut) -> bool:
        """Whether the devices could each take whole examples of the batch, but not of a part."""
        length = 0 if cut.is_loss else self._cutter(()).length(cut)
        return length % self.devices == 0 and length // cut.count % self.devices != 0

    def _loop(self, cuts: Cuts) -> PartsLoop:
        found = self._cutter(cuts[:-1]).loop(cuts[-1])
        assert found is not None
        return found[1]

    def _cutter(self, cuts: Cuts) -> Cutter:
        return self.plain._replace(cuts=cuts).cutter(self.request)

    @functools.cached_property
    def _seeds(self) -> list[tuple[int, int]]:
        """Values and their dimensions: the arguments' batch or, with no products to tell it by, the
        leading ones of what is no weight. Inputs come before state, and large before small."""
        roles, graph = self.roles, self.roles.graph
        kinds = [graph.types[value] for value in roles.values[: len(graph.arguments)]]
        found = [(n, d) for n in range(len(kinds)) for d in roles.usage.batch_dims(roles.values[n])]
        others = (Role.INPUTS, Role.STATE)
        found = found or [
            (n, 0) for n, kind in enumerate(kinds) if kind.shape and roles.outer[n] in others
        ]
        seeds: dict[object, tuple[int, int]] = {}
        for n, d in sorted(
            found, key=lambda each: (each[0] in roles.state, -kinds[each[0]].nbytes)
        ):
            seeds.setdefault((kinds[n], d), (n, d))
        given = [(roles.values[n], d) for n, d in seeds.values() if kinds[n].shape[d] > 1]
        return [*given[:_SEEDS], *itertools.islice(self._made_batches(), 1)]

    def _made_batches(self) -> Iterator[tuple[int, int]]:
        """For a step that trims or joins its inputs first: its own values that have the batch."""
        graph = self._cutter(()).graph
        for op in graph.ops:
            for value in op.results if op.primitive and not op.scope else ():
                is_activation = not graph.types[value].opaque and jnp.issubdtype(
                    graph.types[value].dtype, jnp.floating
                )
                if is_activation and self.roles.graph.producers[value] >= 0:
                    dims = self.roles.usage.batch_dims(value)
                    yield from ((value, d) for d in dims if graph.types[value].shape[d] > 1)
