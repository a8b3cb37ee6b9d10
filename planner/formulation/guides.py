"""Narrows a round's candidates to those that earlier answers, or a relaxed problem's, point to."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from planner.rules.factors import Assignment
from planner.sharding.candidates import Domain, candidates
from planner.sharding.outlines import Codes, Outline, outline_of
from planner.sharding.specs import Axes, Sizes, ways

_MIXED = 0.8
"""The weight of bundles that put a counted axis with another, which then cannot go its own way."""


@dataclass(frozen=True, eq=False)
class Guide:
    """It goes by a node's factors, and not by its number, so it serves other variants too."""

    sizes: Sizes
    bundles: tuple[Axes, ...]
    codes: Codes = field(default_factory=dict)
    outlines: Mapping[tuple[int, ...], Collection[Outline]] = field(default_factory=dict)
    """By the sizes of some factors: the outlines that their splits may have."""
    palette: Mapping[Domain, Sequence[Assignment]] = field(default_factory=dict)
    """The only candidates of the nodes that have these domains."""

    def candidates(self, domain: Domain) -> Sequence[Assignment]:
        """Its palette; or else those that have a wanted outline; or else all."""
        if domain in self.palette:
            return self.palette[domain]
        every, wanted = (
            candidates(domain, self.sizes, self.bundles),
            self.outlines.get(domain.sizes, ()),
        )
        return [x for x in every if outline_of(x, self.codes) in wanted] or every

    def widened(self, domains: Sequence[Domain], assignments: Sequence[Assignment]) -> "Guide":
        """One that also allows the outlines which an answer gives these nodes."""
        outlines = defaultdict(set, {sizes: set(each) for sizes, each in self.outlines.items()})
        for domain, assignment in set(zip(domains, assignments, strict=True)):
            outlines[domain.sizes].add(outline_of(assignment, self.codes))
        return replace(self, outlines=dict(outlines))

    def narrowed(self, domains: Sequence[Domain], assignments: Sequence[Assignment]) -> "Guide":
        """One that allows nodes like these nothing but what an answer gives any of them."""
        palette = defaultdict(list)
        for domain, assignment in dict.fromkeys(zip(domains, assignments, strict=True)):
            palette[domain].append(assignment)
        return replace(self, palette=dict(palette))


def three_bundles(sizes: Sizes, codes: Codes, uses: Mapping[Outline, float]) -> tuple[Axes, ...]:
    """Some that can make nearly all of these outlines, by their weights. If any can that keep the
    counted axes apart from the rest, they go first."""

    def made(bundles: tuple[Axes, ...]) -> float:
        placed = candidates(Domain((ways(tuple(sizes), sizes),) * 3), sizes, bundles)
        possible = {_pattern(outline_of(each, codes)) for each in placed}
        mixes = any(0 < len(set(each) - set(codes)) < len(each) for each in bundles)
        weight = sum(x for each, x in uses.items() if _pattern(each) in possible)
        return weight * (_MIXED if mixes else 1)

    return max(_partitions(tuple(sizes), 3), key=made)


def _pattern(outline: Outline) -> Outline:
    return tuple(sorted(blocks for blocks in outline if blocks > 1))


def _partitions(axes: Axes, count: int) -> Iterator[tuple[Axes, ...]]:
    """The ways to put axes in `count` bundles. The first keep neighbours together."""
    if len(axes) == count or count == 1:
        yield tuple((axis,) for axis in axes) if count > 1 else (axes,)
        return
    yield from ((*rest, axes[-1:]) for rest in _partitions(axes[:-1], count - 1))
    for rest in _partitions(axes[:-1], count):
        for n in reversed(range(count)):
            yield (*rest[:n], rest[n] + axes[-1:], *rest[n + 1 :])
