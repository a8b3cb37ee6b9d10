"""`Planned`: the function that `search` returns."""

import functools
import itertools
import operator
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from planner import compat
from planner.api import shardings
from planner.api import signature as signatures
from planner.api.continuity import earlier_layouts, serves
from planner.api.job import Job
from planner.api.meshes.candidates import open_job
from planner.api.mutation import Watch
from planner.api.options import Options
from planner.api.plan import Plan
from planner.api.processes.feeding import spread
from planner.api.processes.team import Team
from planner.api.signature import HOST, Signature, Statics, flatten
from planner.api.sources import plan_for
from planner.api.target import Target
from planner.api.tracing import trace
from planner.errors import PlannerError, PlannerWarning

SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)
"""Those that change what a function traces to."""
_settings = operator.attrgetter(*SETTINGS)
_describe = operator.attrgetter("shape", "dtype", "weak_type", "sharding")


class _Dispatch(NamedTuple):
    """How to make a call whose arrays have certain types and layouts."""

    plan: Plan
    moves: tuple[int, ...]
    """The arrays that are in another layout than the plan's."""


class Planned:
    """A function that is planned and compiled once for each signature of its arguments."""

    def __init__(self, fn: Callable[..., Any], target: Target, options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._target, self._options = fn, target, options
        self._team = Team.of(target.mesh)
        self._plans: dict[Signature, list[Plan]] = defaultdict(list)
        self._dispatches: dict[Hashable, _Dispatch] = {}
        self._calls = itertools.count(1)
        self._moved: set[str] | None = set()
        """The paths of arrays that have been moved, until that has been warned of."""

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan that a call with these arguments uses. `ShapeDtypeStruct`s will do."""
        with self._team.reporting():
            args, kwargs, statics = signatures.split_statics(self._options, args, kwargs)
            dynamic, extra = self._take_apart(args, kwargs)
            return self._plan(*flatten(dynamic), statics, extra)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if compat.config.jax_disable_jit:
            return self._fn(*args, **kwargs)
        args, kwargs, statics = signatures.split_statics(self._options, args, kwargs)
        dynamic, extra = self._take_apart(args, kwargs)
        leaves, tree = flatten(dynamic)
        key = (tree, _described(leaves), statics, extra, _settings(jax.config))
        dispatch = self._dispatches.get(key)
        if dispatch is None:
            with self._team.reporting():
                dispatch = self._dispatches[key] = self._dispatch(leaves, tree, statics, extra)
        plan, moves = dispatch
        if moves:
            leaves = self._move(leaves, plan, moves)
        result = plan._executable.run(leaves, None if moves else dynamic)
        depth = self._target.compiler.queue_depth
        if depth and next(self._calls) % depth == 0:
            jax.block_until_ready(jax.tree.leaves(result)[:1])
        return self._put_together(args, kwargs, result, plan._executable.traced.aside)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    # A framework's adapter overrides the next four.

    def _take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Hashable]:
        """`(args, kwargs)` as pytrees of arrays, and whatever else the function depends on."""
        return (args, kwargs), None

    def _run(self, args: Any, kwargs: Any, statics: Statics, extra: Any) -> tuple[Any, Any]:
        """While tracing: the result as a pytree of arrays, and what else `_put_together` needs."""
        watch = Watch(self._options, (args, kwargs), statics)
        every, named = statics.merged(args, kwargs)
        result = self._fn(*every, **named)
        watch.check(result)
        return result, None

    def _out_shardings(self) -> Any:
        return self._options.out_shardings

    def _put_together(self, args: Any, kwargs: Any, result: Any, aside: Any) -> Any:
        return result

    def _dispatch(self, leaves: list[Any], tree: Any, statics: Statics, extra: Any) -> _Dispatch:
        if not isinstance(self._target.mesh, Mesh):
            raise PlannerError(
                f"{self._options.name} was planned for a mesh without devices, so it cannot be "
                "called. Use .plan(...) to see, lower or compile it, or search on a real Mesh, "
                f"or on a Cluster of the attached devices: {jax.device_count()} of the kind "
                f"{jax.devices()[0].device_kind!r}."
            )
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            raise PlannerError(
                f"{self._options.name} was called with a ShapeDtypeStruct, which holds no data. "
                "Pass it to .plan(...), and real arrays to the call."
            )
        plan = self._plan(leaves, tree, statics, extra)
        moves = tuple(
            number
            for number, (leaf, wanted) in enumerate(
                zip(leaves, plan._argument_shardings, strict=True)
            )
            if not isinstance(leaf, jax.Array)
            or not wanted.is_equivalent_to(leaf.sharding, leaf.ndim)
        )
        return _Dispatch(plan, moves)

    def _move(self, leaves: list[Any], plan: Plan, moves: Sequence[int]) -> list[Any]:
        if self._moved is not None:
            paths = [plan._paths[n] for n in moves if getattr(leaves[n], "committed", False)]
            if again := [path for path in paths if path in self._moved]:
                self._moved = None
                warnings.warn(
                    f"{again[0]} keeps arriving in another layout than the plan's, and is moved on "
                    "every call. Place it once with jax.device_put and the plan's in_shardings, or "
                    "give its layout in search's in_shardings.",
                    PlannerWarning,
                    stacklevel=3,
                )
            else:
                self._moved.update(paths)
        wanted = plan._argument_shardings
        if not self._team.alone:
            leaves = spread(self._team, leaves, wanted, plan._paths)
        placed = jax.device_put([leaves[n] for n in moves], [wanted[n] for n in moves])
        for number, array in zip(moves, placed, strict=True):
            leaves[number] = array
        return leaves

    def _plan(self, leaves: list[Any], tree: Any, statics: Statics, extra: Hashable) -> Plan:
        signature, given = self._signature(leaves, tree, statics, extra)
        typed = self._typed(given, leaves)
        for plan in self._plans[signature]:
            if serves(plan, typed):
                return plan
        build = functools.partial(self._job, signature, tree.unflatten(leaves), given, typed)
        target = self._target
        is_open = target.cluster is not None and not target.cluster._axes
        plan = plan_for(open_job(target, self._options, build) if is_open else build(target))
        self._target = plan._job.target  # state could not keep its layout on another mesh
        self._plans[signature].append(plan)
        return plan

    def _signature(
        self, leaves: list[Any], tree: Any, statics: Statics, extra: Hashable
    ) -> tuple[Signature, list[Any]]:
        """The signature, and what `in_shardings` says of each array."""
        options, positional = self._options, tree.children()[0]
        given = shardings.leaf_shardings(
            "in_shardings", options.in_shardings, positional, self._target.mesh
        )
        given += [None] * (len(leaves) - len(given))
        arrays = []
        for number, (leaf, entry) in enumerate(zip(leaves, given, strict=True)):
            array = signatures.abstract(leaf)
            if array is None:
                place = signatures.argument_places(options, tree.unflatten(leaves), statics)[number]
                raise signatures.not_an_array(place.path, leaf)
            if isinstance(entry, NamedSharding):
                array = array._replace(host=entry.memory_kind == HOST)
            arrays.append(array)
        return Signature(tree, tuple(arrays), statics, extra, _settings(jax.config)), given

    def _typed(self, given: list[Any], leaves: list[Any]) -> list[PartitionSpec | None]:
        """The spec in each argument's type under Explicit axes, or `None` for a bare shape."""
        specs: list[PartitionSpec | None] = []
        for entry, leaf in zip(given, leaves, strict=True):
            own = getattr(leaf, "sharding", None)
            if entry is not None:
                specs.append(shardings.spec_of(entry))
            elif isinstance(own, NamedSharding) and own.mesh.shape == self._target.mesh.shape:
                specs.append(own.spec)
            else:
                specs.append(None if isinstance(leaf, jax.ShapeDtypeStruct) else PartitionSpec())
        return specs

    def _job(
        self, signature: Signature, dynamic: Any, given: list[Any], typed: list[Any], target: Target
    ) -> Job:
        mesh = target.mesh
        body = functools.partial(self._run, statics=signature.statics, extra=signature.extra)
        traced = trace(body, signature, mesh, typed)
        places = signatures.argument_places(self._options, dynamic, signature.statics)
        outs = shardings.leaf_shardings(
            "out_shardings", self._out_shardings(), traced.results, mesh
        )
        earlier = earlier_layouts(itertools.chain(*self._plans.values()), places, signature)
        return Job(
            self._options, target, signature, traced, places, given, outs, earlier, self._take_apart
        )


def _described(leaves: list[Any]) -> Hashable:
    """Enough to tell the plan for these leaves and which of them must move, and quick to make."""
    described: list[Any] = []
    for leaf in leaves:
        try:
            described.append(_describe(leaf))
        except AttributeError:
            array = signatures.abstract(leaf)
            described.append((type(leaf), array, array and getattr(leaf, "sharding", None)))
    return tuple(described)
