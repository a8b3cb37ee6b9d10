"""Each rule at the edges of its types: no zero, no infinity, no room, indices far out of range.

An `Edge` is run once for each of its dtypes. Among its arguments, a shape stands for seeded values
of that dtype, and a function is called with the dtype. The first dtype is the likeliest to break
the rule, and is the one that the quick tests run.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

from planner.rules.accumulate import accumulate_p
from planner.rules.dtypes import is_packed
from tests.rules.cases import MATRICES, POSITIVE, ROWS, SEEDS, conv, gradient

KEY = "key"
FLOAT8 = (
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e4m3b11fnuz", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu"),
)
"""There is no float6 below: XLA's CPU compiler does next to nothing with it, even on one device."""
WIDE = ("float32", "bfloat16", "float16")
FLOATS = (*WIDE, "float64", *FLOAT8, "float4_e2m1fn")
INTEGERS = ("int8", "uint32", "int64", "int4", "uint4", "int2")
EVERY = (*FLOATS, *INTEGERS, "bool", "complex64", KEY)
SOME = (
    *("float8_e8m0fnu", "int2", "bool", KEY, "float32", "bfloat16"),
    *("float8_e4m3fn", "float4_e2m1fn", "int8", "uint4", "complex64"),
)
"""One of each kind, for rules that do no arithmetic of their own."""
FEW = SOME[:4]
"""For rules that leave it to XLA to move the elements."""
INDICES = ("uint32", "int8", "uint8", "int16", "int32", "int64", "uint64")
MODES = ("clip", "fill", "promise_in_bounds")


def but(dtypes, *refused):
    """Without those for which JAX or XLA refuses the operation on one device too."""
    return tuple(each for each in dtypes if each not in refused)


def first(dtype, dtypes):
    return (dtype, *but(dtypes, dtype))


ORDERED = but(EVERY, "complex64", KEY)
NUMBERS = but(EVERY, "bool", KEY)
POOLED = but(ORDERED, "float8_e8m0fnu")
"""With no zero and no infinity to start from, JAX takes a pooling for a general window."""


class Edge(NamedTuple):
    primitive: str
    dtypes: tuple[str, ...]
    fn: Any
    args: tuple[Any, ...]
    tolerance: float = 0.0
    """Zero where the values are so plain that no order of a sum rounds them."""
    signed_zeros: bool = True
    """Whether zeros must have the same sign. That of a sum, or of a tie, depends on its order."""


