"""The report's charts of time, of memory, and of what runs when."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from planner import text
from planner.analysis.roles import Role
from planner.report.facts import IDLE, WAITING, Lane, Moment, Stretch, Summary
from planner.report.markup import tag

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 560, 250, 62, 18, 24
_BARS = 9
"""The most that the chart of time shows until it is unfolded."""
_TO_SCALE = 3
"""A limit of more times the peak than this would flatten the chart, so it is drawn lower."""
_DOING = {"forward": "forward", "recomputed forward": "again", "backward": "backward"}
_DOING |= {WAITING: "waiting", IDLE: "idle", "transfer": "transfer"}
"""The timeline's CSS classes."""


def time(plan: Summary) -> Markup:
    """A bar for each phase of compute, and for each kind of collective on its axes."""
    parts = [(phase, seconds, "compute", "") for phase, seconds in plan.compute.items()]
    parts += [
        (x.label, x.seconds, "traffic", text.traffic(x.nbytes, x.trips)) for x in plan.traffic
    ]
    longest = max((seconds for _, seconds, _, _ in parts), default=0.0) or 1.0
    rows = [
        tag(
            "tr",
            tag("th", label, scope="row"),
            tag(
                "td",
                tag("div", class_=kind, style=f"width:{max(seconds, 0) / longest:.1%}"),
                class_="bar",
            ),
            tag("td", text.seconds(seconds), class_="number"),
            tag("td", text.share(seconds, plan.seconds), class_="number faint"),
            title=amount or None,
        )
        for label, seconds, kind, amount in parts
    ]
    if len(rows) <= _BARS + 1:
        return tag("table", tag("tbody", *rows), id="time")
    rest = sum(seconds for _, seconds, _, _ in parts[_BARS:])
    fold = tag("details", tag("summary", f"{len(rows) - _BARS} more, {text.seconds(rest)} in all"))
    shown = tag("tbody", *rows[:_BARS], tag("tr", tag("td", fold, colspan=4)))
    return tag("table", shown, tag("tbody", *rows[_BARS:]), id="time")


def memory(plan: Summary, moments: Sequence[Moment]) -> Markup:
    """What one device holds, in program order, stacked by role."""
    totals = [sum(moment.memory.values()) for moment in moments]
    peak = max([*totals, 1])
    far = plan.memory_limit > _TO_SCALE * peak
    top = 1.3 * peak if far else max(peak, plan.memory_limit)

    def x(position: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT) * position / max(len(moments), 1):.1f}"

    def y(nbytes: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (1 - nbytes / top):.1f}"

    def level(nbytes: float, kind: str) -> Markup:
        return tag("line", x1=_LEFT, x2=_WIDTH, y1=y(nbytes), y2=y(nbytes), class_=kind)

    def edge(heights: Sequence[int]) -> list[str]:
        return [f"{x(n + side)},{y(each)}" for n, each in enumerate(heights) for side in (0, 1)]

    parts = []
    step = 2 ** max(0, math.ceil(math.log2(top / 5)))
    for nbytes in range(0, int(peak if far else top) + 1, step):
        label = tag("text", text.size(nbytes), x=_LEFT - 6, y=y(nbytes), class_="tick")
        parts += [level(nbytes, "grid"), label]
    roles = [each for each in Role if any(each in moment.memory for moment in moments)]
    below = [0] * len(moments)
    for role in roles:
        above = [low + m.memory.get(role, 0) for low, m in zip(below, moments, strict=True)]
        points = " ".join(edge(above) + edge(below)[::-1])
        parts.append(tag("polygon", tag("title", role), points=points, class_=_colour(role)))
        below = above
    parts += [level(min(plan.memory_limit, top), "limit")]
    limit = f"limit {text.size(plan.memory_limit)}" + ", not to scale" * far
    parts.append(tag("text", limit, x=_WIDTH, y=y(min(plan.memory_limit, top)), class_="limit"))
    if totals:
        at = totals.index(max(totals)) + 0.5
        parts.append(tag("circle", tag("title", "the peak"), cx=x(at), cy=y(max(totals)), r=3.5))

    start = 0
    for phase, run in itertools.groupby(moment.phase for moment in moments):
        count = len(list(run))
        if phase != "compute" and count * (_WIDTH - _LEFT) > 6 * len(phase) * len(moments):
            parts.append(tag("path", d=f"M{x(start)} {y(0)}v6", class_="axis"))
            parts.append(tag("text", phase, x=x(start + count / 2), y=_HEIGHT - 6, class_="phase"))
        start += count

    described = f"Memory over the step: {text.size(plan.peak_bytes)} at its peak, {limit}"
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    keys = [
        tag(
            "li",
            tag("i", class_=_colour(each)),
            f"{each} ",
            tag("b", text.size(plan.memory.get(each, 0))),
        )
        for each in roles
        if max(moment.memory.get(each, 0) for moment in moments) > peak / 200
    ]
    return tag(
        "div",
        tag("svg", *parts, viewBox=box, role="img", aria_label=described, id="memory"),
        tag("ul", tag("li", "At the peak:"), *keys, class_="legend"),
    )


def timeline(stretches: Sequence[Stretch]) -> Markup:
    """A row for each stage's compute and for each link, filled as far as it is busy."""
    rows, kinds = [], dict[str, None]()
    for what, seconds, lanes in stretches:
        title = f"{text.printable(text.short(what))}, {text.seconds(seconds)}"
        rows.append(tag("h3", title))
        for lane in lanes:
            rows += [tag("span", text.printable(lane.name)), _lane(lane)]
            kinds |= {kind: None for kind, shares in lane.shares.items() if shares.any()}
    keys = (tag("li", tag("i", class_=_DOING.get(each, "plain")), each) for each in kinds)
    return tag("div", tag("div", *rows, class_="lanes"), tag("ul", *keys, class_="legend"))


def _lane(lane: Lane) -> Markup:
    count = len(next(iter(lane.shares.values())))
    below, paths = np.full(count, 100.0), []
    for kind, shares in lane.shares.items():
        above = below - 100 * shares
        ends = zip(below.round().astype(int), above.round().astype(int), strict=True)
        bars, start = [], 0
        for (low, high), run in itertools.groupby(ends):
            width = len(list(run))
            bars += [f"M{start} {low}V{high}h{width}V{low}z"] * int(low > high)
            start += width
        paths.append(
            tag("path", tag("title", kind), d="".join(bars), class_=_DOING.get(kind, "plain"))
        )
        below = above
    shares = ", ".join(f"{x} {each.mean():.0%}" for x, each in lane.shares.items() if each.any())
    box = {"viewBox": f"0 0 {count} 100", "preserveAspectRatio": "none"}
    return tag(
        "svg", *paths, **box, role="img", aria_label=f"{text.printable(lane.name)}: {shares}"
    )


def _colour(role: Role) -> str:
    return role.name.lower()
