"""What there is to say about a plan. Seconds and bytes are for one step on one device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from planner import text
from planner.analysis.roles import Role
from planner.analysis.usage import Parallelism
from planner.searching.economy.choices import Choice

_IDLE_AXES = 2
"""The most axes of size one that are listed."""


class Tensor(NamedTuple):
    """An array as a report shows it. `shape` is global, and `nbytes` is on one device."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    dims: tuple[tuple[str, ...], ...]
    """The mesh axes on each dimension, major first."""
    nbytes: int
    role: Role
    host: bool = False

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + " on the host" * self.host

    @property
    def spec(self) -> str:
        entries = [axes[0] if len(axes) == 1 else axes or None for axes in self.dims]
        while entries and entries[-1] is None:
            entries.pop()
        return text.spec(entries)


class AxisUse(NamedTuple):
    name: str
    size: int
    work: Mapping[Parallelism, float]
    """Shares of the FLOPs, or without products of the compute time."""
    stored: Mapping[Role, float]
    """The share of each kind of argument's bytes that is split over it."""
    gathered: float
    """The share of the weights' bytes that is split over it, but used whole."""
    tables: float
    """The share that is looked up in while split over it."""


class Traffic(NamedTuple):
    """Collectives of one kind over the same axes."""

    kind: str
    axes: tuple[str, ...]
    trips: int
    nbytes: int
    seconds: float
    """Of all trips, less what is hidden."""
    call_bytes: frozenset[int]
    """The sizes that single calls have."""
    what: str = ""
    source: str = ""

    @property
    def label(self) -> str:
        return f"{self.kind} over {', '.join(self.axes)}"


class Stages(NamedTuple):
    """A pipeline."""

    axis: str
    number: int
    microbatches: int
    layers: int
    """Of one stage, in the scan that takes longest."""
    bubble: float
    """The seconds that a stage is idle, on average, which the compute and the traffic include."""


@dataclass(frozen=True)
class Summary:
    """The totals and layouts of a plan. Unlike `Details`, it is quick to gather."""

    name: str
    axes: Sequence[AxisUse]
    hardware: str
    compute_seconds: float
    communication_seconds: float
    peak_bytes: int
    memory_limit: int
    gap: float | None
    compute: Mapping[str, float]
    """By phase. With `traffic`, it adds up to `seconds`."""
    traffic: Sequence[Traffic]
    """The costliest first."""
    memory: Mapping[str, int]
    """By role at the peak, the largest first."""
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    """Those that are not state."""
    state: Sequence[str]
    """The names of the arguments that are or hold state."""
    repeated_work: Sequence[str]
    """Lines on the work that could not be split, if that is much of the step."""
    choices: Sequence[Choice]
    """What is kept, offloaded, recomputed or run in parts, if that is not as it was written."""
    host_bytes: int
    microbatches: int
    stages: Stages | None
    mesh_choice: Sequence[str]
    """Lines on how the mesh was chosen, if the planner chose it."""
    notes: Sequence[str]
    unpriced: Sequence[str]
    """The source lines whose price may be far off. The notes say why."""
    is_estimate: bool
    """Whether it is what `jax.jit` would run, with nothing searched."""
    flops: float
    """One device's even share of the model's FLOPs, which leave out recomputation."""
    peak_flops: float | None
    """The chip's specified rate for dense bfloat16."""
    step_error: float | None
    """The relative error within which four in five timed steps were predicted."""

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.memory_limit

    @property
    def share_of_peak(self) -> float | None:
        """The model FLOPs utilization."""
        if not (self.peak_flops and self.seconds):
            return None
        return self.flops / self.seconds / self.peak_flops

    @property
    def likely_seconds(self) -> tuple[float, float] | None:
        """The steps of which this prediction would be within `step_error`. It may have no end."""
        if self.step_error is None:
            return None
        longest = self.seconds / (1 - self.step_error) if self.step_error < 1 else math.inf
        return self.seconds / (1 + self.step_error), longest

    @property
    def listed_axes(self) -> Sequence[AxisUse]:
        """Without those of size one, if there are many: MaxText's meshes have twelve axes."""
        longer = [axis for axis in self.axes if axis.size > 1]
        return longer if longer and len(self.axes) - len(longer) > _IDLE_AXES else self.axes

    @property
    def mesh(self) -> str:
        sizes = ", ".join(f"{axis.name}={axis.size}" for axis in self.listed_axes)
        rest = len(self.axes) - len(self.listed_axes)
        return sizes + f", and {rest} axes of size 1" * bool(rest)


class Replicated(NamedTuple):
    """Arrays that are alike, and that several devices hold the same part of."""

    tensor: Tensor
    """Named for all of them, and with the bytes of all."""
    number: int
    axes: tuple[str, ...]
    reason: str


class Repeated(NamedTuple):
    """Operations that all the devices along `axes` compute alike."""

    what: str
    number: int
    axes: tuple[str, ...]
    seconds: float
    reason: str


class Moment(NamedTuple):
    phase: str
    memory: Mapping[Role, int]


WAITING, IDLE = "waiting for a transfer", "idle stage"


class Lane(NamedTuple):
    """A device's compute, or a link."""

    name: str
    shares: Mapping[str, Any]
    """By what it does: an array with the share of each of many equal moments."""


class Stretch(NamedTuple):
    """A part of the timeline."""

    what: str
    seconds: float
    lanes: Sequence[Lane]


@dataclass(frozen=True)
class Details:
    sent: Sequence[Traffic]
    """By source line and tensor, the costliest first."""
    replicated: Sequence[Replicated]
    repeated: Sequence[Repeated]
    at_peak: Sequence[Tensor]
    moments: Sequence[Moment]
    """Evenly spread over the operations, each the fullest of its stretch."""
    advice: Sequence[str]
    """Sentences on what would free much of the memory."""
