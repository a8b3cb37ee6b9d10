"""The FLOPs of the matmuls and convolutions in a compiled module, two for each multiply-add.

XLA's own `cost_analysis` counts a loop's body once and leaves library calls out.
"""

import math
import re

import numpy as np

from planner.backend.hlo import Computation, Instruction

_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_LIBRARY = re.compile(r"cublas|cudnn|onednn|triton|tpu_custom_call|mosaic")


def dims(instruction: Instruction) -> list[int]:
    """Of its result, or of the first array in a tuple."""
    match = re.search(r"\[([\d,]*)\]", instruction.shape)
    return _numbers(match[1]) if match else []


def product(where: Computation, instruction: Instruction) -> tuple[int, str]:
    """The FLOPs and the operands' dtype, if the instruction is a product, and otherwise 0."""
    kind = instruction.opcode
    if kind == "custom-call":
        kind = instruction.find(r'custom_call_target="(.*?)"') or ""
    if kind not in ("dot", "convolution", "ragged-dot") and not _LIBRARY.search(kind):
        return 0, ""
    first, second = (where.instructions[name] for name in instruction.operands[:2])
    lhs, rhs, result = dims(first), dims(second), dims(instruction)
    contracted = instruction.find(r'lhs_contracting_dim\w+"?[=:][{\[](.*?)[}\]]') or ""
    if kind == "dot" or kind.startswith("__cublas"):
        count = math.prod(result) * math.prod(lhs[i] for i in _numbers(contracted))
    elif kind.endswith("convBackwardInput"):
        count = _convolution(instruction, result, rhs, lhs)
    elif kind.endswith("convBackwardFilter"):
        count = _convolution(instruction, lhs, result, rhs)
    elif kind == "convolution" or kind.startswith("__cudnn$conv"):
        count = _convolution(instruction, lhs, rhs, result)
    else:
        raise ValueError(f"The FLOPs of {kind} cannot be counted: add a case for it to flops.py.")
    return 2 * count, _DTYPES.get(first.shape.partition("[")[0], "default")


def _convolution(op: Instruction, image: list[int], kernel: list[int], result: list[int]) -> int:
    """Multiply-adds that meet neither padding nor a dilation's holes.

    The TPU compiler writes every matmul as a convolution, and its batch dimensions as windows
    that are nearly all holes.
    """
    labels = re.split("_|->", op.find(r"dim_labels=([\w>\-]+)") or "")
    ins, taps, outs = (
        dict(zip(*pair, strict=True)) for pair in zip(labels, (image, kernel, result), strict=True)
    )
    window = dict(part.split("=") for part in (op.find(r"window=\{(.*?)\}") or "").split())

    def along(axis: int, key: str, default: int) -> int:
        return int(window[key].split("x")[axis].split("_")[0]) if key in window else default

    count = outs["b"] * outs["f"] * taps["i"]
    for axis in range(len(image) - 2):
        label, holes = str(axis), along(axis, "lhs_dilate", 1)
        starts = np.arange(outs[label]) * along(axis, "stride", 1) - along(axis, "pad", 0)
        offsets = np.arange(taps[label]) * along(axis, "rhs_dilate", 1)
        # Sorted by remainder and then by size, the taps that meet real elements form one run.
        span = int(offsets[-1]) + 1
        keys = np.sort(offsets % holes * span + offsets)
        first, last = (
            np.searchsorted(keys, -starts % holes * span + np.clip(edge - starts, 0, span))
            for edge in (0, ins[label] * holes)
        )
        count *= int((last - first).sum())
    return count


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
