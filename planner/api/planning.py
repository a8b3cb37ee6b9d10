"""The plans of one function: which of them serves a call, and how the next one is found."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from planner.api.plan import Plan
from planner.errors import PlannerError
from planner.frontend import contexts, shardings, views
from planner.frontend import signature as signatures
from planner.frontend.adapter import Adapter
from planner.frontend.open_mesh import open_request
from planner.frontend.options import Options
from planner.frontend.request import PlanRequest
from planner.frontend.signature import HOST, Signature, Statics
from planner.frontend.tracing import trace
from planner.runtime.continuity import earlier_layouts, serves
from planner.runtime.sources import plan_for
from planner.searching.bounds import check_arguments
from planner.searching.plan_data import PlanData, compiled_peak
from planner.storage.restoring import restore
from planner.storage.saving import document_of
from planner.target.processes import ProcessGroup
from planner.target.resolving import Target


class CallArguments(NamedTuple):
    """A call's arguments, taken apart."""

    leaves: list[Any]
    tree: PyTreeDef
    """Of the dynamic `(args, kwargs)`."""
    statics: Statics
    extra: Hashable


class Plans:
    """Those of one function, for each of JAX's contexts and each signature."""

    def __init__(self, target: Target) -> None:
        self.target = target
        """A cluster's mesh is settled by the first plan."""
        self._kept = weakref.WeakKeyDictionary[contexts.TraceContext, dict[Plan, bool]]()
        """Each plan, and whether it was made for arguments with specs in their types."""

    def __iter__(self) -> Iterator[PlanData]:
        return (plan._data for kept in self._kept.values() for plan in kept)

    def clear(self) -> None:
        self._kept.clear()

    def find(self, adapter: Adapter, options: Options, call: CallArguments) -> Plan:
        """The plan that serves this call, which is searched for if there is none."""
        signature, given, typed, layouts = self._inspect(adapter, options, call)
        kept = self._kept.setdefault(contexts.without_mesh(), {})
        is_typed = bool(views.first(self.target.mesh, layouts).mesh.explicit_axes)
        for plan, was_typed in kept.items():
            alike = plan._data.request.signature == signature and (was_typed or not is_typed)
            if options.as_jit:
                alike = alike and list(plan._data.request.in_shardings) == given
            if alike and serves(plan._data, typed, layouts):
                return plan
        request = self.request(adapter, options, call)
        earlier = None if options.as_jit else self._from_another_context(request)
        plan = Plan(earlier or plan_for(request))
        self.target = plan._data.request.target  # state could not keep its layout on another mesh
        kept[plan] = is_typed
        return plan

    def request(self, adapter: Adapter, options: Options, call: CallArguments) -> PlanRequest:
        """Traces the function, and searches nothing."""
        signature, given, typed, layouts = self._inspect(adapter, options, call)
        places = signatures.argument_places(options, call.tree.unflatten(call.leaves), call.statics)
        if options.cutoff is not None:
            check_arguments(signature.arrays, given, self.target.mesh, options)
        earlier = {} if options.as_jit else earlier_layouts(self, places, signature)

        def build(target: Target) -> PlanRequest:
            traced = trace(body(adapter, options, call), signature, target.mesh, typed, layouts)
            if options.as_jit:  # Explicit axes bind `jax.jit`, where they do not bind a search
                traced = traced.as_typed()
            prefix = adapter.out_shardings(options.out_shardings, traced.results)
            outs = shardings.leaf_shardings("out_shardings", prefix, traced.results, target.mesh)
            return PlanRequest(
                options, target, signature, traced, places, given, outs, earlier, adapter.arrays
            )

        target = self.target
        is_open = target.cluster is not None and not target.cluster._axes and not options.as_jit
        return open_request(target, options, build) if is_open else build(target)

    def _from_another_context(self, request: PlanRequest) -> PlanData | None:
        """Most settings change a program's constants at most. An earlier plan's layouts then serve
        the new trace, as a saved plan's would. Several processes always search, to stay in step."""
        for plan in self if ProcessGroup.of(request.target.mesh).alone else ():
            earlier, own = plan.executable.signature, request.signature
            if earlier.config != own.config and replace(earlier, config=own.config) == own:
                with contextlib.suppress(PlannerError):  # it is another program
                    found = restore(request, document_of(plan), "The earlier plan")
                    if (compiled_peak(found) or 0) <= request.options.memory_limit:
                        return replace(found, notes=plan.notes)
        return None

    def _inspect(
        self, adapter: Adapter, options: Options, call: CallArguments
    ) -> tuple[Signature, list[Any], list[PartitionSpec | None], list[Any]]:
        """The signature, and for each array: what `in_shardings` says of it, the spec in its type,
        and its sharding as the function would see it under `jax.jit`, if it has one."""
        leaves, tree, statics, extra = call
        positional = tree.children()[0]
        prefix = adapter.in_shardings(options.in_shardings, positional)
        given = shardings.leaf_shardings("in_shardings", prefix, positional, self.target.mesh)
        given += [None] * (len(leaves) - len(given))
        if options.as_jit:
            given = shardings.or_own(given, leaves, self.target.mesh)
        arrays, typed, layouts = [], [], []
        parked = self._parked(options, call)
        for number, (leaf, entry) in enumerate(zip(leaves, given, strict=True)):
            array = signatures.abstract(leaf)
            if array is None:
                place = signatures.argument_places(options, tree.unflatten(leaves), statics)[number]
                raise signatures.not_an_array(place.path, leaf)
            own = getattr(leaf, "sharding", None)
            if array.host and number in parked:
                array, own = array._replace(host=False), own and own.with_memory_kind("device")
            if isinstance(entry, NamedSharding):
                array, own = array._replace(host=entry.memory_kind == HOST), entry
            arrays.append(array)
            typed.append(self._spec_in_type(leaf) if entry is None else shardings.spec_of(entry))
            layouts.append(own)
        signature = Signature(tree, tuple(arrays), statics, extra, contexts.without_mesh().number)
        return signature, given, typed, layouts

    def _parked(self, options: Options, call: CallArguments) -> set[int]:
        """The arrays that a plan has put on the host. The function still sees them on devices."""
        paths = {plan.boundary.paths[n] for plan in self for n, _ in plan.variant.parked}
        if options.saved:
            rows, saved = options.saved[0]["arguments"], options.saved[0]["program"]
            paths.update(rows[number]["path"] for number, _ in saved.get("parked", ()))
        if not paths:
            return set()
        places = signatures.argument_places(options, call.tree.unflatten(call.leaves), call.statics)
        return {number for number, place in enumerate(places) if place.path in paths}

    def _spec_in_type(self, leaf: Any) -> PartitionSpec | None:
        """An argument's own spec as Explicit axes show it, or `None` for a bare shape."""
        own, mesh = getattr(leaf, "sharding", None), self.target.mesh
        if isinstance(own, NamedSharding) and own.mesh.shape == mesh.shape:
            return own.spec if own.mesh.explicit_axes or mesh.explicit_axes else PartitionSpec()
        return None if isinstance(leaf, jax.ShapeDtypeStruct) else PartitionSpec()


def body(adapter: Adapter, options: Options, call: CallArguments) -> Callable[..., tuple[Any, Any]]:
    """The function as it is traced: of the dynamic `(args, kwargs)`. It holds no array."""
    return functools.partial(adapter.run, options, call.statics, call.extra)
