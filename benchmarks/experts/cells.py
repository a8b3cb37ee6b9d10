"""Compiles both sides of the cells that share a model, a batch and hardware."""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import planner
from benchmarks import models
from benchmarks.experts import by_hand, grid
from benchmarks.experts.pricing import Facts, price
from benchmarks.experts.store import Store, compiler_of, digest, sources, versions
from planner.searching import plan_data
from planner.target.resolving import Target, resolve

_RECIPES = (
    *sorted(Path(models.__file__).parent.glob("*.py")),
    *(Path(__file__).with_name(name) for name in ("by_hand.py", "layouts.py")),
)


@dataclass(frozen=True)
class Priced:
    name: str
    key: str
    facts: Facts
    parts: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Ours:
    priced: Priced
    predicted_seconds: float
    predicted_peak: int
    tries: int
    """How many plans were compiled before one fitted."""


@dataclass(frozen=True)
class Cell:
    labels: tuple[str, str, str, str]
    """The model, the hardware, the batch and the limit's rule."""
    limit: int
    rivals: list[Priced]
    ours: Ours | None = None
    search_seconds: float | None = None
    """`None` if there was no search."""
    error: str = ""
    """Why the search gave no plan."""

    @property
    def best(self) -> Priced | None:
        fitting = (each for each in self.rivals if each.facts.fits(self.limit))
        return min(fitting, key=lambda each: each.seconds, default=None)

    @property
    def fits(self) -> bool:
        return self.ours is not None and self.ours.priced.facts.fits(self.limit)

    @property
    def ratio(self) -> float | None:
        """The best hand layout's time over ours: 0 if only it fits, and `None` if it does not."""
        if self.best is None or self.search_seconds is None:
            return None
        return self.best.seconds / self.ours.priced.seconds if self.ours and self.fits else 0.0


@dataclass(frozen=True)
class Contest:
    """One program on one mesh. Both sides get this target, and so its compiler options."""

    labels: tuple[str, str, str]
    config: Any
    where: Any
    """A `Cluster` with its mesh, or a `Mesh`."""
    compiler_options: dict[str, Any]
    store: Store
    traffic: bool = True
    disable: tuple[str, ...] = ()
    """For the search."""

    @cached_property
    def target(self) -> Target:
        return resolve(self.where, compiler_options=self.compiler_options)

    @cached_property
    def case(self) -> models.Case:
        return models.MODELS[self.labels[0]].build(self.config, abstract=True)

    @cached_property
    def rivals(self) -> list[Priced]:
        """Every hand layout whose arguments alone do not overflow the device."""
        model, target = self.labels[0], self.target
        layouts = by_hand.hand_layouts(model, self.config, target.device_mesh(), self.case)
        libraries = versions("equinox", "flax", "optax")
        recipe = partial(digest, sources(*_RECIPES), libraries, self.config)
        found = []
        for name, each in layouts.items():
            if each.argument_bytes > target.profile.memory_bytes:
                continue
            for label, own in self._targets(name):
                make = partial(self._hand, label, each, own)
                key = self.store.remember(recipe(compiler_of(own), name), make)
                found.append(self._priced(label, key))
        return found

    def _targets(self, name: str) -> Iterator[tuple[str, Target]]:
        """A plan may have a scan's gathers sent a trip at a time, and so may a hand layout."""
        yield name, self.target
        overlap = self.target.optimizations.get("overlap")
        if (
            overlap
            and overlap.trip_option
            and "SDP" in name
            and getattr(self.config, "scan", False)
        ):
            options = {**self.compiler_options, overlap.trip_option: 2**30}
            yield f"{name}, by trip", resolve(self.where, compiler_options=options)

    def cell(self, rule: str, *, search: bool = True) -> Cell:
        peaks = (each.facts.peak for each in self.rivals if each.facts.peak is not None)
        limit = grid.limit_for(rule, self.target.profile.memory_bytes, peaks)
        cell = partial(Cell, (*self.labels, rule), limit, self.rivals)
        if not search:
            return cell()
        print(*self.labels, rule, "searching", file=sys.stderr)
        step = planner.search(
            self.case.step,
            self.where,
            donate_argnums=self.case.donate_argnums,
            memory_limit=limit,
            disable=self.disable,
            time_limit=600,  # so that a busy machine finds the same plans
            compiler_options=self.compiler_options,
        )
        compiles: dict[str, float] = {}

        def compiled(plan: planner.Plan) -> Priced:
            began = time.perf_counter()
            key = self.store.compile(self.target, plan.lower(), plan.compile)
            priced = self._priced("planner", key)
            compiles[key] = compiles.get(key, 0.0) + time.perf_counter() - began
            return priced

        def peak(plan: plan_data.PlanData) -> int:
            priced = compiled(planner.Plan(plan))
            found = priced.facts.peak or math.ceil(1.1 * self.target.profile.memory_bytes)
            peaks = f"{plan.peak_bytes / 2**30:.3f} GiB predicted, {found / 2**30:.3f} compiled"
            print(f"  {priced.key}: {priced.seconds * 1e3:.2f} ms, {peaks}", file=sys.stderr)
            return found

        # The search checks its memory with the compiler, as it does when devices are attached.
        start = time.perf_counter()
        with mock.patch.object(plan_data, "compiled_peak", peak):
            try:
                plan = step.plan(*self.case.args)
            except planner.PlannerError as error:
                return cell(None, 0.0, f"{type(error).__name__}: {error}".splitlines()[0])
        seconds = time.perf_counter() - start - sum(compiles.values())
        return cell(Ours(compiled(plan), plan.seconds, plan.peak_bytes, len(compiles)), seconds)

    def _hand(self, name: str, layout: by_hand.ByHand, target: Target) -> str:
        print(*self.labels, name, file=sys.stderr)
        lowered = layout.step.lower(*self.case.args)
        return self.store.compile(target, lowered, partial(target.compile, lowered))

    def _priced(self, name: str, key: str) -> Priced:
        facts = self.store.facts(key, self.target)
        if facts.peak is None:
            return Priced(name, key, facts, {"compute": math.inf})
        return Priced(name, key, facts, price(facts, self.target.costs, traffic=self.traffic))
