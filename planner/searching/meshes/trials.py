"""Searches one request on mesh after mesh, against one deadline."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

from planner.errors import PlannerError
from planner.frontend.request import PlanRequest
from planner.frontend.tracing import Traced
from planner.progress import Progress
from planner.searching.deadline import Deadline
from planner.searching.economy.bargaining import Bargain
from planner.searching.fit import MemoryFit
from planner.searching.meshes.verdicts import Trial, Verdict
from planner.searching.preparation import prepare
from planner.target.shapes import NAMES, Shape, axes_of
from planner.transforms.variant import Variant
from planner.tuning import BUDGETS


class OtherProgram(Exception):
    """The function traces to another program under another mesh."""


class Trials:
    """With `one_trace`, all shapes share the request's trace and what is built from that alone."""

    def __init__(
        self, request: PlanRequest, progress: Progress, deadline: Deadline, *, one_trace: bool
    ) -> None:
        assert request.meshes is not None
        self.request, self.meshes, self.progress = request, request.meshes, progress
        self.deadline, self.one_trace = deadline, one_trace
        self.done: dict[Shape, Trial] = {}
        self.leaders: dict[int, tuple[Trial, MemoryFit]] = {}
        """By number of axes: the best shape so far. The other shapes' tables are not kept."""
        self._errors: list[Exception] = []
        self._timed_out = False
        self._shared: dict[Variant | None, MemoryFit] = {}
        self._bargains: dict[Traced | None, Bargain] = {}
        self._reserve = 0.0
        """The seconds that the winner's own search will take to build."""

    def search(self, shape: Shape) -> None:
        """The first shape that the user's demands allow is searched however late it is."""
        if self._reserve and self.expired():
            self.record(shape, Verdict.UNTRIED)
            return
        times = self.times()
        cutoff = [*times, *[math.inf] * BUDGETS.exact_shapes][BUDGETS.exact_shapes - 1]
        verdict, seconds = Verdict.REFUSED, math.inf
        for fit in self._variants(shape):
            fit.rounds.optional = bool(times)
            found = fit.within(fit.limit, cutoff)
            fit.rounds.optional = False
            self._timed_out |= fit.rounds.timed_out
            if found is not None:
                trial = self.record(shape, Verdict.PLANNED, found.seconds, found.peak_bytes)
                if len(shape) not in self.leaders or trial.rank < self.leaders[len(shape)][0].rank:
                    self.leaders[len(shape)] = trial, fit
                return
            if fit.rounds.beaten:
                verdict, seconds = Verdict.BEATEN, fit.rounds.beaten
                break
            if fit.rounds.timed_out:
                verdict = Verdict.UNTRIED
                break
            verdict = Verdict.TOO_LARGE
        self.record(shape, verdict, seconds)

    def split(self, coarse: MemoryFit, shape: Shape, axis: int, cutoff: float) -> float:
        """The time after one round on `shape`, which has two axes for that one of `coarse`'s."""
        if self.expired():
            self.record(shape, Verdict.UNTRIED)
            return math.inf
        names: list[tuple[str, ...]] = [(name,) for name in NAMES[: len(shape)]]
        names[axis : axis + 2] = [names[axis] + names[axis + 1]]
        fit = self.moved(coarse, self._borrowed(shape))
        seconds = fit.after_split(coarse, dict(zip(NAMES, names, strict=False)), cutoff)
        self._timed_out |= fit.rounds.timed_out
        self.record(shape, Verdict.SCREENED)
        return seconds

    def record(
        self, shape: Shape, verdict: Verdict, seconds: float = math.inf, peak: int = 0
    ) -> Trial:
        self.done[shape] = Trial(shape, verdict, seconds, peak)
        return self.done[shape]

    def times(self) -> list[float]:
        """Of the shapes that have a plan, the quickest first."""
        return sorted(t.seconds for t in self.done.values() if t.verdict is Verdict.PLANNED)

    def ranked(self) -> list[Trial]:
        found = [trial for trial in self.done.values() if trial.seconds < math.inf]
        return sorted(found, key=lambda trial: trial.rank)

    def expired(self) -> bool:
        self._timed_out |= self.deadline.left() <= self._reserve
        return self._timed_out

    def leanest(self) -> Trial:
        """If no search has found a plan: the shape that needs least memory, or that of those
        which do fit is the quickest. Raises if the user's demands rule out every shape."""
        allowed = [trial for trial in self.done.values() if trial.verdict is not Verdict.REFUSED]
        if not allowed:
            raise self._errors[0]
        best, least = allowed[0], (math.inf, math.inf)
        for trial in allowed if len(allowed) > 1 else ():
            if self.expired():
                break
            *_, fit = self._variants(trial.shape)
            found = fit.smallest()
            if found and (need := (max(found.peak_bytes, fit.limit), found.seconds)) < least:
                best, least = trial, need
        return best

    def own_fit(self, shape: Shape) -> tuple[Bargain, MemoryFit]:
        """For the function as it traces under this very mesh, with what has been found for it."""
        leader, known = self.leaders.get(len(shape), (None, None))
        if self.one_trace:
            self._check_trace(shape)
        request = self._traced(shape)
        bargain = copy.copy(self._bargain(request))
        if leader is None or known is None or leader.shape != shape:
            fit = MemoryFit(bargain.prepared(request), self.deadline, self.progress)
        elif known.request.traced is request.traced:
            fit = known
        else:
            prepared = prepare(request, known.prepared.variant)
            prepared = replace(prepared, could_hoist=known.prepared.could_hoist)
            fit = MemoryFit(prepared, self.deadline, self.progress)
            fit.adopt(known)
        fit.rounds.deadline = self.deadline
        fit.rounds.timed_out |= self._timed_out
        return bargain, fit

    def moved(self, fit: MemoryFit, request: PlanRequest) -> MemoryFit:
        """A new search of the same program, on the mesh and the hardware of `request`."""
        deadline = Deadline(self.deadline.left() - self._reserve)
        return MemoryFit(fit.prepared.on(request), deadline, self.progress, space=fit.rounds.space)

    def _check_trace(self, shape: Shape) -> None:
        """The function may read the mesh's sizes. If the shared trace is this shape's own, another
        shape's shows that."""
        if shape == self.request.target.mesh.axis_sizes:
            others = [each for each in self.meshes.shapes if each != shape]
            if not others or self.expired():
                return
            shape = others[0]
        try:
            other = self._traced(shape)
        except Exception:  # whatever the user's function raises under that mesh
            raise OtherProgram from None
        if other.digest() != self.request.digest():
            raise OtherProgram

    def _variants(self, shape: Shape) -> Iterator[MemoryFit]:
        """The search for the usual variant, and then one with casts in their loops, which needs
        less memory. There is none if the function or a demand fails on this mesh."""
        try:
            request = self._borrowed(shape) if self.one_trace else self._traced(shape)
        except Exception as error:  # whatever the user's function raises under this mesh
            self._errors.append(error)
            return
        try:
            yield (fit := self._fit(request, None))
            if fit.prepared.variant.hoisted:
                yield self._fit(request, fit.prepared.variant._replace(hoisted=False))
        except PlannerError as error:
            self._errors.append(error)

    def _fit(self, request: PlanRequest, variant: Variant | None) -> MemoryFit:
        if (fit := self._shared.get(variant)) is None:
            bargain = self._bargain(request)
            prepared = prepare(request, variant) if variant else bargain.prepared(request)
            fit = MemoryFit(prepared, self.deadline)
            self._reserve = max(self._reserve, fit.build_seconds)
            if self.one_trace:
                self._shared[variant] = fit
        return self.moved(fit, request)

    def _bargain(self, request: PlanRequest) -> Bargain:
        """What to keep in memory is guessed once for each trace."""
        if (key := None if self.one_trace else request.traced) not in self._bargains:
            self._bargains[key] = Bargain(request)
        return self._bargains[key]

    def retreat(self) -> bool:
        """If no shape has a plan: has them all keep less from now on. False if they cannot."""
        if self.times() or self.expired():
            return False
        self._shared.clear()
        return sum(bargain.retreat() for bargain in self._bargains.values()) > 0

    def _borrowed(self, shape: Shape) -> PlanRequest:
        return replace(self.request, target=self.meshes.target(axes_of(shape)), meshes=None)

    def _traced(self, shape: Shape) -> PlanRequest:
        with self.deadline.paused():
            return self.request.on(axes_of(shape))