def finite(dtype, shape, seed=0):
    """Zeros and small powers of two, or else integers from all over the type's range."""
    rng = np.random.default_rng([seed, *shape])
    if dtype == KEY:
        return jax.random.split(jax.random.key(seed), shape)
    dtype = jnp.dtype(dtype)
    if dtype == jnp.bool_:
        return rng.random(shape) < 0.2
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        choices = [info.min, info.min + 1, 0, 1, info.max // 2, info.max - 1, info.max]
        return np.array(choices, dtype)[rng.integers(len(choices), size=shape)]
    if dtype == jnp.complex64:
        return (finite("float32", shape, seed) + 1j * finite("float32", shape, 9)).astype(dtype)
    choices = [1, 2, 4] if dtype == jnp.float8_e8m0fnu else [-4, -2, -1, -0.0, 0, 1, 2, 4]
    return rng.choice(choices, shape).astype(dtype)


def awkward(dtype, shape, seed=0):
    """The same, with a few infinities and NaNs, or what the type makes of them."""
    values = finite(dtype, shape, seed)
    if dtype != KEY and jnp.issubdtype(values.dtype, jnp.floating) and values.size > 8:
        places = np.random.default_rng(seed).choice(values.size, 4, replace=False)
        values.flat[places] = np.array([np.inf, -np.inf, np.nan, np.inf]).astype(values.dtype)
    return values


def arguments(edge, dtype):
    return [
        awkward(dtype, arg, seed)
        if isinstance(arg, tuple)
        else arg(dtype)
        if callable(arg)
        else arg
        for seed, arg in enumerate(edge.args)
    ]


@functools.cache
def takes_packed_arguments():
    """On CPUs, jax 0.10 refuses an int4 array to any function that was compiled ahead of time."""
    placed = jax.device_put(np.zeros(2, jnp.int4), jax.devices()[0])
    compiled = jax.jit(lax.neg).lower(jax.ShapeDtypeStruct((2,), jnp.int4)).compile()
    try:
        compiled(placed)
    except ValueError:
        return False
    return True


def allowing(dtype):
    """A context in which JAX takes arguments of this type."""
    if dtype != KEY and is_packed(jnp.dtype(dtype)) and not takes_packed_arguments():
        pytest.skip("this version of JAX takes no arguments of less than a byte an element")
    return jax.enable_x64(dtype in ("float64", "int64", "uint64"))


def plain(*shape):
    return lambda dtype: finite(dtype, shape, 7)


def negative(*shape):
    """Below zero where the type allows, so that a halo of zeros would win a maximum."""
    return lambda dtype: (
        finite(dtype, shape) if dtype in (*INTEGERS, "bool", "float8_e8m0fnu")
        else -abs(awkward(dtype, shape))
    )  # fmt: skip


def general_unpool(source, x):
    select, add = (jax.make_jaxpr(fn)(np.float32(0), np.float32(0)) for fn in (lax.ge, lax.add))
    window = {"window_dimensions": (2, 2), "window_strides": (2, 2), "padding": ((0, 0), (0, 0))}
    bodies = {"select_jaxpr": select.jaxpr, "scatter_jaxpr": add.jaxpr}
    consts = {"select_consts": (), "scatter_consts": ()}
    return lax.select_and_scatter_p.bind(x, source, np.float32(0), **window, **bodies, **consts)


LONG = np.arange(1024 * 2, dtype=np.float32).reshape(1024, 2)
"""No shard's offset but the first fits in eight bits."""


def far(dtype):
    """Twelve indices into `LONG`: sorted, unique, and reaching both ends of their type."""
    info = np.iinfo(dtype)
    wanted = [info.min, info.min + 3, -1024, -1, 0, 127, 255, 256, 1023, 1024, 2**31 + 5, 2**32 + 1]
    found = {n for n in (*wanted, info.max) if info.min <= n <= info.max}
    spare = [n for n in range(1, 13) if n not in found][: max(0, 12 - len(found))]
    return np.array(sorted([*found, *spare])[-12:], dtype)[:, None]


def take(table, indices, mode, **options):
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(table, indices, numbers, (1, table.shape[1]), mode=mode, **options)


def put(scatter, table, indices, updates, mode, **options):
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return scatter(table, indices, updates, numbers, mode=mode, **options)


def promises(mode):
    """Clipping makes several indices the same."""
    return {"indices_are_sorted": True, "unique_indices": mode != "clip"}


def at_far_rows(scatter, table=LONG):
    updates = (table[:12] + 5000)[::-1].copy()
    return lambda x, i: [put(scatter, x, i, updates, mode, **promises(mode)) for mode in MODES]


def pooled(kind, stride=1):
    def fn(x):
        if kind is lax.add:
            start = np.zeros((), x.dtype)
        elif x.dtype == jnp.bool_:
            start = np.array(kind is lax.min)
        elif jnp.issubdtype(x.dtype, jnp.integer):
            start = np.array(
                getattr(jnp.iinfo(x.dtype), "min" if kind is lax.max else "max"), x.dtype
            )
        else:
            start = np.array(-np.inf if kind is lax.max else np.inf).astype(x.dtype)
            if not np.isinf(start):
                start = getattr(jnp.finfo(x.dtype), "min" if kind is lax.max else "max")
        return lax.reduce_window(x, start, kind, (3, 3), (stride, stride), "SAME")

    return fn


def dot_into(dtype):
    return lambda a, b: lax.dot(a, b, preferred_element_type=dtype)


def general_window(x, start):
    return lax.reduce_window(x, start, lambda a, b: lax.max(b, a), (1, 3), (1, 3), "VALID")


def counting(x):
    return lax.broadcasted_iota(x.dtype, (4, 2060), 1)


def drawn(width):
    return lambda seed: jax.random.bits(jax.random.key(seed), (4, 12), width.dtype)


EMPTY = jax.make_jaxpr(lambda: lax.empty((2,), bool))().eqns[0].primitive.name
X, Y = (8, 12), (12, 4)
IMAGE, KERNEL = (1, 8, 3, 4), (3, 3, 4, 1)
COLUMN = ROWS.reshape(-1, 1)
UNIQUE = np.array([[6], [-1], [1], [8]], np.int32)
SUM = {"signed_zeros": False}
NEAR = {"signed_zeros": False, "tolerance": 1e-4}
SINGULAR = np.where(np.arange(4)[:, None, None, None] == 1, 0, POSITIVE)
SINGULAR[2, 0, 0, 0] = np.nan

EDGES = {
    "select": Edge("select_n", FEW, lax.select, (finite("bool", X), X, X)),
    "divide": Edge("div", ("float32", "int8", "uint32", "float8_e4m3fn"), lax.div, (X, (1, 12))),
    "stop the gradient": Edge(
        "stop_gradient", ("float8_e8m0fnu", "float32"), lax.stop_gradient, (X,)
    ),
    "convert": Edge(
        "convert_element_type", but(SOME, KEY, "complex64"), lambda x: x.astype(jnp.int16), (X,)
    ),
    "copy": Edge("copy", FEW[:3], jnp.copy, (X,)),
    "put": Edge("device_put", FEW, jax.device_put, (X,)),
    "bitcast": Edge(
        "bitcast_convert_type",
        ("float32", "int8", "uint64", "float8_e8m0fnu"),
        lambda x: lax.bitcast_convert_type(x, jnp.uint4),
        (X,),
    ),
    "dot": Edge(
        "dot_general", first("float8_e5m2", but(EVERY, KEY, "int2")), lax.dot, (X, Y), **SUM
    ),
    "dot into float32": Edge(
        "dot_general", ("bool", *FLOAT8[:2], FLOAT8[-1]), dot_into("float32"), (X, Y), **SUM
    ),
    "dot into int8": Edge("dot_general", ("bool",), dot_into("int8"), (X, Y)),
    "dot of fractions into integers": Edge(
        "dot_general",
        ("float32",),
        lambda a, b: dot_into("int32")(a / 8, b),
        (plain(*X), plain(*Y)),
    ),
    "dot into float8": Edge(
        "dot_general", ("float32", "bfloat16"), dot_into("float8_e5m2"), (X, Y), **SUM
    ),
    "ragged dot": Edge(
        "ragged_dot_general",
        ("float32", "bfloat16", "int8", "uint32", "complex64", "bool", "float8_e5m2"),
        lax.ragged_dot,
        (X, plain(4, *Y), np.array([3, 0, 4, 0], np.int32)),
        **SUM,
    ),
    "ragged dot's sizes": Edge(
        "ragged_dot_general",
        INDICES,
        lax.ragged_dot,
        (
            finite("float32", (128, 1)),
            finite("float32", (4, 1, 3)),
            lambda dtype: np.array([100, 0, 7, 20], dtype),
        ),
        **SUM,
    ),
    "convolution": Edge(
        "conv_general_dilated",
        first("bool", (*but(SOME, KEY), "float16", "float8_e5m2")),
        conv(),
        (IMAGE, plain(*KERNEL)),
        **SUM,
    ),
    # In other types, XLA's CPU kernel skips the padding where the usual one multiplies it.
    "convolution by infinities": Edge(
        "conv_general_dilated", WIDE, conv(), (plain(*IMAGE), (3, 3, 4, 4)), **SUM
    ),
    "convolution into int32": Edge(
        "conv_general_dilated",
        ("int8", "bool"),
        conv(preferred_element_type=jnp.int32),
        (IMAGE, KERNEL),
    ),
    "convolution as in a filter's gradient": Edge(
        "conv_general_dilated",
        ("bool", "float32", "int8", "float8_e5m2"),
        conv(padding=((1, 1), (0, 0))),
        (plain(*IMAGE), plain(8, 3, 4, 1)),
        **SUM,
    ),
    "max pool": Edge(
        "reduce_window_max", first("float8_e4m3fn", POOLED), pooled(lax.max), (negative(*X),), **SUM
    ),
    "min pool": Edge(
        "reduce_window_min", first("float8_e4m3fnuz", POOLED), pooled(lax.min, 2), ((8, 16),), **SUM
    ),
    "sum pool": Edge(
        "reduce_window_sum", but(SOME, KEY, "bool", "float8_e8m0fnu"), pooled(lax.add), (X,), **SUM
    ),
    "max pool's gradient": Edge(
        "select_and_scatter_add",
        WIDE,
        gradient(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 2), "VALID")),
        ((8, 16),),
        **SUM,
    ),
    "general window": Edge("reduce_window", but(FEW, KEY), general_window, (X, ())),
    "reshape": Edge("reshape", FEW, lambda x: x.reshape(4, 2, 12), (X,)),
    "transpose": Edge("transpose", FEW, jnp.transpose, (X,)),
    "squeeze": Edge("squeeze", FEW, lambda x: lax.squeeze(x, [1]), ((8, 1, 3),)),
    "broadcast": Edge("broadcast_in_dim", FEW, lambda x: lax.broadcast(x, (4,)), ((12,),)),
    "iota": Edge("iota", first("bfloat16", NUMBERS), counting, ((),)),
    "empty": Edge(
        EMPTY,
        FEW[1:3],
        lambda keep, x: lax.select(keep, x, lax.empty(x.shape, x.dtype)),
        (np.ones(X, bool), X),
    ),
    "slice": Edge("slice", FEW, lambda x: lax.slice(x, (1, 0), (8, 12), (2, 1)), (X,)),
    "pad": Edge("pad", FEW[:3], lambda x, y: lax.pad(x, y, [(0, 0, 0), (1, -2, 1)]), (X, ())),
    "concatenate": Edge("concatenate", FEW, lambda *x: lax.concatenate(x, 1), (X, (8, 0), (8, 1))),
    "split": Edge("split", FEW, lambda x: lax.split(x, [5, 0, 7], 1), (X,)),
    "roll": Edge("roll", SOME, lambda x: jnp.roll(x, 1, 1), (X,)),
    "accumulate": Edge(
        "accumulate",
        ("float32", "int32"),
        lambda sums, terms: accumulate_p.bind(sums, terms, 1, jnp.arange(len(terms)) % 3 > 0),
        ((2, *X), X),
    ),
    "last row": Edge("slice", SOME, lambda x: x[-1], (X,)),
    "all but the first column": Edge("slice", SOME, lambda x: x[:, 1:], (X,)),
    "stack": Edge("stack", FEW, lambda *x: jnp.stack(x, 1), (X, X)),
    "unstack": Edge("unstack", FEW, jnp.unstack, ((3, 12),)),
    "tile": Edge("tile", FEW, lambda x: jnp.tile(x, (4, 4)), ((1, 3),)),
    "reverse": Edge("rev", first("int2", SOME), lambda x: lax.rev(x, (0, 1)), ((4, 12),)),
    "sum": Edge(
        "reduce_sum",
        first("float8_e5m2", NUMBERS),
        lambda x: lax.reduce_sum(x, (1,)),
        (X,),
        **SUM,
    ),
    "sum of nothing": Edge("reduce_sum", ("float32",), lambda x: x.sum(1), ((8, 0),)),
    "product": Edge(
        "reduce_prod",
        (*WIDE, "complex64", *INTEGERS),
        lambda x: lax.reduce_prod(x, (0,)),
        (X,),
        **SUM,
    ),
    "maximum": Edge(
        "reduce_max",
        first("float8_e8m0fnu", but(EVERY, KEY)),
        lambda x: lax.reduce_max(x, (0,)),
        (X,),
        **SUM,
    ),
    "minimum": Edge(
        "reduce_min",
        first("float8_e4m3fn", but(EVERY, KEY)),
        lambda x: lax.reduce_min(x, (0,)),
        (X,),
        **SUM,
    ),
    "or": Edge("reduce_or", ("bool", "int8", "uint64"), lambda x: lax.reduce_or(x, (0,)), (X,)),
    "exclusive or": Edge("reduce_xor", ("bool", "int8"), lambda x: lax.reduce_xor(x, (0,)), (X,)),
    "general reduction": Edge(
        "reduce",
        ("float32", "uint4", "float8_e8m0fnu"),
        lambda x, y: lax.reduce(x, y, lambda a, b: lax.max(b, a), (1,)),
        (X, ()),
        **SUM,
    ),
    "argmax": Edge(
        "argmax",
        first("float8_e8m0fnu", but(ORDERED, "int2")),
        lambda x: lax.argmax(x, 0, jnp.int32),
        (X,),
    ),
    "argmin": Edge(
        "argmin", but(SOME, KEY, "int2", "complex64"), lambda x: lax.argmin(x, 1, jnp.int32), (X,)
    ),
    "argmax as a narrow index": Edge(
        "argmax", INDICES, lambda x, i: lax.argmax(x, 0, i.dtype), (np.minimum(LONG, 900), ())
    ),
    "cumulative sum": Edge(
        "cumsum", ("int8", "float32", "uint4", "complex64"), lambda x: lax.cumsum(x, 1), (X,), **SUM
    ),
    "cumulative maximum": Edge("cummax", ("float32", "int8"), lambda x: lax.cummax(x, 1), (X,)),
    "top k of a long row": Edge(
        "top_k", ("float32", "bfloat16", "int8"), lambda x: lax.top_k(x, 3), (X,)
    ),
    "sort": Edge(
        "sort", but(SOME, KEY, "int2"), lambda x, y: lax.sort((x, y), 1), (X, LONG[:48].reshape(X))
    ),
    "top k": Edge(
        "top_k", ("float32", "bool", "uint32", "float8_e4m3fn"), lambda x: lax.top_k(x, 5), (X,)
    ),
    "approximate top k": Edge("approx_top_k", WIDE, lambda x: lax.approx_max_k(x, 5), (X,)),
    "FFT": Edge("fft", ("complex64", "float32", "float64"), jnp.fft.fft, (plain(*X),), **NEAR),
    "gather": Edge(
        "gather", first("float8_e8m0fnu", EVERY), lambda x, i: take(x, i, "clip"), (X, COLUMN)
    ),
    "gather that fills": Edge(
        "gather", first("float32", SOME), lambda x, i: take(x, i, "fill"), (X, COLUMN)
    ),
    "gather that fills with what the type cannot hold": Edge(
        "gather", ("uint8",), lambda x, i: take(x, i, "fill", fill_value=-1), (X, COLUMN)
    ),
    "gather far rows": Edge(
        "gather",
        INDICES,
        lambda x, i: [take(x, i, mode, fill_value=-7, **promises(mode)) for mode in MODES],
        (LONG, far),
    ),
    "scatter": Edge("scatter", SOME, lambda *x: put(lax.scatter, *x, "drop"), (X, UNIQUE, (4, 12))),
    "scatter-add": Edge(
        "scatter-add",
        first("float8_e8m0fnu", NUMBERS),
        lambda *x: put(lax.scatter_add, *x, "drop"),
        (X, COLUMN, (16, 12)),
        **SUM,
    ),
    "scatter-sub": Edge(
        "scatter-sub",
        ("uint32", "float32", "int4", "float8_e5m2"),
        lambda *x: put(lax.scatter_sub, *x, "clip"),
        (X, COLUMN, (16, 12)),
        **SUM,
    ),
    "scatter-min": Edge(
        "scatter-min",
        ("int2", "int8", "uint32", "bool", "float32"),
        lambda *x: put(lax.scatter_min, *x, "drop"),
        (X, COLUMN, (16, 12)),
        **SUM,
    ),
    "set far rows": Edge("scatter", INDICES, at_far_rows(lax.scatter), (LONG, far)),
    "add to far rows": Edge("scatter-add", INDICES, at_far_rows(lax.scatter_add), (LONG, far)),
    "dynamic slice": Edge(
        "dynamic_slice", FEW, lambda x, i: lax.dynamic_slice(x, (i, i), (3, 12)), (X, 9)
    ),
    "slice at far starts": Edge(
        "dynamic_slice",
        INDICES,
        lambda x, i: lax.dynamic_slice(x, (i[-1, 0], i[-1, 0]), (1024, 1)),
        (LONG, far),
    ),
    "update": Edge(
        "dynamic_update_slice",
        SOME,
        lambda x, u, i: lax.dynamic_update_slice(x, u, (i, i)),
        (X, (3, 5), 3),
    ),
    "update at far starts": Edge(
        "dynamic_update_slice",
        INDICES,
        lambda x, i: [
            lax.dynamic_update_slice(
                x, -x[:3, :1], (i[n, 0], i[n, 0]), allow_negative_indices=False
            )
            for n in (0, -3, -1)
        ],
        (LONG, far),
    ),
    "cholesky that fails": Edge(
        "cholesky",
        ("float32", "float64", "complex64"),
        lax.linalg.cholesky,
        (SINGULAR.astype,),
        **NEAR,
    ),
    "triangular solve": Edge(
        "triangular_solve",
        ("float32",),
        lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True),
        (POSITIVE[0, 0], plain(5, 8)),
        **NEAR,
    ),
    "sparse product": Edge(
        "bcoo_dot_general",
        ("float32", "int8"),
        lambda data, x: sparse.BCOO((data, ROWS.reshape(8, 2) % 8), shape=(8, 8)) @ x,
        (plain(8), X),
        signed_zeros=False,
    ),
    "gradient of any window": Edge(
        "select_and_scatter", ("float32",), general_unpool, (plain(4, 6), X), signed_zeros=False
    ),
    "pivots": Edge(
        "lu_pivots_to_permutation",
        ("int32",),
        lambda x: lax.linalg.lu_pivots_to_permutation(x, 5),
        ((abs(MATRICES[:, 0, 0] * 3) % 5).astype,),
    ),
    "random bits": Edge(
        "random_bits",
        ("uint8", "uint16", "uint64"),
        lambda seed, like: drawn(like)(seed),
        (np.uint32(2**32 - 1), ()),
    ),
    "seeds": Edge("random_seed", INDICES, jax.vmap(jax.random.key), ((8,),)),
    "gamma": Edge(
        "random_gamma",
        ("float32", "float64"),
        lambda seeds, a: jax.vmap(jax.random.gamma)(jax.vmap(jax.random.key)(seeds), a),
        (SEEDS, np.array([0, 1e-30, 0.5, 1, 2, 1e30, 7, 9]).astype),
        **NEAR,
    ),
}
