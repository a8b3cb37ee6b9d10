"""What a compiled module's own schedule hides of its collectives.

The module's instructions are played in their order. An asynchronous collective runs from its start,
or from when its link is free, and the compute waits at its end for what is left of it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from benchmarks.experts.kernels import Kernel, KernelReader
from planner.backend import Collective, CostModel
from planner.backend.compiled import module_reader
from planner.backend.hlo import Module

Steps = list[list[Any]]
"""In JSON's types: ["kernel", flops, dtype, bytes], ["start", name, collectives], ["done", name]
or ["loop", trips, steps]. A collective that blocks is a start and then its done."""


def read_steps(text: str, mesh: Mesh) -> Steps:
    module = Module(text)
    kernels, collectives = KernelReader(module), module_reader(module, text, mesh)

    def read(name: str) -> Steps:
        where, steps = module.computations[name], Steps()
        for op in where.instructions.values():
            if op.opcode == "while":
                body = op.find(r"body=%([\w.\-]+)") or ""
                steps.append(["loop", module.trips(where, op), read(body)])
            elif op.opcode.endswith("-done"):
                steps.append(["done", op.operands[0]])
            elif op.opcode == "call":
                steps += read(op.callees[0])
            else:
                work = kernels.of(where, op)
                steps += [["kernel", *each] for each in work.elements()]
                if sent := [c for c in collectives.of(name, where, op) if c.axes and c.trips]:
                    steps.append(["start", op.name, [[c.kind, c.axes, c.bytes] for c in sent]])
                    if not op.opcode.endswith("-start") or '"is_sync":true' in op.attributes:
                        steps.append(["done", op.name])
        return steps

    return read(module.entry)


def hidden_seconds(
    steps: Steps, costs: CostModel, time_of: Callable[[Kernel], float]
) -> Counter[str]:
    """By kind: the seconds that collectives run beside other work, before it is slowed for that."""
    hidden: Any = Counter()
    clock, free = 0.0, defaultdict[str, float](float)
    running: dict[str, tuple[str, float, float]] = {}
    for what, *rest in steps:
        if what == "kernel":
            clock += time_of(Kernel(*rest))
        elif what == "loop":
            # What a loop sends keeps the links busy, so nothing else hides behind it.
            inner = hidden_seconds(rest[1], costs, time_of)
            hidden.update({kind: rest[0] * seconds for kind, seconds in inner.items()})
        elif what == "start":
            sent = [Collective(kind, tuple(axes), nbytes) for kind, axes, nbytes in rest[1]]
            seconds = sum(costs.collective_seconds(c.kind, c.axes, c.bytes) for c in sent)
            link = costs.topology.spans(sent[0].axes)[0].link.name
            free[link] = max(free[link], clock) + seconds
            running[rest[0]] = sent[0].kind, seconds, free[link]
        elif rest[0] in running:
            kind, seconds, end = running.pop(rest[0])
            hidden[kind] += seconds - max(0.0, end - clock)
            clock = max(clock, end)
    return hidden
