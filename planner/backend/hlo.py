"""Parses as much of a compiled module's text as it takes to count its collectives."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(([^)]*)\)(.*)")
_NAME = re.compile(r"%([\w.\-]+)")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,<=]*)\]")
_CALLEES = re.compile(
    r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(%[\w.\-]+|\{[^}]*\})"
)
_TABLE_ROW = re.compile(r"(\d+) (.*)")
_OWN_FILES = str(Path(__file__).parents[1] / "_")[:-1]


@dataclass(frozen=True)
class Instruction:
    """One line of HLO: `%name = shape opcode(arguments), attributes`."""

    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def callees(self) -> list[str]:
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))

    @property
    def bytes(self) -> int:
        """The size of all the arrays in its result, without padding."""
        bits = 0
        for _, width, dims in _ARRAY.findall(self.shape):
            bits += int(width or 8) * math.prod(int(d) for d in re.findall(r"\d+", dims))
        return -(-bits // 8)

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in its attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None


@dataclass
class Computation:
    """A function of HLO, with its instructions by name, in order."""

    instructions: dict[str, Instruction] = field(default_factory=dict)
    root_name: str = ""

    @property
    def root(self) -> Instruction:
        return self.instructions[self.root_name]

    def operand(self, instruction: Instruction, index: int) -> Instruction:
        """What produces an operand, looking through instructions that only pass a value on."""
        found = self.instructions[instruction.operands[index]]
        if found.opcode in ("bitcast", "convert", "copy", "copy-done", "copy-start"):
            return self.operand(found, 0)
        return found


class Module:
    """HLO text, parsed into computations and the tables that give their source lines."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self.entry = ""
        self._tables: dict[str, dict[int, str]] = {}
        table: dict[int, str] = {}
        current = Computation()
        for line in text.splitlines():
            if match := _INSTRUCTION.fullmatch(line):
                current.instructions[match[2]] = Instruction(*match.groups()[1:])
                if match[1]:
                    current.root_name = match[2]
            elif line.isalpha():
                table = self._tables[line] = {}
            elif match := _TABLE_ROW.fullmatch(line):
                table[int(match[1])] = match[2]
            elif match := _HEADER.fullmatch(line):
                current = self.computations[match[2]] = Computation()
                if match[1]:
                    self.entry = match[2]

    def source(self, instruction: Instruction) -> str:
        """The innermost `file:line` outside the planner that led to an instruction, or ""."""
        frame = int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        while row := self._tables.get("StackFrames", {}).get(frame):
            location = self._tables["FileLocations"][_field(row, "file_location_id")]
            file = self._tables["FileNames"][_field(location, "file_name_id")].strip('"')
            if not file.startswith(_OWN_FILES):
                return f"{file}:{_field(location, 'line')}"
            # The text prints a parent's id one too high.
            frame = min(_field(row, "parent_frame_id"), frame) - 1
        return ""

    def trips(self, caller: Computation, loop: Instruction) -> int:
        """How often a loop's body runs: as annotated, or else as its counter says, or else once."""
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        condition = self.computations[loop.find(r"condition=%([\w.\-]+)") or ""]
        body = self.computations[loop.find(r"body=%([\w.\-]+)") or ""]
        (test, sides), start = self._unfused(condition, condition.root), caller.operand(loop, 0)
        if test.find(r"direction=(\w+)") != "LT" or {start.opcode, body.root.opcode} != {"tuple"}:
            return 1

        def fixed(where: Computation, value: Instruction) -> int | None:
            """A constant, or a carry that starts as one and that the body passes on unchanged."""
            slot = _slot(where, value)
            if slot is not None and _slot(body, body.operand(body.root, slot)) == slot:
                value = caller.operand(start, slot)
            return _constant(value)

        if (counter := _slot(*sides[0])) is None:
            return 1
        update, terms = self._unfused(body, body.operand(body.root, counter))
        if update.opcode != "add":
            return 1
        steps = [fixed(*terms[1 - i]) for i in (0, 1) if _slot(*terms[i]) == counter]
        first, limit = _constant(caller.operand(start, counter)), fixed(*sides[1])
        if first is None or limit is None or not steps or not steps[0]:
            return 1
        return max(0, -(-(limit - first) // steps[0]))

    def _unfused(
        self, where: Computation, value: Instruction
    ) -> tuple[Instruction, list[tuple[Computation, Instruction]]]:
        """An instruction or, of a fusion, its root; and each operand with its computation."""
        inner = self.computations[value.callees[0]] if value.opcode == "fusion" else where
        root = value if inner is where else inner.root
        operands = [inner.operand(root, n) for n in range(len(root.operands))]
        return root, [
            (where, where.operand(value, int(each.arguments)))
            if inner is not where and each.opcode == "parameter"
            else (inner, each)
            for each in operands
        ]


def _field(row: str, name: str) -> int:
    match = re.search(rf"\b{name}=(\d+)", row)
    return int(match[1]) if match else 0


def _slot(where: Computation, value: Instruction) -> int | None:
    """Which of a loop's carries `value` is, if it is one."""
    if value.opcode == "get-tuple-element" and where.operand(value, 0).opcode == "parameter":
        return _field(value.attributes, "index")
    return None


def _constant(value: Instruction) -> int | None:
    is_integer = value.opcode == "constant" and re.fullmatch(r"-?\d+", value.arguments)
    return int(value.arguments) if is_integer else None
