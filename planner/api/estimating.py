"""`estimate`: a `Planned` whose plan is what `jax.jit` would do."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from planner.api.planned import Planned
from planner.api.searching import search
from planner.errors import PlannerError
from planner.estimating.estimate import NEEDS_A_SEARCH, check_constraints
from planner.frontend.options import Options


def estimate(fn: Callable[..., Any] | None = None, mesh: Any = None, **options: Any) -> Any:
    """Prices `fn` as `jax.jit` would run it. It searches nothing, and needs no hardware.

    ```python
    today = planner.estimate(train_step, mesh, in_shardings=shardings).plan(state, batch)
    best = planner.search(train_step, mesh).plan(state, batch)
    print(today.diff(best))
    ```

    The plan has the shardings that XLA would propagate from `in_shardings`, `out_shardings`, the
    arguments' own shardings and those inside `fn`. It is priced even if it does not fit, and then
    says so. A call runs what `jax.jit` would.

    Args:
      fn: As for `search`. Or what `search`, `nnx_search` or `filter_search` has returned, whose
        mesh and options are then used, less the constraints that only a search can meet.
      mesh, options: As for `search`. `Pin`, `BatchOn` and `Like` stand for the shardings that they
        give to arguments and results. `time_limit`, `solver` and `cache_dir` have no effect.
    """
    if fn is None:
        return functools.partial(estimate, mesh=mesh, **options)
    if isinstance(fn, Planned) and mesh is None and not options:
        return fn._with_options(_as_jit(fn))
    planned = search(fn, mesh, **options)
    check_constraints(planned._options.constraints)
    if isinstance(fn, Planned) and fn._options.adapter:
        raise PlannerError(
            f"estimate was given {fn._options.name}, which is planned already, and also a mesh or "
            "options. Give those to nnx_search or filter_search, and only its result to estimate."
        )
    planned._options = _as_jit(planned)
    return planned


def _as_jit(planned: Planned) -> Options:
    options = planned._options
    kept = tuple(each for each in options.constraints if not isinstance(each, NEEDS_A_SEARCH))
    return dataclasses.replace(options, constraints=kept, as_jit=True, saved=None, cache_dir=None)
