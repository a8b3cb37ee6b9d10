"""How a matmul multiplies: in which type, how precisely, and in how many passes."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

DEFAULT, HIGH, HIGHEST = "default", "high", "highest"
PRIMITIVES = ("conv_general_dilated", "dot_general", "ragged_dot_general")

_PARTS_OF_COMPLEX = {"complex64": "float32", "complex128": "float64"}
# By the first word of a preset's name. On every platform, float32 at the default precision is
# whatever the matrix unit does fastest, which on a GPU is TensorFloat-32.
_PRESETS = {
    "ANY": ("float8_e4m3fn", DEFAULT),
    "F8E4M3FN": ("float8_e4m3fn", DEFAULT),
    "F16": ("float16", DEFAULT),
    "BF16": ("bfloat16", DEFAULT),
    "TF32": ("float32", DEFAULT),
    "F32": ("float32", HIGHEST),
    "F64": ("float64", DEFAULT),
}


class Arithmetic(NamedTuple):
    """What decides the rate of a matmul or a convolution."""

    dtype: str
    """JAX's name for the type that both operands are converted to, or "default"."""
    precision: str = DEFAULT
    passes: int = 1
    """The products of that type that a dot algorithm does for one, as 3 for BF16_BF16_F32_X3."""

    @property
    def name(self) -> str:
        """Such as "bfloat16", "float32 highest" or "bfloat16 default 3"."""
        shown = 3 if self.passes > 1 else 1 if self.precision == DEFAULT else 2
        return " ".join(map(str, self[:shown]))

    @classmethod
    def named(cls, name: str) -> "Arithmetic":
        dtype, *rest = name.split(" ")
        return cls(dtype, rest[0] if rest else DEFAULT, int(rest[1]) if rest[1:] else 1)

    def of_parts(self) -> "Arithmetic | None":
        """That of the four real products which make up a complex one. `None` if it is real."""
        real = _PARTS_OF_COMPLEX.get(self.dtype)
        return self._replace(dtype=real) if real else None


class MatmulShape(NamedTuple):
    """`batch` products of m x k by k x n, on one device. Each size is an array, by candidate."""

    batch: Any
    m: Any
    n: Any
    k: Any


class Attention(NamedTuple):
    """What decides the rate of a fused attention kernel."""

    backward: bool
    width: int
    """The length of one head's queries and keys."""
    keys: float
    """How many keys a query sees, on average."""


def arithmetic_of(
    primitive: str, operands: Sequence[Any], result: Any, precision: Any
) -> Arithmetic:
    """From the types of a product's two operands and its result, and its `precision` parameter."""
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_algorithm and primitive == "conv_general_dilated":
        precision = None  # JAX lowers it at the default precision.
    if isinstance(precision, lax.DotAlgorithm):
        dtype = _widest([precision.lhs_precision_type, precision.rhs_precision_type])
        exact = HIGHEST if dtype == "float32" else DEFAULT
        return Arithmetic(dtype, exact, precision.num_primitive_operations)
    if isinstance(precision, lax.DotAlgorithmPreset):
        if preset := _PRESETS.get(precision.name.split("_")[0]):
            passes = re.search(r"_X(\d+)$", precision.name)
            return Arithmetic(*preset, int(passes[1]) if passes else 1)
        precision = None
    # Matrix units add up in 32 bits at most. For a wider result, XLA widens the operands first.
    dtype = _widest([*operands, *([result] if jnp.dtype(result).itemsize > 4 else [])])
    asked = precision if isinstance(precision, tuple) else (precision,)
    for level in (HIGHEST, HIGH):
        if lax.Precision(level) in asked:
            return Arithmetic(dtype, level)
    return Arithmetic(dtype)


def _widest(dtypes: Sequence[Any]) -> str:
    """Complex before float before integer, and then by bits. `jnp.promote_types` refuses fp8."""

    def rank(dtype: Any) -> tuple[bool, bool, int]:
        inexact, is_bool = jnp.issubdtype(dtype, jnp.inexact), dtype == jnp.bool_
        bits = 1 if is_bool else (jnp.finfo if inexact else jnp.iinfo)(dtype).bits
        return jnp.issubdtype(dtype, jnp.complexfloating), inexact, bits

    return str(max(map(jnp.dtype, dtypes), key=rank))
