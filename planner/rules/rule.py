"""`Rule`: how a user describes an operation of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from planner.errors import PlannerError
from planner.graph.ir import Type
from planner.rules.einsum import WHOLE, Dim, Einsum, Factors, joined, on_blocks

_EXAMPLE = 'Write it like "b i k, k j -> b i j", with spaces between the names'


@dataclass(frozen=True)
class Rule:
    """An einsum that says how an operation may be split: `Rule("b i k, k j -> b i j")`.

    Each name is a dimension, and `...` stands for any leading ones. The operation must give the
    right block of its results when it is run on matching blocks of its operands. A name that a
    result lacks is summed over. Names in `whole` are never split.
    """

    equation: str
    whole: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.equation, str) or self.equation.count("->") != 1:
            raise PlannerError(f"The rule {self.equation!r} needs one '->'. {_EXAMPLE}.")
        if not isinstance(self.whole, str):
            raise PlannerError(f'`whole` is a string of names, like "s d", not {self.whole!r}.')
        operands, results = self._terms()
        for term in operands + results:
            for position, name in enumerate(term):
                if not (name.isidentifier() or (name == "..." and position == 0)):
                    raise PlannerError(
                        f"{name!r} in the rule {self.equation!r} is not a name, nor a leading "
                        f"'...'. {_EXAMPLE}."
                    )
                if term.count(name) > 1 and name not in self._whole():
                    raise PlannerError(
                        f"{name!r} names two dimensions of one array in the rule "
                        f"{self.equation!r}, so it cannot be split. Add it to `whole`."
                    )
        names = {name for term in operands + results for name in term}
        if unknown := sorted(self._whole() - names):
            raise PlannerError(
                f"`whole` names {unknown[0]!r}, which the rule {self.equation!r} does not have. "
                "Separate the names with spaces."
            )

    def _terms(self) -> tuple[list[list[str]], list[list[str]]]:
        operands, results = self.equation.split("->")
        return [t.split() for t in operands.split(",")], [t.split() for t in results.split(",")]

    def _whole(self) -> set[str]:
        return set(self.whole.replace(",", " ").split())


def transposed(rule: Rule, operands: Sequence[int], results: Sequence[int]) -> Rule:
    """The rule from all operands, and the cotangents of `results`, to those of `operands`."""
    ins, outs = ([" ".join(term) for term in side] for side in rule._terms())
    given = ins + [outs[index] for index in results]
    equation = f"{', '.join(given)} -> {', '.join(ins[index] for index in operands)}"
    present = rule._whole() & set(equation.replace(",", " ").split())
    return Rule(equation, " ".join(sorted(present)))


def einsum_of(
    rule: Rule, what: str, operands: Sequence[Type], results: Sequence[Type], batch: int = 0
) -> Einsum:
    """`rule` at these shapes, each of which has `batch` more leading dimensions than it says."""
    factors = Factors()
    sizes: dict[str, int] = {}
    dims: dict[str, Dim] = {}
    sides = []
    for role, terms, types in zip(
        ("operand", "result"), rule._terms(), (operands, results), strict=True
    ):
        if len(terms) != len(types):
            raise PlannerError(
                f"The rule {rule.equation!r} has {len(terms)} {role}s, but {what} has "
                f"{len(types)}. Give one term for each array; a scalar's is empty."
            )
        side = []
        for index, (term, each) in enumerate(zip(terms, types, strict=True)):
            spare = len(each.shape) - batch - len(term) + 1
            if term[:1] == ["..."]:
                term = [f"...{n}" for n in range(spare, 0, -1)] + term[1:]
            term = [f"#{n}" for n in range(batch)] + term
            if len(term) != len(each.shape):
                raise PlannerError(
                    f"The rule {rule.equation!r} gives {role} {index} of {what} "
                    f"{len(term) - batch} dimensions, but its shape is {each.shape[batch:]}. "
                    f"{_EXAMPLE}."
                )
            for name, size in zip(term, each.shape, strict=True):
                stays = name.rstrip("0123456789") == "..." and "..." in rule._whole()
                stays = stays or name in rule._whole()
                if sizes.setdefault(name, size) != size and not stays:
                    raise PlannerError(
                        f"In the rule {rule.equation!r}, {name!r} is {sizes[name]} in one array "
                        f"of {what} and {size} in {role} {index}. Give them different names."
                    )
                if name not in dims:
                    # Every device would fill a dimension that only results have in the same way.
                    dims[name] = WHOLE if stays or role == "result" else factors.new(size)
            side.append([dims[name] for name in term])
        sides.append(side)
    flops = 2.0 * math.prod(sizes.values())
    return factors.rule(*sides, flops=flops, summed=joined(dims.values()), local=on_blocks)
