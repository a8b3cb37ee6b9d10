"""`search`: checks its arguments, and makes a `Planned` of them."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from planner.api.planned import Planned
from planner.errors import PlannerError
from planner.frontend import options as checks
from planner.frontend.adapter import Adapter
from planner.frontend.options import Options
from planner.frontend.placement import Placement
from planner.solver import check_solver
from planner.target.processes import ProcessGroup


@overload
def search(fn: Callable[..., Any], mesh: Any = None, **options: Any) -> Planned: ...
@overload
def search(*, mesh: Any = None, **options: Any) -> Callable[[Callable[..., Any]], Planned]: ...
def search(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    mesh: Any = None,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    keep_unused: bool = False,
    inline: Any = False,
    device: Any = None,
    compiler_options: Mapping[str, Any] | None = None,
    constraints: Iterable[Any] = (),
    backend: Any = None,
    profile: Any = None,
    memory_limit: int | str | None = None,
    host_memory_limit: int | str | None = None,
    time_limit: float = 60,
    solver: Any = "highs",
    disable: Iterable[str] = (),
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Stands where `jax.jit` stood, and finds the shardings for `fn`.

    ```python
    step = planner.search(train_step, donate_argnums=0)
    state, loss = step(state, batch)
    print(step.plan(state, batch))
    ```

    Args:
      fn: A pure function of arrays and pytrees. Without it, `search` returns a decorator.
      mesh: A `Mesh`, an `AbstractMesh` with a `profile`, or a `Cluster`. On a cluster without
        `with_mesh`, the first search chooses the mesh too, and names its axes x, y, z and w.
        By default, the first call takes the mesh that the shardings, `jax.set_mesh` or `fn` itself
        name, and if there is none, chooses one for all attached devices, with Auto axes.
      in_shardings, out_shardings: Pytree prefixes as in `jax.jit`. `None` searches that part.
      static_argnums, static_argnames, donate_argnums, donate_argnames: As in `jax.jit`.
      keep_unused, inline: Accepted as in `jax.jit`, and without effect. A plan keeps every
        argument, and a planned function inside another function is always inlined.
      device: Must be `None`, since the mesh says where the function runs.
      compiler_options: XLA options, which override the backend's.
      constraints: `Pin`, `BatchOn`, `DataParallel`, `Forbid`, `Like`, `IgnoreAnnotations`,
        `Trips`, `Microbatches` and `Pipeline`.
      backend: A name or a `Backend`. By default the profile's, or else the devices'.
      profile: A name, a path or a `Profile`. By default the devices'.
      memory_limit: For one device, in bytes or like "14GiB". By default what the runtime hands
        out, less a tenth if the devices are not attached.
      host_memory_limit: The most that the plan may offload from one device, likewise. By default
        half of that device's share of its host's memory, or what the runtime pins if that is less.
      time_limit: Seconds after which the best plan so far is taken, once there is a sound one.
      solver: "highs", "pulp", or a PuLP solver object.
      disable: Names of optimizations not to use.
      cache_dir: A folder in which plans are kept, so that a restarted job skips the search.
    """
    if fn is None:
        return functools.partial(search, **{k: v for k, v in locals().items() if k != "fn"})
    with ProcessGroup.of(mesh).reporting():
        parameters = checks.parameters_of(fn)
        if device is not None:
            raise PlannerError(
                f"search was given device={device}, but its mesh says where the function runs. "
                "For that one device, pass the mesh jax.sharding.Mesh([device], ('x',))."
            )
        demands = checks.checked_constraints(constraints)
        check_solver(solver)
        static = checks.selection(parameters, "static", static_argnums, static_argnames)
        donated = checks.selection(parameters, "donate", donate_argnums, donate_argnames)
        if both := sorted(static.names & donated.names):
            raise PlannerError(
                f"The argument {both[0]} is both static and donated. Make it only one."
            )
        adapter = Adapter(fn)
        options = Options(
            adapter.name,
            *checks.positional_names(parameters),
            static=static,
            donated=donated,
            in_shardings=tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings,
            out_shardings=out_shardings,
            constraints=demands,
            memory_limit=0,  # the placement sets it, once there is a mesh
            time_limit=checks.checked_time(time_limit),
            solver=solver,
            cache_dir=checks.checked_folder(cache_dir),
        )
        limit = None if memory_limit is None else checks.parsed_bytes(memory_limit)
        host = host_memory_limit
        host = None if host is None else checks.parsed_bytes(host, "host_memory_limit")
    placement = Placement(backend, profile, disable, compiler_options, limit, host)
    return Planned(adapter, options, placement, mesh)
