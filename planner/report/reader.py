"""Gathers the facts about one plan, each when it is first asked for."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from planner.analysis.roles import Role, Roles
from planner.estimating.reasons import JitReasons
from planner.graph import sources
from planner.graph.ir import Op, OpKind, Phase, spec_axes
from planner.report import folding, parallelism
from planner.report.facts import Details, Moment, Repeated, Replicated, Summary, Tensor, Traffic
from planner.report.lanes import Lanes
from planner.report.naming import RoleNames
from planner.schedule.instructions import Instruction, Reshard
from planner.schedule.memory import Allocation
from planner.searching.economy.choices import choices_of
from planner.searching.plan_data import PlanData
from planner.searching.reasons import Reasons
from planner.searching.repeats import repeated_work
from planner.searching.scores import score_advice
from planner.sharding.specs import Axes, TensorSharding

_LARGE = 0.01
"""Arrays and operations that take this share of the peak or of the step get a reason."""
_SLIGHT = 1e-6
_REASONS = 8
_MOMENTS = 240
_PHASES = {
    Phase.FORWARD: "forward",
    Phase.RECOMPUTE: "recomputed forward",
    Phase.BACKWARD: "backward",
    Phase.PLAIN: "update and the rest",
}


_UNLISTED = "difference to the stated total"
"""The row for what a saved total, or a compiler's peak, has beyond the timeline's parts."""


class PlanReader:
    """Sorts a plan's timeline into rows, and names them. It prices nothing itself."""

    def __init__(self, plan: PlanData) -> None:
        self.plan, self.schedule, self.boundary = plan, plan.schedule, plan.boundary
        self.graph, self.memory = plan.schedule.graph, plan.timeline.memory
        self.roles = Roles(plan.schedule.workload.program, plan.boundary.state)
        self.names = RoleNames(self.roles, plan.boundary.paths)
        self.sent: list[tuple[Traffic, Instruction]] = []
        """Each of the plan's collectives, as a row that has no name yet, and what sends it."""
        for each, (event, _) in zip(plan.collectives, plan.timeline.sent(), strict=True):
            nbytes, sizes = each.bytes * each.trips, frozenset([each.bytes])
            row = Traffic(each.kind, each.axes, each.trips, nbytes, event.total, sizes)
            self.sent.append((row, event.instruction))
        self.compute = [0.0] * len(self.graph.ops)
        """By operation: its seconds in one step."""
        for event in plan.timeline.events:
            self.compute[event.instruction.op] += 0.0 if event.collective else event.total
        self._outer = list(map(self.schedule.at_edge, self.graph.arguments + self.graph.results))
        """The buffers of the arguments, then of the results."""
        self._is_outer = set(self._outer).__contains__

    @cached_property
    def summary(self) -> Summary:
        """The time by phase and by collective, and the peak by role, each adding up to the plan."""
        plan, target, count = self.plan, self.plan.request.target, len(self.graph.arguments)
        arrays, state, totals = self.arrays, self.boundary.state, plan.timeline.totals
        compute = dict.fromkeys([*_PHASES.values(), "compute"], 0.0)
        for index, seconds in enumerate(self.compute):
            compute[self._phase(index)] += seconds
        unlisted = plan.seconds - sum(event.total for event in plan.timeline.events)
        compute[_UNLISTED] = unlisted * (abs(unlisted) > _SLIGHT * plan.seconds)
        memory = Counter[str]({Role.CONSTANTS: self.memory.constant_bytes})
        for each in self.memory.at_peak():
            memory[self._role_of(each)] += each.nbytes
        memory[_UNLISTED] = plan.peak_bytes - self.memory.peak_bytes
        notes, replacing = list(plan.notes), set(state.values())
        is_own = plan.profile == target.profile.name
        if not is_own:
            notes.append(
                "The totals are the saved plan's. What it does not state, explain's reasons and "
                f"what_if are priced by the profile {target.profile.name}."
            )
        return Summary(
            name=plan.name,
            axes=parallelism.measure(plan, self.roles, arrays[:count], self.compute),
            hardware=f"profile {plan.profile}, backend {target.backend.name}",
            **totals._asdict(),
            memory_limit=plan.memory_limit,
            gap=plan.gap,
            compute={phase: seconds for phase, seconds in compute.items() if seconds},
            traffic=folding.costliest(sorted((row for row, _ in self.sent), key=lambda x: x[:2])),
            memory={role: nbytes for role, nbytes in memory.most_common() if nbytes},
            arguments=arrays[:count],
            results=[array for n, array in enumerate(arrays[count:]) if n not in replacing],
            state=list(dict.fromkeys(self.boundary.paths[n].split("/")[0] for n in state)),
            repeated_work=repeated_work(self.schedule, plan.timeline),
            choices=choices_of(plan),
            host_bytes=plan.host_bytes,
            microbatches=plan.variant.microbatches,
            stages=self.lanes.stages if plan.variant.pipeline else None,
            mesh_choice=plan.mesh_notes,
            notes=notes,
            unpriced=plan.unpriced,
            is_estimate=plan.variant.as_jit,
            flops=plan.model_flops / target.mesh.size,
            peak_flops=target.profile.peak_flops if is_own else None,
            step_error=target.profile.step_error if is_own else None,
        )

    @cached_property
    def details(self) -> Details:
        """Every collective and every array at the peak, with reasons for the largest waste."""
        names, sent = self.names, []
        reasons = JitReasons(self.plan) if self.plan.variant.as_jit else Reasons(self.plan)
        for row, instruction in self.sent:
            value, index = None, instruction.op
            if isinstance(instruction, Reshard):
                value = self.schedule.buffers[instruction.target].value
            what = names.operation(index) if value is None else names.value(value)
            sent.append(row._replace(what=what, source=self._source(index, value)))
        held = [x for x in self.memory.at_peak() if x.inside or not self._is_outer(x.buffer)]
        temporaries = [(x.buffer, self._tensor(x.buffer)) for x in held if not x.inside]
        op_at = self.memory.op_at
        inside = [
            Tensor(
                names.inside(op_at(x.start)),
                "bytes",
                (x.nbytes,),
                ((),),
                x.nbytes,
                Role.ACTIVATIONS,
            )
            for x in held
            if x.inside
        ]
        return Details(
            folding.costliest(sent),
            self._replicated(reasons, temporaries),
            self._repeated(reasons),
            [tensor for _, tensor in temporaries] + inside,
            self._moments(),
            score_advice(self.schedule, self.memory),
        )

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.plan, self._phase)

    @cached_property
    def arrays(self) -> list[Tensor]:
        """The arguments, then the results."""
        leaves, found = (*self.boundary.arguments, *self.boundary.results), []
        rows = zip(self.boundary.paths, leaves, self._outer, self.roles.outer, strict=True)
        for path, ((shape, dtype, _, host), spec), buffer, role in rows:
            dims = (*map(spec_axes, spec), *[()] * (len(shape) - len(spec)))
            kind = self.schedule.type(buffer)
            nbytes = TensorSharding(dims).local_bytes(kind, self.boundary.mesh.shape)
            found.append(Tensor(path, str(dtype), shape, dims, nbytes, role, host))
        return found

    def _role_of(self, held: Allocation) -> Role:
        return Role.ACTIVATIONS if held.inside else self._role(held.buffer)

    def _role(self, buffer: int) -> Role:
        role = self.roles.of(self.schedule.buffers[buffer].value)
        return Role.COPIES if role is Role.WEIGHTS and not self._is_outer(buffer) else role

    def _tensor(self, buffer: int) -> Tensor:
        value, sharding = self.schedule.buffers[buffer]
        kind, name = self.graph.types[value], self.names.value(value)
        nbytes = self.schedule.nbytes(buffer)
        if name in self.boundary.paths:
            name = f"a copy of {name}"
        name += f", not yet summed over {', '.join(sharding.partial)}" * bool(sharding.partial)
        return Tensor(name, str(kind.dtype), kind.shape, sharding.dims, nbytes, self._role(buffer))

    def _source(self, index: int, value: int | None) -> str:
        """What goes through an edge is put down to the line that made it, or else to a loop."""
        graph = self.graph
        ops = [graph.ops[index]]
        if ops[0].kind is OpKind.SINK and value is not None and graph.producers[value] >= 0:
            ops.insert(0, graph.ops[graph.producers[value]])
        ops += [self._regions[op.edge] for op in ops if op.edge in self._regions]
        return sources.located(next((op for op in ops if op.source()), ops[0]))

    @cached_property
    def _regions(self) -> dict[int, Op]:
        """By edge."""
        regions = (op for op in self.graph.ops if op.kind is OpKind.REGION)
        return {edge: op for op in regions for edge in self.graph.scopes[op.detail[0]].edges}

    def _phase(self, index: int) -> str:
        return (
            _PHASES[self.graph.ops[index].phase] if self.roles.usage.differentiated else "compute"
        )

    def _unused(self, used: Iterable[Axes]) -> Axes:
        taken = {axis for axes in used for axis in axes}
        return tuple(axis for axis in self.schedule.sizes if axis not in taken)

    def _replicated(
        self, reasons: Reasons | JitReasons, temporaries: Sequence[tuple[int, Tensor]]
    ) -> list[Replicated]:
        state = {len(self.graph.arguments) + result for result in self.plan.boundary.state.values()}
        outer = list(zip(self._outer, self.arrays, strict=True))
        kept = [each for number, each in enumerate(outer) if number not in state]
        buffers = {
            tensor: buffer
            for buffer, tensor in (*kept, *temporaries)
            if self._left_out(buffer) and not tensor.host
        }
        tensors = [tensor for _, tensor in (*kept, *temporaries) if tensor in buffers]
        groups = folding.alike(tensors, across=True)
        least = _LARGE * self.memory.peak_bytes
        by_reason: dict[tuple[int, str], list[Tensor]] = defaultdict(list)
        for number, group in enumerate(sorted(groups, key=folding.nbytes, reverse=True)[:_REASONS]):
            # Layers share a reason, unless pins tell them apart. A weight and its moments may not.
            for layers in folding.alike(group) if folding.nbytes(group) >= least else ():
                known: dict[str, str] = {}
                for tensor in layers:
                    buffer = buffers[tensor]
                    pinned = reasons.demand(buffer)
                    if pinned not in known:
                        known[pinned] = reasons.of_buffer(buffer, self._left_out(buffer))
                    by_reason[number, known[pinned]].append(tensor)
        return [
            Replicated(folding.merged(group), len(group), self._left_out(buffers[group[0]]), reason)
            for (_, reason), group in by_reason.items()
        ]

    def _left_out(self, buffer: int) -> Axes:
        sharding = self.schedule.buffers[buffer].sharding
        return self._unused([*sharding.dims, sharding.partial])

    def _repeated(self, reasons: Reasons | JitReasons) -> list[Repeated]:
        groups: dict[tuple[str, Axes], list[int]] = defaultdict(list)
        for index, compute in self.schedule.computes.items():
            op, axes = self.graph.ops[index], self._unused(compute.assignment)
            if axes and op.primitive and self.compute[index] > _SLIGHT * self.plan.seconds:
                groups[f"{op.eqn.primitive.name} at {sources.located(op)}", axes].append(index)
        totals = Counter(
            {key: sum(self.compute[n] for n in group) for key, group in groups.items()}
        )
        found = []
        for (what, axes), seconds in totals.most_common(_REASONS // 2):
            if seconds >= _LARGE * self.plan.seconds:
                group = groups[what, axes]
                reason = reasons.of_operation(max(group, key=self.compute.__getitem__), axes)
                found.append(Repeated(what, len(group), axes, seconds, reason))
        return found

    def _moments(self) -> list[Moment]:
        ops = self.memory.ops or range(len(self.graph.ops))
        held = self.memory.held[: len(ops)] or self.memory.held
        count = min(_MOMENTS, len(held))
        stretches = [
            range(n * len(held) // count, (n + 1) * len(held) // count) for n in range(count)
        ]
        fullest = [max(stretch, key=held.__getitem__) for stretch in stretches]
        changes: list[Counter[Role]] = [Counter() for _ in range(count + 1)]
        changes[0][Role.CONSTANTS] = self.memory.constant_bytes
        for buffer in self.memory.allocations:
            role = self._role_of(buffer)
            changes[bisect_left(fullest, buffer.start)][role] += buffer.nbytes
            changes[bisect_left(fullest, buffer.end)][role] -= buffer.nbytes
        moments, now, phase = [], Counter[Role](), ""
        for stretch, change in zip(stretches, changes, strict=False):
            now.update(change)
            running = ops[stretch.start : stretch.stop]
            if running and self.compute[busiest := max(running, key=self.compute.__getitem__)]:
                phase = self._phase(busiest).replace(_PHASES[Phase.RECOMPUTE], "backward")
            moments.append(Moment(phase, +now))
        return moments
