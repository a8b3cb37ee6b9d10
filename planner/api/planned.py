"""`Planned`: the function that `search` returns."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import Mesh

from planner import compat
from planner.api.ahead import PlannedTraced
from planner.api.plan import Plan
from planner.api.planning import CallArguments, Plans, body
from planner.errors import PlannerError
from planner.frontend import contexts, shardings
from planner.frontend import signature as signatures
from planner.frontend.adapter import Adapter
from planner.frontend.options import Options
from planner.frontend.placement import Placement, held_mesh, named_mesh, typed_mesh
from planner.frontend.shardings import own_shardings
from planner.frontend.signature import flatten, split_statics
from planner.runtime.running import Dispatch, Runner, described, misplaced
from planner.searching.plan_data import PlanData
from planner.target.cluster import Cluster
from planner.target.processes import ProcessGroup, Topic

SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)
"""The settings that most often change a trace, which a launcher hands on to its workers."""


class _OtherArguments(PlannerError, TypeError):
    """JAX raises a `TypeError` for this."""


class Planned:
    """A function that is planned and compiled once for each signature of its arguments.

    It is traced again whenever `jax.jit` would be: under other settings or user contexts, and after
    `jax.clear_caches()`. Under a transformation, or inside another planned function, it is the
    plain function.
    """

    def __init__(self, adapter: Adapter, options: Options, placement: Placement, mesh: Any) -> None:
        functools.update_wrapper(self, adapter.fn, updated=())
        self._adapter, self._options, self._placement = adapter, options, placement
        self._mesh = mesh
        self._dispatches = weakref.WeakKeyDictionary[
            contexts.TraceContext, dict[Hashable, Dispatch]
        ]()
        self._plans: Plans | None = None
        """`None` until there is a mesh."""
        if mesh is not None:
            self._settle(mesh)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        adapter = self._adapter
        with adapter.scope():
            if compat.config.jax_disable_jit:
                return adapter.fn(*args, **kwargs)
            if contexts.is_transforming():
                return adapter.call_plain(self._options, args, kwargs)
            args, kwargs, statics = split_statics(self._options, args, kwargs)
            dynamic, extra = adapter.take_apart(args, kwargs)
            leaves, tree = flatten(dynamic)
            known = self._dispatches.setdefault(contexts.current(), {})
            key = (tree, described(leaves), statics, extra)
            dispatch = known.get(key)
            if dispatch is None:
                dispatch = known[key] = self._dispatch(CallArguments(leaves, tree, statics, extra))
            result = self._runner.run(dispatch, leaves, dynamic)
            return adapter.put_together(result, dispatch.plan.executable.traced.aside)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan that a call with these arguments uses. `ShapeDtypeStruct`s will do."""
        call = self._call(args, kwargs)
        plans = self._plans_for(call)
        with self._runner.group.reporting():
            return plans.find(self._adapter, self._options, call)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As on `jax.jit`. It finds the plan, and the jaxpr has the plan's shardings in it."""
        plan = self.plan(*args, **kwargs)._data
        return PlannedTraced(plan.executable, functools.partial(self._caller, plan))

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As on `jax.jit`. Its `compile()` gives the very module that a call runs."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result's shapes and dtypes, with the `out_shardings` that were given. No search."""
        call, adapter = self._call(args, kwargs), self._adapter
        if contexts.is_transforming():
            asides = []

            def results(*leaves: Any) -> Any:
                result, aside = body(adapter, self._options, call)(*call.tree.unflatten(leaves))
                asides.append(aside)
                return result

            result = jax.eval_shape(results, *call.leaves)
            return adapter.put_together(result, asides[0], abstract=True)
        request = self._plans_for(call).request(adapter, self._options, call)
        layouts = [_whole_sharding(entry, request.target.mesh) for entry in request.out_shardings]
        shapes = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=given)
            for aval, given in zip(request.traced.jaxpr.out_avals, layouts, strict=True)
        ]
        result = request.traced.results.unflatten(shapes)
        return adapter.put_together(result, request.traced.aside, abstract=True)

    def clear_cache(self) -> None:
        """Forgets every trace, plan and compiled module. A mesh that was chosen stays."""
        self._dispatches.clear()
        if self._plans is not None:
            self._plans.clear()

    def _cache_size(self) -> int:
        """Trainers read this of a jitted function, to see whether it has been compiled again."""
        return len(list(self._plans or ()))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> "Planned":
        """Like any function, it is its own copy."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what `search` was given, and no plan."""
        return type(self), (self._adapter, self._options, self._placement, self._mesh)

    def _with_options(self, options: Options) -> "Planned":
        """The same function on the same mesh, with no plans yet."""
        mesh = self._mesh
        if self._plans is not None and (cluster := self._plans.target.cluster) is not None:
            mesh = cluster if isinstance(mesh, Cluster | None) else mesh
        return Planned(self._adapter, options, self._placement, mesh)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        with ProcessGroup.of(self._mesh).reporting():
            args, kwargs, statics = split_statics(self._options, args, kwargs)
            dynamic, extra = self._adapter.arrays(args, kwargs)
            return CallArguments(*flatten(dynamic), statics, extra)

    def _settle(self, mesh: Any) -> Plans:
        group = ProcessGroup.of(mesh)
        with group.reporting():
            target, self._options = self._placement.on(mesh, self._options)
        group.share(Topic.SEARCH)
        self._runner, self._plans = Runner(ProcessGroup.of(target.mesh)), Plans(target)
        return self._plans

    def _plans_for(self, call: CallArguments) -> Plans:
        """Without a mesh, the first call finds one."""
        if contexts.is_transforming():
            raise signatures.under_transformation()
        if self._plans is not None:
            return self._plans
        adapter, options = self._adapter, self._options
        return self._settle(
            named_mesh((options.in_shardings, options.out_shardings), options.constraints)
            or held_mesh(body(adapter, options, call), call.leaves, call.tree)
            or typed_mesh(call.leaves)
            or (named_mesh(own_shardings(call.leaves), ()) if options.as_jit else None)
            or self._placement.attached()
        )

    def _dispatch(self, call: CallArguments) -> Dispatch:
        plans = self._plans_for(call)
        with self._runner.group.reporting():
            self._check_callable(plans.target.mesh, call.leaves)
            plan = plans.find(self._adapter, self._options, call)._data
            moves, plain = misplaced(call.leaves, plan), body(self._adapter, self._options, call)
            return Dispatch(plan, plan.executable.compiled, moves, plain)

    def _caller(self, plan: PlanData, compiled: jax.stages.Compiled) -> Callable[..., Any]:
        """What calls a module that was compiled ahead of time. It takes no static arguments."""
        adapter, signature = self._adapter, plan.executable.signature
        known: dict[Hashable, Dispatch] = {}

        def checked(call: CallArguments) -> Dispatch:
            self._check_callable(plan.request.target.mesh, call.leaves)
            if what := _difference(plan, call):
                raise _OtherArguments(
                    f"{self._options.name} was compiled for other arguments: {what}. Pass those "
                    "that it was lowered for, less the static ones, or lower it again."
                )
            plain = body(adapter, self._options, call)
            return Dispatch(plan, compiled, misplaced(call.leaves, plan), plain)

        def call(*args: Any, **kwargs: Any) -> Any:
            with adapter.scope():
                dynamic, extra = adapter.take_apart(args, kwargs)
                leaves, tree = flatten(dynamic)
                key = (tree, described(leaves), extra)
                if key not in known:
                    known[key] = checked(CallArguments(leaves, tree, signature.statics, extra))
                result = self._runner.run(known[key], leaves, dynamic)
                return adapter.put_together(result, plan.executable.traced.aside)

        return call

    def _check_callable(self, mesh: Any, leaves: list[Any]) -> None:
        if not isinstance(mesh, Mesh):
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


def _whole_sharding(entry: Any, mesh: Any) -> Any:
    """One of `out_shardings` as a sharding, unless it leaves something to the search."""
    if entry is None or jax.P.UNCONSTRAINED in tuple(shardings.spec_of(entry)):
        return None
    return jax.NamedSharding(mesh, entry) if isinstance(entry, jax.P) else entry


def _difference(plan: PlanData, call: CallArguments) -> str:
    """The first way in which a call's arguments are not the plan's, or nothing."""
    signature = plan.executable.signature
    if (call.tree, call.extra) != (signature.tree, signature.extra):
        return "their structure differs, or something in them that is not an array"
    for path, leaf, array in zip(plan.boundary.paths, call.leaves, signature.arrays, strict=False):
        if (found := signatures.abstract(leaf)) is None:
            return f"{path} is a {type(leaf).__name__}"
        if found[:2] != array[:2]:
            return (
                f"{path} is {found.dtype}{list(found.shape)}, not {array.dtype}{list(array.shape)}"
            )
    return ""
