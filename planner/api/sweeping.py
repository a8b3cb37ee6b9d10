"""`sweep`: tries the sizes of the user's own mesh axes, on one cluster or on several."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from planner import text
from planner.api import setups
from planner.api.estimating import estimate
from planner.api.plan import Plan
from planner.api.planned import Planned
from planner.api.searching import search
from planner.api.swept import Row, Skipped, Sweep, Why
from planner.errors import DoesNotFit, PlannerError
from planner.frontend.options import checked_time
from planner.hardware import fields
from planner.progress import status_line
from planner.runtime.sources import no_collection
from planner.searching.bounds import Beaten
from planner.target.cluster import Cluster
from planner.target.lattice import Axes, Lattice, checked_axes

_RUNNERS_UP = 3
"""A mesh is only dropped on a bound if so many of its cluster's are quicker."""
_REASONS: dict[type, Why] = {Beaten: Why.BEATEN, DoesNotFit: Why.TOO_LARGE}
_LONGEST = 200
"""Characters of an error's message: JAX's can hold a whole jaxpr."""


def sweep(
    setup: Callable[[Mesh], Any],
    cluster: Cluster | Sequence[Cluster],
    *,
    axes: Sequence[str] | Mapping[str, int | Iterable[int] | None],
    using: Callable[..., Planned] = search,
    time_limit: float = 60,
    **options: Any,
) -> Sweep:
    """Plans a step for each way to size the mesh's axes, and returns the plans, quickest first.

    ```python
    def setup(mesh):
        model = Model(mesh)
        return model.train_step, (model.state_shapes, batch_shapes), {"donate_argnums": 0}

    pod = planner.Cluster("tpu-v6e", num_devices=256)
    plans = planner.sweep(setup, pod, axes=["data", "fsdp", "tensor"], using=planner.estimate)
    print(plans)  # a table, with the meshes that were skipped and why
    plans[0].mesh.shape
    ```

    Args:
      setup: Takes a `jax.sharding.Mesh`, and returns `step, args` or `step, args, options`. It is
        called anew for each mesh. If it raises for one, or its step does, that mesh is skipped.
      cluster: The hardware, or a list to choose from.
      axes: The mesh's names, outermost first. A mapping may give each a size, or several.
      using: `search`, or `estimate` to price the step as `jax.jit` would run it.
      time_limit: Seconds for all of it, tracing included. The meshes nearest to the best so far
        are tried first. One mesh of each cluster is always tried.
      options: For `using`. They override those that `setup` returns.
    """
    clusters: list[Any] = list(cluster) if isinstance(cluster, list | tuple) else [cluster]
    if not clusters or not all(isinstance(each, Cluster) for each in clusters):
        raise fields.wrong("sweep's cluster", cluster, "a planner.Cluster, or a list of them")
    for name, each in ("setup", setup), ("using", using):
        if not callable(each):
            raise fields.wrong(f"sweep's {name}", each, "a function")
    for option in options:
        fields.check_known(option, setups.OPTIONS, f"sweep has no option {option!r}.")
    sweeper = _Sweeper(setup, checked_axes(axes), using, options, checked_time(time_limit))
    return sweeper.run(list(dict.fromkeys(clusters)))


