"""What each kernel of a compiled module computes, reads and writes, and how often it runs.

A kernel is an instruction that is not inside a fusion. It reads each operand once, or the part of
it that a slice or a gather takes, and writes each result once, or the part that it updates in
place. All of that counts as traffic to the device's main memory: on-chip memory earns nothing, and
prefetches into it cost nothing. A collective's own buffers belong to its price.
"""

import math
import re
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

from benchmarks.experts.flops import dims, product
from planner.backend.hlo import Computation, Instruction, Module

_COMMUNICATES = re.compile(r"all-|reduce-scatter|collective-|ragged-all-to-all|send|recv")
_VIEWS = {"bitcast", "get-tuple-element", "parameter", "tuple"}
_BOOKKEEPING = {"add-dependency", "after-all", "constant", "opt-barrier"}
_SELECTS = {"dynamic-slice", "gather", "slice"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
"""Which operand is the update."""
_WORKING_CALLS = re.compile(r"__cu|TopK|cub_|sort", re.IGNORECASE)
"""Other custom calls only mark or allocate a buffer."""


class Kernel(NamedTuple):
    flops: int
    dtype: str
    bytes: int


def read_kernels(text: str) -> Counter[Kernel]:
    """How often each distinct kernel runs in one step, on one device."""
    module = Module(text)
    return KernelReader(module).run(module.entry)


class KernelReader:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._shares = cache(self._shares_of)

    def run(self, name: str) -> Counter[Kernel]:
        where = self._module.computations[name]
        found: Counter[Kernel] = Counter()
        for op in where.instructions.values():
            found.update(self.of(where, op))
        return found

    def of(self, where: Computation, op: Instruction) -> Counter[Kernel]:
        """The kernels of one instruction."""
        if op.opcode == "while":
            trips, inside = self._module.trips(where, op), sum(map(self.run, op.callees), Counter())
            return Counter({kernel: count * trips for kernel, count in inside.items()})
        if op.opcode == "conditional":
            return max(map(self.run, op.callees), key=_total_bytes)
        if op.opcode in ("call", "call-start", "async-start"):
            return self.run(op.callees[0])
        if not _works(op):
            return Counter()
        shares = _merged(zip(op.operands, self._reads(where, op, 1.0), strict=True))
        nbytes = sum(share * where.instructions[o].bytes for o, share in shares.items())
        return Counter([Kernel(*self._flops(where, op), round(nbytes + self._written(where, op)))])

    def _fused(self, op: Instruction) -> Computation | None:
        is_fusion = op.opcode in ("fusion", "fusion-start")
        return self._module.computations[op.callees[0]] if is_fusion else None

    def _flops(self, where: Computation, op: Instruction) -> tuple[int, str]:
        if inside := self._fused(op):
            parts = [self._flops(inside, each) for each in inside.instructions.values()]
            return sum(flops for flops, _ in parts), max(parts)[1]
        return product(where, op)

    def _reads(self, where: Computation, op: Instruction, share: float) -> list[float]:
        """The share of each operand that it takes to make this share of the result."""
        sizes = [math.prod(dims(where.instructions[name])) for name in op.operands]
        size = math.prod(dims(op))
        if not share or _moves_only(op):
            return [0.0] * len(sizes)
        if self._fused(op):
            return [share * each for each in self._shares(op.callees[0])]
        shares = [share if each == size else 1.0 for each in sizes]
        if op.opcode in _SELECTS:
            shares[0] = share * size / max(sizes[0], 1)
        elif op.opcode == "dynamic-update-slice":
            shares[0] = 0.0
        elif op.opcode == "scatter":
            shares[0] = sizes[-1] / max(sizes[0], 1)
        return shares

    def _shares_of(self, name: str) -> list[float]:
        """The share of each parameter that a fusion reads."""
        inside = self._module.computations[name]
        shares: dict[str, float] = defaultdict(float)
        for result in _results(inside):
            shares[result.name] = float(result.opcode != "parameter")
        parameters = {}
        for op in reversed(inside.instructions.values()):
            share = min(1.0, shares[op.name])
            if op.opcode == "parameter":
                parameters[int(op.arguments)] = share
                continue
            for operand, part in zip(op.operands, self._reads(inside, op, share), strict=True):
                shares[operand] += part
        return [parameters[number] for number in sorted(parameters)]

    def _written(self, where: Computation, op: Instruction) -> int:
        if inside := self._fused(op):
            return sum(self._written(inside, each) for each in _results(inside))
        if op.opcode == "parameter" or _moves_only(op):
            return 0
        if op.opcode == "bitcast":
            source = where.instructions[op.operands[0]]
            return op.bytes if source.opcode == "parameter" else self._written(where, source)
        if op.opcode in _UPDATES:
            return min(op.bytes, where.instructions[op.operands[_UPDATES[op.opcode]]].bytes)
        if op.opcode == "custom-call":  # Less a library's workspace.
            return _with_shape(op, re.sub(r", [su]8\[\d+\]", ", ", op.shape)).bytes
        if op.opcode == "copy-start":
            return where.instructions[op.operands[0]].bytes
        return op.bytes


def _moves_only(op: Instruction) -> bool:
    return bool(_COMMUNICATES.match(op.opcode)) or 'target="AsyncCollective' in op.attributes


def _works(op: Instruction) -> bool:
    if op.opcode in _VIEWS | _BOOKKEEPING or op.opcode.endswith("-done") or _moves_only(op):
        return False
    if op.opcode == "custom-call":
        target = op.find(r'custom_call_target="(.*?)"') or ""
        return bool(_WORKING_CALLS.search(target)) or target == "tpu_custom_call"
    if op.opcode == "copy-start":  # A prefetch or an eviction, if just one end is on the chip.
        return op.shape.count("S(1)") != 1
    if op.opcode.startswith("fusion"):
        return not op.callees[0].startswith("all-reduce-scatter")
    return not op.opcode.endswith(("-start", "-update"))


def _results(inside: Computation) -> list[Instruction]:
    root = inside.root
    return [inside.instructions[o] for o in root.operands] if root.opcode == "tuple" else [root]


def _merged(reads: "zip[tuple[str, float]]") -> dict[str, float]:
    """An operand that is passed twice is read once."""
    shares: dict[str, float] = defaultdict(float)
    for name, share in reads:
        shares[name] = min(1.0, shares[name] + share)
    return shares


def _with_shape(op: Instruction, shape: str) -> Instruction:
    return Instruction(op.name, shape, op.opcode, op.arguments, op.attributes)


def _total_bytes(kernels: Counter[Kernel]) -> int:
    return sum(kernel.bytes * count for kernel, count in kernels.items())
