"""Reads what a compiler really made of a module: its collectives, its peak, or a refusal."""

import dataclasses
import functools
import re

import jax
from jax.sharding import Mesh

from planner.backend import groups
from planner.backend.hlo import Computation, Instruction, Module
from planner.errors import PlannerError
from planner.hardware.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    PERMUTE,
    REDUCE_SCATTER,
    Collective,
)

_KINDS = {
    "all-gather": ALL_GATHER,
    "all-reduce": ALL_REDUCE,
    "all-to-all": ALL_TO_ALL,
    "collective-broadcast": PERMUTE,
    "collective-permute": PERMUTE,
    "ragged-all-to-all": ALL_TO_ALL,
    "reduce-scatter": REDUCE_SCATTER,
}
_BETWEEN_SLICES = "_xla_megascale_"
_SIZE = r"([\d.]+(?:e\+?\d+)?) ?([KMGT]?)i?B?"
_FIGURES = re.compile(rf"(?:Used |\(){_SIZE}(?: of |\) exceeds available HBM \(){_SIZE}(?: hbm|\))")
_OF_A_KERNEL = re.compile(r"memory space (?!hbm)\w+|\b[vs]mem\b", re.IGNORECASE)
"""A kernel's own memories, which no other plan would relieve."""


def read_collectives(compiled: jax.stages.Compiled, mesh: Mesh) -> tuple[Collective, ...]:
    """The collectives of a module that was compiled for `mesh`, in the order that they start.

    A combined collective is one record, with the bytes of all its operands. A conditional counts
    as the branch that moves the most bytes, and a loop of unknown length as one trip. Across
    slices, the part within a slice and the part between slices are separate records.
    """
    text = compiled.as_text()
    if not text:
        raise PlannerError("This compiler does not show its module, so it cannot be checked.")
    return parse_collectives(text, mesh)


def parse_collectives(text: str, mesh: Mesh) -> tuple[Collective, ...]:
    """As `read_collectives`, from the module's HLO text."""
    module = Module(text)
    if not module.entry:
        raise PlannerError("The compiled module is not HLO text, so it cannot be checked.")
    return tuple(module_reader(module, text, mesh).read(module.entry))


def module_reader(module: Module, text: str, mesh: Mesh) -> "_ModuleReader":
    """For a module that was parsed from `text`."""
    slices = {getattr(device, "slice_index", 0) for device in mesh.devices.flat}
    sliced = len(slices) > 1 and "megascale" in mesh.devices.flat[0].client.platform_version
    devices = groups.DeviceNumbering(mesh, sliced=sliced or _BETWEEN_SLICES in text)
    return _ModuleReader(module, devices)


def read_peak(compiled: jax.stages.Compiled) -> int:
    """Bytes on one device: arguments, results and temporaries, less what donation reuses."""
    memory = compiled.memory_analysis()
    if memory is None:
        raise PlannerError("This compiler does not report memory, so the peak cannot be checked.")
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return int(held - memory.alias_size_in_bytes)


def read_refusal(error: Exception) -> tuple[int, int] | None:
    """Reads the error with which XLA refuses a program that is too large: see `Backend.refusal`."""
    message = str(error)
    if not (isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in message):
        return None
    if found := _FIGURES.search(message):
        return _bytes(*found.group(1, 2)), _bytes(*found.group(3, 4))
    return None if _OF_A_KERNEL.search(message.partition("\n")[0]) else (0, 0)


def _bytes(number: str, prefix: str) -> int:
    return int(float(number) * 1024 ** " KMGT".index(prefix or " "))


class _ModuleReader:
    """Lists a module's collectives, following its calls, loops and conditionals."""

    def __init__(self, module: Module, devices: groups.DeviceNumbering) -> None:
        self._module = module
        self._devices = devices
        self.read = functools.cache(self._read)

    def _read(self, name: str) -> list[Collective]:
        """The collectives of one run of a computation."""
        computation = self._module.computations[name]
        return [
            dataclasses.replace(each, source=each.source or self._module.source(instruction))
            for instruction in computation.instructions.values()
            for each in self.of(name, computation, instruction)
            if each.axes and each.trips
        ]

    def of(self, name: str, where: Computation, instruction: Instruction) -> list[Collective]:
        """Those of one instruction of the computation `name`."""
        opcode = instruction.opcode.removesuffix("-start")
        if opcode.endswith(("-done", "-update")):
            return []
        if opcode in _KINDS:
            if _continues(where, instruction):
                return []
            fused = name.startswith("all-reduce-scatter")
            return [self._among(where, instruction, REDUCE_SCATTER if fused else _KINDS[opcode])]
        if opcode == "send":
            return self._sent(where, instruction)
        parts = [self.read(callee) for callee in instruction.callees]
        if opcode == "conditional":
            return max(parts, key=lambda part: sum(each.bytes * each.trips for each in part))
        found = [each for part in parts for each in part]
        if opcode == "while" and found:
            trips = self._module.trips(where, instruction)
            return [dataclasses.replace(each, trips=each.trips * trips) for each in found]
        return found

    def _among(self, where: Computation, instruction: Instruction, kind: str) -> Collective:
        listed = instruction.find(r"\b(?:replica_groups|source_target_pairs)=(.*)") or "{}"
        members = self._devices.within(groups.parse(listed))
        operands = instruction.operands
        # The other operands of these two are the buffer to write to, and offsets.
        if instruction.opcode.startswith("ragged") or "slice_sizes=" in instruction.attributes:
            operands = operands[:1]
        return self._record(kind, members, sum(where.instructions[o].bytes for o in operands))

    def _sent(self, where: Computation, instruction: Instruction) -> list[Collective]:
        """A send is a collective between slices, half of a permute, or a call to the host."""
        nbytes = where.instructions[instruction.operands[0]].bytes
        if transfer := instruction.find(_BETWEEN_SLICES + r'transfer_type="(\w+)"'):
            kind = _KINDS.get(transfer.lower().replace("_", "-"), PERMUTE)
            target = instruction.find(_BETWEEN_SLICES + "target=(.*)") or ""
            return [self._record(kind, self._devices.between(target), nbytes)]
        if pairs := instruction.find(r'_xla_send_recv_source_target_pairs="?(.*)'):
            return [self._record(PERMUTE, self._devices.within(groups.parse(pairs)), nbytes)]
        return []

    def _record(self, kind: str, members: groups.Groups, operand_bytes: int) -> Collective:
        gathered = len(members[0]) if kind == ALL_GATHER else 1
        return Collective(kind, self._devices.axes(members), operand_bytes * gathered)


def _continues(where: Computation, instruction: Instruction) -> bool:
    """Whether it repeats an overlapped collective, as each fusion after its start does."""
    return "chain_id=" in instruction.attributes and not any(
        "AsyncCollectiveStart" in other.attributes for other in where.instructions.values()
    )
