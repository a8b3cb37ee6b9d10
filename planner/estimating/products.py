"""How XLA's partitioner splits a matrix product whose operands and result disagree.

It settles one kind of dimension at a time, and goes on within each group of devices that is left:
batch dimensions first, then the free dimensions that an operand shares with the result, and then
the contracted ones. In FSDP the activations and the result have their rows on one axis, so that is
settled first, and the weight, which has the same axis elsewhere, is gathered.
"""

import math
from collections.abc import Iterable, Sequence

from planner.estimating.projection import ByFactor, Splitting
from planner.rules.factors import OpShardingRule, joined
from planner.sharding.specs import Axes, Sizes


def split_product(
    rule: OpShardingRule, arrays: Sequence[ByFactor], nbytes: Sequence[int], sizes: Sizes
) -> Splitting:
    """`arrays` and `nbytes` are of the left operand, the right one and the result."""
    product = _Product(rule, arrays, nbytes, sizes)
    while product.step(strict=True) or product.step(strict=False):
        pass
    product.follow_result()
    assignment = tuple(product.settled.get(f, ()) for f in range(len(rule.sizes)))
    return Splitting(assignment, product.waypoints)


_LEFT, _RIGHT, _RESULT = range(3)


class _Product:
    """The axes that are settled, and what is left of each array's sharding within a group."""

    def __init__(
        self, rule: OpShardingRule, arrays: Sequence[ByFactor], nbytes: Sequence[int], sizes: Sizes
    ) -> None:
        self.sizes, self.nbytes = sizes, nbytes
        self.arrays = [dict(each) for each in arrays]
        left, right, result = (joined(dims) for dims in (*rule.operands[:2], rule.results[0]))
        self.batch = [f for f in result if f in left and f in right]
        self.free = [[f for f in result if f not in other] for other in (right, left)]
        self.contracted = [f for f in left if f not in result]
        self.settled: ByFactor = {}
        self.waypoints: tuple[list[ByFactor], list[ByFactor]] = [], []

    def count(self, array: int, factors: Iterable[int]) -> int:
        return math.prod(self.sizes[axis] for axis in self.axes(array, factors))

    def axes(self, array: int, factors: Iterable[int]) -> Axes:
        return tuple(axis for f in factors for axis in self.arrays[array].get(f, ()))

    def local_bytes(self, array: int) -> float:
        own = self.arrays[array]
        blocks = math.prod(self.sizes[axis] for f in own for axis in self.settled.get(f, ()))
        return self.nbytes[array] / blocks / self.count(array, own)

    @property
    def devices(self) -> int:
        """In one group."""
        used = {axis for axes in self.settled.values() for axis in axes}
        return math.prod(size for axis, size in self.sizes.items() if axis not in used)

    def agree(self, first: int, second: int, factors: Iterable[int]) -> bool:
        return all(self.axes(first, [f]) == self.axes(second, [f]) for f in factors)

    def step(self, *, strict: bool) -> bool:
        """Settles some factors. If `strict`, only those whose arrays have the very same axes."""
        return (
            self.devices > 1
            and (
                self.on_batch(strict)
                or self.on_free(strict)
                or self.on_contracted(strict)
                or self.on_whole_group()
            )
        ) is True

    def on_batch(self, strict: bool) -> bool:
        count = self.count(_RESULT, self.batch)
        sides = [side for side in (_LEFT, _RIGHT) if self.count(side, self.batch) == count]
        if count == 1 or not sides:
            return False
        if self.agree(_LEFT, _RIGHT, self.batch):
            return self.settle(_LEFT, self.batch)
        for side in _LEFT, _RIGHT:
            is_whole = not self.axes(side, self.arrays[side])
            if strict and not (is_whole or self.agree(side, _RESULT, self.batch)):
                return False
        return self.settle(_RESULT, self.batch)

    def on_free(self, strict: bool) -> bool:
        counts = [(self.count(s, self.free[s]), self.count(_RESULT, self.free[s])) for s in (0, 1)]
        whole = [side for side, (own, result) in enumerate(counts) if own == result > 1]
        if whole:  # the other operand is replicated, so it had better be the smaller
            side = min(whole[::-1], key=lambda s: counts[s][0] * self.local_bytes(1 - s))
            factors = self.free[side]
        else:
            side = next((side for side, pair in enumerate(counts) if min(pair) > 1), _LEFT)
            alike = (f for f in self.free[side] if self.count(side, [f]) > 1)
            factors = [f for f in alike if self.count(side, [f]) == self.count(_RESULT, [f])]
        if not factors or (strict and not self.agree(side, _RESULT, factors)):
            return False
        self.make_room(1 - side, self.axes(_RESULT, factors))
        return self.settle(_RESULT, factors)

    def make_room(self, operand: int, taken: Axes) -> None:
        """Frees axes of an operand that lacks the factors which they are about to split."""
        array, own = self.arrays[operand], self.axes(operand, self.arrays[operand])
        if not (clashing := [axis for axis in own if axis in taken]):
            return
        settled = {axis for axes in self.settled.values() for axis in axes}
        unused = [axis for axis in self.sizes if axis not in {*own, *taken, *settled}]
        if [self.sizes[a] for a in unused[: len(clashing)]] == [self.sizes[a] for a in clashing]:
            trade = dict(zip(clashing, unused, strict=False))  # a permute, and no gather
            array |= {f: tuple(trade.get(a, a) for a in axes) for f, axes in array.items()}
        elif any(0 < len(set(axes) - set(taken)) < len(axes) for axes in array.values()):
            # No whole dimension can be gathered, so it goes to the layout that the others imply.
            implied = {f: self.axes(1 - operand, [f]) for f in self.contracted}
            implied |= {f: self.axes(_RESULT, [f]) for f in self.free[operand]}
            axes = sum(implied.values(), ())
            array |= {f: each * (len(set(axes)) == len(axes)) for f, each in implied.items()}

    def on_contracted(self, strict: bool) -> bool:
        factors = self.contracted
        if self.count(_LEFT, factors) != self.count(_RIGHT, factors):
            factors = [f for f in factors if self.count(_LEFT, [f]) == self.count(_RIGHT, [f])]
        if self.count(_LEFT, factors) == 1:
            return False
        fills = self.count(_LEFT, factors) == self.devices
        if strict and not fills and not self.agree(_LEFT, _RIGHT, factors):
            return False
        larger = _LEFT if self.local_bytes(_LEFT) > self.local_bytes(_RIGHT) else _RIGHT
        return self.settle(larger, factors)

    def on_whole_group(self) -> bool:
        """One kind of dimension has all of the group's devices, in the result or in an operand."""
        for factors in self.batch, *self.free:
            if self.count(_RESULT, factors) == self.devices:
                return self.settle(_RESULT, factors)
        if self.axes(_RESULT, self.arrays[_RESULT]):
            return False
        for side in _RIGHT, _LEFT:
            alone = not self.axes(1 - side, self.arrays[1 - side])
            larger = self.local_bytes(side) * self.devices > self.local_bytes(_RESULT)
            if alone and larger and self.count(side, self.contracted) == self.devices:
                return self.settle(side, self.contracted)
        return False

    def follow_result(self) -> None:
        """The last resort: the operands are resharded to suit the result."""
        for factor, axes in self.arrays[_RESULT].items():
            self.settled[factor] = self.settled.get(factor, ()) + axes

    def settle(self, model: int, factors: Iterable[int]) -> bool:
        """Splits `factors` as the array `model` has them, and reshards the others to match."""
        chosen = {f: self.axes(model, [f]) for f in factors}
        taken = {axis for axes in chosen.values() for axis in axes}
        for number, array in enumerate(self.arrays):
            # Where the array has the factors on other axes, those trade places with the new ones.
            old = [axis for axis in self.axes(number, chosen) if axis not in taken]
            for factor, axes in array.items():
                kept: list[str] = []
                for axis in () if factor in chosen else axes:
                    if axis not in taken:
                        kept.append(axis)
                    elif alike := [a for a in old if self.sizes[a] == self.sizes[axis]]:
                        kept.append(alike[0])
                        old.remove(alike[0])
                array[factor] = tuple(kept)
        for factor, axes in chosen.items():
            self.settled[factor] = self.settled.get(factor, ()) + axes
        for path, array in zip(self.waypoints, self.arrays, strict=False):
            path.append({f: self.settled.get(f, ()) + axes for f, axes in array.items()})
        return True
