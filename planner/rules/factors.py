"""`OpShardingRule`, which says how an operation can be split, and the builder of such rules.

As in Shardy, a rule is an einsum whose indices are called factors: a matmul is `i k, k j -> i j`.
Each dimension of each operand and result lists the factors that it is made of, major first. To
split an operation is to give mesh axes to its factors. A dimension that lists none stays whole.

A split is uneven if its number of blocks does not divide the dimension. As in XLA, each block then
has the rounded-up length, and the last ones end in padding. Under `shard_map` the padding is zeros.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import jax

from planner.graph.ir import Graph, Op, Type
from planner.graph.known import Frame
from planner.hardware.matmuls import Attention

Dim = tuple[int, ...]
"""The factors of one dimension, by number."""
Dims = tuple[Dim, ...]
Assignment = tuple[tuple[str, ...], ...]
"""The mesh axes of each factor, major first."""

WHOLE: Dim = ()


class Work(Enum):
    """How a compiler treats an operation, which decides what it costs in time and memory."""

    VIEW = auto()
    """The same buffer under another shape."""
    CHEAP = auto()
    """Moves or converts elements. Fused into any consumer that fuses, or repeated for each."""
    FUSED = auto()
    """Elementwise arithmetic. Fused when all of its consumers end up in one kernel."""
    REDUCE = auto()
    """Fuses its operands, but writes its results."""
    UPDATE = auto()
    """Writes part of its first operand, in place."""
    HEAVY = auto()
    """A kernel of its own."""


class Exchange(NamedTuple):
    """A collective inside an operation, over `axes`, of `size` elements."""

    kind: str
    axes: tuple[str, ...]
    size: int
    dtype: Any
    trips: int = 1
    beside: bool = False
    """Whether it can run beside the operation's own compute."""


class Kernel(NamedTuple):
    """The costs of a kernel that the compiler cannot see into, before it is split."""

    traffic: float | None = None
    """The bytes that it reads and writes, if not each operand and result once."""
    workspace: int = 0
    """The bytes that it holds while it runs, beside those."""
    dtype: Any = None
    """The type that it multiplies in, if not its first operand's."""
    attention: Attention | None = None
    """Set for fused attention, which runs at a rate of its own. The rule's FLOPs are then those of
    the scores that are not masked: two products in the forward pass, and five in the backward."""


@dataclass(frozen=True, eq=False)
class Body:
    """The code inside an operation, whose time and memory are the operation's."""

    graph: Graph
    rules: "tuple[OpShardingRule, ...]"
    op_factors: tuple[Dim, ...]
    """`op_factors[index]` are the outer rule's factors that split the body's operation."""
    value_factors: tuple[Dim, ...]
    """The same for each of the body's values."""

    @property
    def flops(self) -> float:
        pairs = zip(self.graph.ops, self.rules, strict=True)
        return sum(rule.flops * self.graph.runs[op.scope] for op, rule in pairs)


class Site(NamedTuple):
    """Where a call stands in its program, for a rule that needs more than types and parameters."""

    frame: Frame
    op: Op
    rules_in: "Callable[[Frame], tuple[OpShardingRule, ...]]"
    """Gives the rule of each operation of a body."""


class Call(NamedTuple):
    """What a rule is given: one use of a primitive."""

    name: str
    operands: tuple[Type, ...]
    results: tuple[Type, ...]
    params: Mapping[str, Any]
    site: Site


