"""Folds arrays that are alike into one row, under a glob that matches them all."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from planner.report.facts import Tensor

_TOKEN = re.compile(r"\d+|[^\W\d]+|.", re.DOTALL)
_NUMBER = re.compile(r"(?<![:\d])\d+")
"""Any but a source line's."""


def unnumbered(name: str) -> str:
    return _NUMBER.sub("*", name)


def pattern(names: Sequence[str]) -> str:
    """The names, with a star where they differ."""
    split = [_TOKEN.findall(name) for name in dict.fromkeys(names)]
    if len({unnumbered(name) for name in names}) == 1:
        return "".join(c[0] if len(set(c)) == 1 else "*" for c in zip(*split, strict=True))
    forms: dict[str, list[str]] = defaultdict(list)
    for name in names:
        forms[unnumbered(name)].append(name)
    split = [_TOKEN.findall(pattern(each)) for each in forms.values()]
    start = _common(split)
    end = _common([tokens[len(start) :][::-1] for tokens in split])[::-1]
    return "".join([*start, "*", *end])


def _common(lists: Sequence[list[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, columns)]


def alike(tensors: Sequence[Tensor], *, across: bool = False) -> list[list[Tensor]]:
    """Groups of one type and layout whose names differ in numbers alone, as layers' do. `across`
    also joins those whose paths only end alike, as a weight's and its moments' do."""
    names = [unnumbered(tensor.name) for tensor in tensors]
    stems = _stems({name for name in names if across and " " not in name})
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for name, tensor in zip(names, tensors, strict=True):
        groups[stems.get(name, name), tensor.type, tensor.dims].append(tensor)
    return list(groups.values())


def _stems(paths: set[str]) -> dict[str, str]:
    """Each path's longest ending that another has too, and that is more than numbers."""
    endings = {
        path: [
            end for n in range(path.count("/") + 1) if (end := path.split("/", n)[-1]).strip("*/")
        ]
        for path in paths
    }
    counts = Counter(itertools.chain(*endings.values()))
    return {path: next((x for x in ends if counts[x] > 1), path) for path, ends in endings.items()}


def nbytes(group: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in group)


def merged(group: Sequence[Tensor]) -> Tensor:
    """One tensor with a name for all of the group, and the bytes of all."""
    return group[0]._replace(name=pattern([each.name for each in group]), nbytes=nbytes(group))


def counted(name: str, count: int) -> str:
    return f"{name} (x{count})" if count > 1 else name


def fitted(tensors: Sequence[Tensor], rows: int) -> tuple[list[list[Tensor]], list[Tensor]]:
    """At most `rows` groups, folded no further than need be, and the smallest, which are left.
    Each argument's largest is among the groups."""
    for groups in [[each] for each in tensors], alike(tensors), alike(tensors, across=True):
        if len(groups) <= rows:
            return groups, []
    ranked = sorted(range(len(groups)), key=lambda number: -nbytes(groups[number]))
    largest = {groups[number][0].name.partition("/")[0]: number for number in reversed(ranked)}
    ranked.sort(key=lambda number: number not in largest.values())
    rest = [tensor for number in ranked[rows - 1 :] for tensor in groups[number]]
    return [groups[number] for number in sorted(ranked[: rows - 1])], rest