class _Sweeper:
    def __init__(
        self,
        setup: Callable[[Mesh], Any],
        axes: Axes,
        using: Callable[..., Planned],
        options: dict[str, Any],
        seconds: float,
    ) -> None:
        self.setup, self.axes, self.using, self.options = setup, axes, using, options
        self.end = time.monotonic() + seconds
        self.rows, self.skipped, self.errors = list[Row](), list[Skipped](), list[Exception]()

    def run(self, clusters: list[Cluster]) -> Sweep:
        """The clusters take turns, so that the time limit leaves none out."""
        lattices = {each: Lattice(self.axes, each.num_devices) for each in clusters}
        total, took = sum(len(each.untried) for each in lattices.values()), list[float]()
        with status_line("Sweeping: {elapsed_s:.0f} s{postfix}") as line:
            while waiting := [each for each in clusters if lattices[each].untried]:
                for cluster in waiting:
                    start = time.monotonic()
                    if (
                        len(took) >= len(clusters)
                        and start + statistics.median(took[-5:]) > self.end
                    ):
                        return self._result(lattices)
                    best = min((row.plan.seconds for row in self.rows), default=None)
                    so_far = f", best so far {text.seconds(best)} a step" if best else ""
                    line.set_postfix_str(f"mesh {len(took) + 1} of {total}{so_far}")
                    shape = lattices[cluster].next()
                    lattices[cluster].score(shape, self._try(cluster, self._named(shape)))
                    took.append(time.monotonic() - start)
        return self._result(lattices)

    def _try(self, cluster: Cluster, sizes: dict[str, int]) -> tuple[int, float]:
        """Files one mesh, and gives its score: those that fit first, then those that nearly do."""
        try:
            with no_collection():  # for the tracing too
                plan = self._plan(cluster, sizes)
        except _BadSetup as error:
            raise error.args[0] from None
        except Exception as error:  # whatever the user's code raises for these sizes
            why = _REASONS.get(type(error), Why.FAILED)
            kind = f"{type(error).__name__}: " * (not isinstance(error, PlannerError))
            message = " ".join(str(error).strip().partition("\n\n")[0].split())[:_LONGEST]
            self.skipped.append(Skipped(cluster, sizes, why, kind + message))
            self.errors += [error] * (why is Why.FAILED and not self.errors)
            return 1 + list(Why).index(why), math.inf
        if plan.peak_bytes > (limit := plan._data.memory_limit):
            needs = f"It needs {text.size(plan.peak_bytes)} of {text.size(limit)}."
            self.skipped.append(Skipped(cluster, sizes, Why.TOO_LARGE, needs))
            return 1 + list(Why).index(Why.TOO_LARGE), plan.peak_bytes
        self.rows.append(Row(cluster, sizes, plan))
        return 0, plan.seconds

    def _plan(self, cluster: Cluster, sizes: dict[str, int]) -> Plan:
        mesh = cluster.with_mesh(**sizes).jax_mesh()
        made, wanted = self.setup(mesh), "takes a mesh, and returns `step, args, options`"
        try:
            step, args, options = setups.taken_apart(made, "sweep's setup", wanted)
        except PlannerError as error:
            raise _BadSetup(error) from None
        options |= self.options
        mesh = setups.own_mesh(mesh, options)
        if self.using not in (search, estimate):
            return self.using(step, mesh, **options).plan(*args)
        left = max((self.end - time.monotonic()) / 2, 1.0)
        options["time_limit"] = min(checked_time(options.get("time_limit", 60)), left)
        planned = setups.search_for(args)(step, mesh, **options)
        planned = estimate(planned) if self.using is estimate else planned
        times = sorted(row.plan.seconds for row in self.rows if row.cluster == cluster)
        cutoff = [*times, *[math.inf] * _RUNNERS_UP][_RUNNERS_UP - 1]
        planned._options = dataclasses.replace(planned._options, cutoff=cutoff)
        return planned.plan(*args)

    def _named(self, shape: Sequence[int]) -> dict[str, int]:
        return dict(zip(self.axes, shape, strict=True))

    def _result(self, lattices: Mapping[Cluster, Lattice]) -> Sweep:
        for cluster, lattice in lattices.items():
            self.skipped += [Skipped(cluster, self._named(x), Why.UNTRIED) for x in lattice.untried]
        found = Sweep(sorted(self.rows, key=lambda row: row.plan.seconds), self.skipped)
        if found:
            return found
        kind = DoesNotFit if any(x.why is Why.TOO_LARGE for x in self.skipped) else PlannerError
        fix = "Give more devices or more time, allow other sizes, or mend what failed."
        raise kind(f"No mesh has a plan. {fix}\n{found}") from next(iter(self.errors), None)


class _BadSetup(Exception):
    """A mistake that no other mesh would mend."""