@dataclass(frozen=True)
class Split:
    """An assignment of mesh axes to a rule's factors, with the `sizes` of those axes."""

    assignment: Assignment
    sizes: Mapping[str, int]

    def axes(self, *dims: Dim) -> tuple[str, ...]:
        """The mesh axes on some dimensions."""
        return tuple(axis for dim in dims for factor in dim for axis in self.assignment[factor])

    def count(self, *dims: Dim) -> int:
        """Into how many blocks they cut those dimensions."""
        return math.prod(self.sizes[axis] for axis in self.axes(*dims))

    def shape(self, shape: Sequence[int], dims: Dims) -> tuple[int, ...]:
        """The shape of one device's block, with any padding."""
        return tuple(-(-size // self.count(dim)) for size, dim in zip(shape, dims, strict=True))

    def index(self, *dims: Dim) -> Any:
        """Under `shard_map`, which of the blocks this device has."""
        axes = self.axes(*dims)
        return jax.lax.axis_index(axes) if axes else 0


Bind = Callable[..., list[Any]]
"""Binds the primitive to arrays, with keywords that replace its parameters."""


@dataclass(frozen=True, eq=False)
class OpShardingRule:
    """How one operation can be split, what it costs, and how a device runs its block of it."""

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    sizes: tuple[int, ...]
    """The number of blocks along a factor must divide its size, unless it can be padded."""
    work: Work = Work.HEAVY
    flops: float = 0.0
    reduction_factors: tuple[int, ...] = ()
    """Factors whose splitting leaves a partial sum in each result that lacks them."""
    linear: tuple[int, ...] = ()
    """Operands that may all be partial sums, making the result one."""
    untouched: tuple[int, ...] = ()
    """Operands of which only a small part is read."""
    overwrites: bool = False
    """Whether a `HEAVY` kernel works in its first operand's buffer."""
    local: Callable[..., Sequence[Any]] | None = None
    """`local(split, bind, *blocks)` computes one device's results under `shard_map`. Rules have
    it where XLA would not split the operation, or would move more data than it needs to."""
    local_for: tuple[int, ...] | None = None
    """The factors whose splitting calls for `local`, if not all."""
    always_local: bool = False
    """Whether `local` runs even if nothing is split, on a mesh of several devices."""
    paddable: tuple[int, ...] | None = None
    """The factors that `local` can split unevenly. By default those that all results have, if
    `local` is `on_blocks`; all, if the whole operation is left to XLA; and otherwise none."""
    sliding: tuple[int, ...] = ()
    """Factors whose dimensions may differ in length, since `local` fetches the rows it needs.
    It must not rely on what their padding holds."""
    chained: bool = True
    """Whether a dimension's minor factor splits only once its major one is used up. If not, `local`
    must cope with the blocks that their axes cut together, and `exchanges` refuse the rest."""
    exchanges: Callable[[Split], Iterable[Exchange] | None] | None = None
    """Gives the collectives that a split needs, or `None` if that split cannot be done."""
    fixed: tuple[tuple[str, ...] | None, ...] | None = None
    """The axes that the user has chosen for each factor, or `None` for one left open."""
    kernel: Kernel | None = None
    body: Body | None = None
    """If there is a `kernel` too, that gives the time, and the body only gives the memory."""
    seconds: float = 0.0
    """Time that no split shortens, such as a round trip to the host."""
    doubt: str = ""
    """Why its price may be far off, and the fix. A warning puts this after its name and line."""

    @property
    def multiplies(self) -> bool:
        """Whether it has FLOPs and is compiled by XLA, as a matmul is, so may fuse its operands."""
        return bool(self.flops) and self.kernel is None and self.body is None

    def runs_locally(self, split: Split) -> bool:
        factors = range(len(self.sizes)) if self.local_for is None else self.local_for
        is_split = any(split.assignment[factor] for factor in factors)
        return self.local is not None and (is_split or (self.always_local and bool(split.sizes)))


class Factors:
    """Builds a rule: make its factors with `new` and `each`, then give them to arrays with `rule`.

    Given a `call`, `rule` needs only the leading arrays and dimensions, and the rest stay whole.
    """

    def __init__(self, call: Call | None = None) -> None:
        self.call = call
        self.sizes: list[int] = []

    def new(self, size: int) -> Dim:
        """A dimension made of one new factor, or a whole one if `size` cannot be split."""
        if size <= 1:
            return WHOLE
        self.sizes.append(int(size))
        return (len(self.sizes) - 1,)

    def all(self) -> tuple[int, ...]:
        """The factors that have been made so far."""
        return tuple(range(len(self.sizes)))

    def each(self, shape: Sequence[int], whole: Iterable[int] = ()) -> Dims:
        """A new factor for each dimension but those in `whole`."""
        skip = set(whole)
        return tuple(WHOLE if d in skip else self.new(size) for d, size in enumerate(shape))

    def rule(
        self,
        operands: Iterable[Sequence[Dim]],
        results: Iterable[Sequence[Dim]],
        summed: Iterable[Dim] = (),
        **traits: Any,
    ) -> OpShardingRule:
        """The rule with these arrays, whose reduction factors are those of `summed`."""
        ins, outs = (tuple(tuple(dims) for dims in side) for side in (operands, results))
        if self.call:
            ins, outs = _fitted(ins, self.call.operands), _fitted(outs, self.call.results)
        used = {factor for dims in ins + outs for factor in joined(dims)}
        # A factor that no array has cannot be split.
        sizes = tuple(size if factor in used else 1 for factor, size in enumerate(self.sizes))
        return OpShardingRule(ins, outs, sizes, reduction_factors=joined(summed), **traits)


def _fitted(given: tuple[Dims, ...], types: Sequence[Type]) -> tuple[Dims, ...]:
    """Dimensions for each of `types`: those `given`, cut to its rank or filled with whole ones."""
    pairs = zip(given + ((),) * len(types), types, strict=False)
    return tuple((dims + (WHOLE,) * len(each.shape))[: len(each.shape)] for dims, each in pairs)


def joined(dims: Iterable[Dim]) -> tuple[int, ...]:
    """The factors of some dimensions."""
    return tuple(factor for dim in dims for factor in dim)


def replicated(call: Call, **traits: Any) -> OpShardingRule:
    """The rule with no factors: every device runs the whole operation."""
    return Factors(call).rule([], [], **traits)


def aligned(
    call: Call, whole: Iterable[int] = (), arrays: int | None = None, **traits: Any
) -> OpShardingRule:
    """The rule whose arrays are all split like the first operand, whose dimensions `whole` are not.

    If `arrays` is given, only that many operands take part. The others are replicated.
    """
    factors = Factors(call)
    dims = factors.each(call.operands[0].shape, whole)
    return factors.rule([dims] * len(call.operands[:arrays]), [dims] * len(call.results), **traits)


def on_blocks(split: Split, bind: Bind, *blocks: Any) -> list[Any]:
    """The `local` of a primitive whose parameters do not depend on the sizes that are split."""
    return bind(*blocks)
