"""Emits a schedule's instructions as JAX operations, each as the schedule spells it."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from planner.errors import PlannerError
from planner.graph.ir import EdgeKind, Op, OpKind
from planner.graph.replay import bind
from planner.lowering.arrays import (
    constrain,
    fitted,
    keep_row_major,
    per_device,
    sum_together,
    take_step,
)
from planner.lowering.regions import Held, run_region
from planner.rules.elementwise import ARITHMETIC
from planner.rules.factors import Dim, Dims
from planner.schedule.instructions import (
    Barrier,
    Bucket,
    Compute,
    Method,
    Region,
    Reshard,
    Schedule,
)
from planner.sharding.specs import TensorSharding, ways
from planner.target.resolving import Target

_ANY_SHAPE = ARITHMETIC | {"convert_element_type", "copy"}


def emit(schedule: Schedule, target: Target, arguments: Sequence[Any]) -> list[Any]:
    """The flat results for the flat `arguments`. It is to be traced under an Auto mesh."""
    graph = schedule.graph
    taken = _run(schedule, target, 0, dict(zip(graph.arguments, arguments, strict=True)))
    return [taken[edge] for edge in graph.results]


def _run(schedule: Schedule, target: Target, scope: int, given: Mapping[int, Any]) -> Held:
    emitter, names = _Emitter(schedule, target, given), source_info_util.current_name_stack()
    for instruction in schedule.blocks[scope]:
        op = schedule.graph.ops[instruction.op]
        with _located(op, names):
            match instruction:
                case Compute():
                    results = emitter.compute(op, instruction)
                    emitter.arrays.update(zip(instruction.results, results, strict=True))
                case Reshard():
                    emitter.reshard(instruction)
                case Bucket():
                    emitter.bucket(instruction.members)
                case Barrier():
                    emitter.barrier(instruction.buffers)
                case Region():
                    emitter.region(op)
    return emitter.taken


class _Emitter:
    """Holds the arrays of one trace of one block."""

    def __init__(self, schedule: Schedule, target: Target, given: Mapping[int, Any]) -> None:
        self.schedule, self.target, self.graph = schedule, target, schedule.graph
        self.given = dict(given)
        """By edge: what the block's sources give."""
        self.taken: Held = {}
        """By edge: what its sinks have taken."""
        self.arrays: dict[int, Any] = {}
        """By buffer."""
        self.unstacked: set[int] = set()
        """The results of `Method.UNSTACKED`."""
        self.padded: dict[int, tuple[Any, Any]] = {}
        """By uneven buffer: its array, and the same with whatever its padding came to hold."""

    def read(self, buffer: int) -> Any:
        if buffer in self.arrays:
            return self.arrays[buffer]
        return self.graph.constants[self.schedule.buffers[buffer].value]

    def shardings(self, buffers: Sequence[int]) -> list[TensorSharding]:
        return [self.schedule.buffers[buffer].sharding for buffer in buffers]

    def constrained(self, array: Any, buffer: int) -> Any:
        return constrain(array, self.schedule.type(buffer), *self.shardings([buffer]))

    def unpadded(self, arrays: Sequence[Any], buffers: Sequence[int]) -> list[Any]:
        found = []
        for array, buffer, sharding in zip(arrays, buffers, self.shardings(buffers), strict=True):
            found.append(fitted(array, sharding, self.schedule.type(buffer).shape))
            if buffer in self.schedule.uneven:
                self.padded[buffer] = found[-1], array
        return found

    def as_padded(self, buffer: int) -> Any:
        """The buffer with its padding if that is at hand, which saves a pass to fill it with zeros.

        It is not once the buffer has passed through a barrier.
        """
        array, padded = self.padded.get(buffer, (None, None))
        return padded if array is self.read(buffer) else self.read(buffer)

    def reshard(self, reshard: Reshard) -> None:
        source, target, array = reshard.source, reshard.target, self.read(reshard.source)
        if (others := reshard.barrier_before) is not None:
            array, *held = jax.lax.optimization_barrier([array, *map(self.read, others)])
            self.arrays.update(zip(others, map(self.constrained, held, others), strict=True))
            array = self.constrained(array, source)
        if source in self.unstacked:
            array = self.constrained(array, target)
        else:
            kind, (start,) = self.schedule.type(source), self.shardings([source])
            picked = self.schedule.is_picked(source)
            array = take_step(array, kind, start, reshard.step, self.target, picked)
        if reshard.barrier_after:
            array = self.constrained(jax.lax.optimization_barrier(array), target)
        self.arrays[target] = array

    def bucket(self, members: Sequence[Reshard]) -> None:
        sources, targets = [each.source for each in members], [each.target for each in members]
        picked = self.schedule.is_picked(sources[0])
        local = partial(sum_together, members[0].step.axes, picked, self.target.fusion)
        summed = per_device(local, self.shardings(sources), self.shardings(targets))
        arrays = self.unpadded(summed(*map(self.read, sources)), targets)
        self.arrays.update(zip(targets, arrays, strict=True))

    def barrier(self, buffers: Sequence[int]) -> None:
        arrays = jax.lax.optimization_barrier(list(map(self.read, buffers))) if buffers else ()
        self.arrays.update(zip(buffers, map(self.constrained, arrays, buffers), strict=True))

    def region(self, op: Op) -> None:
        edges = self.graph.scopes[op.detail[0]].edges
        entering = {edge: self.taken.pop(edge) for edge in edges if edge in self.taken}
        run = partial(_run, self.schedule, self.target)
        self.given.update(run_region(self.graph, op, entering, run))

    def compute(self, op: Op, compute: Compute) -> Sequence[Any]:
        operands = [self.read(buffer) for buffer in compute.operands]
        if op.kind is OpKind.PRIMITIVE:
            return self.primitive(op, compute, operands)
        if op.kind is OpKind.SOURCE:
            return [self.source(op, compute)]
        if op.kind is OpKind.PIN:
            if self.schedule.workload.program.rules[compute.op].exchanges:  # it cannot be padded
                operands = [jax.lax.with_sharding_constraint(operands[0], op.detail.spec)]
            return [self.constrained(operands[0], *compute.results)]
        if op.kind is OpKind.SINK:
            self.taken[op.edge] = operands.pop()
        return operands

    def source(self, op: Op, compute: Compute) -> Any:
        array, kind = self.given[op.edge], self.graph.edge_kind(op)
        if kind is EdgeKind.ARGUMENT:
            return array
        if kind is EdgeKind.STACKED and self.shardings(compute.results)[0].partial:
            array = jnp.swapaxes(array, 0, 1)  # the scan stacked the trips in front of the terms
        array = self.constrained(array, *compute.results)
        return keep_row_major(array) if compute.method is Method.ROW_MAJOR else array

    def primitive(self, op: Op, compute: Compute, operands: list[Any]) -> Sequence[Any]:
        rule = self.schedule.workload.program.rules[compute.op]
        match compute.method:
            case Method.LOCAL if rule.local:
                local = partial(rule.local, self.schedule.split(compute))
                for n, buffer in enumerate(compute.operands):
                    if self.only_slides(buffer, rule.operands[n], rule.sliding):
                        operands[n] = self.as_padded(buffer)
                return self.on_blocks(op, compute, local, operands)
            case Method.ON_BLOCKS:
                return self.on_blocks(op, compute, lambda run, *blocks: run(*blocks), operands)
            case Method.UNSTACKED:
                self.unstacked.update(compute.results)
                return bind(op.eqn, operands)
            case Method.ON_TOTAL:
                results = [_scaled_total(op, operands, *rule.linear)]
            case Method.EACH_TERM:
                axes = [0 if each.partial else None for each in self.shardings(compute.operands)]
                results = jax.vmap(lambda *terms: bind(op.eqn, terms), axes)(*operands)
            case _ if (padded := self.padded_operands(op, compute)) is not None:
                return self.unpadded(bind(op.eqn, padded), compute.results)
            case _:
                results = bind(op.eqn, operands)
        return [
            array if buffer in self.schedule.implied() else self.constrained(array, buffer)
            for array, buffer in zip(results, compute.results, strict=True)
        ]

    def only_slides(self, buffer: int, dims: Dims, sliding: Dim) -> bool:
        """Whether it has padding, but only along factors whose halos mask it anyway."""
        if buffer not in self.schedule.uneven:
            return False
        (sharding,), shape = self.shardings([buffer]), self.schedule.type(buffer).shape
        rows = zip(shape, sharding.dims, dims, strict=True)
        return all(d[0] in sliding for n, axes, d in rows if n % ways(axes, self.schedule.sizes))

    def padded_operands(self, op: Op, compute: Compute) -> list[Any] | None:
        """Those of an elementwise operation, if all the uneven ones still have their padding."""
        uneven = self.schedule.uneven.intersection(compute.operands)
        if not uneven or op.primitive not in _ANY_SHAPE:
            return None
        if any(self.as_padded(buffer) is self.read(buffer) for buffer in uneven):
            return None
        return list(map(self.as_padded, compute.operands))

    def on_blocks(self, op: Op, compute: Compute, local: Any, operands: list[Any]) -> list[Any]:
        """`local(bind, *blocks)` under `shard_map`, with a check of the shapes that it gives."""
        ins, outs = self.shardings(compute.operands), self.shardings(compute.results)

        def checked(*blocks: Any) -> Sequence[Any]:
            results = local(lambda *arrays, **params: bind(op.eqn, arrays, **params), *blocks)
            for block, value, sharding in zip(results, op.results, outs, strict=True):
                shape = sharding.block(self.graph.types[value].shape, self.schedule.sizes)
                if block.shape != shape:
                    raise PlannerError(
                        f"On blocks of shapes {[each.shape for each in blocks]}, "
                        f"{op.eqn.params.get('what', op.eqn.primitive.name)} at {op.source()} gave "
                        f"a result of shape {block.shape}, where its rule says {shape}. It must "
                        "take its shapes from its operands: wrap the function that builds it in "
                        "planner.shardable, or name the dimension in `whole`."
                    )
            return results

        return self.unpadded(per_device(checked, ins, outs)(*operands), compute.results)


def _scaled_total(op: Op, operands: list[Any], position: int) -> Any:
    """A partial sum whose first term is the whole result."""
    terms = operands[position]
    (total,) = bind(op.eqn, [*operands[:position], terms.sum(0), *operands[position + 1 :]])
    return jnp.zeros(terms.shape, total.dtype).at[0].set(total)


def _located(op: Op, outer: Any) -> contextlib.AbstractContextManager[Any]:
    """Gives whatever is traced the user's source line and scope names."""
    eqn = op.located()
    if eqn is None:
        return contextlib.nullcontext()
    names = op.context.names + op.eqn.source_info.name_stack if op.eqn else op.context.names
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=outer + names)
