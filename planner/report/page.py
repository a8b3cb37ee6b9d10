"""The page that `plan.report` writes. It loads nothing from anywhere."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources

from markupsafe import Markup

from planner import text
from planner.analysis.roles import Role
from planner.report import charts, explanation, folding, words
from planner.report.facts import Details, Stretch, Summary, Tensor
from planner.report.markup import tag

_COLLECTIVES = 15


@dataclass(frozen=True, repr=False)
class Page:
    _html: str

    def __repr__(self) -> str:
        return "<a plan's report>"

    def _repr_html_(self) -> str:
        """In a frame, so that neither page's styles and scripts reach the other."""
        style = "width:100%;height:900px;border:0"
        return tag("iframe", srcdoc=self._html, sandbox="allow-scripts", style=style, title="Plan")


def render(plan: Summary, details: Details, stretches: Sequence[Stretch]) -> Page:
    """One HTML file, whose policy lets it run its own script and nothing else."""
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    title = f"Plan for {text.printable(plan.name)}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(style)),
    )
    about = f"Mesh {plan.mesh}; {plan.hardware}. Figures are predicted, for one step on one device."
    pipeline = [tag("p", f"Pipeline: {words.pipeline(plan)}.")] if plan.stages else []
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p", about, class_="faint")),
        *(tag("p", tag("strong", text.printable(line))) for line in plan.repeated_work),
        _overview(plan),
        tag(
            "div",
            _section("Time", charts.time(plan)),
            _section(
                "Memory over the step, in program order", charts.memory(plan, details.moments)
            ),
            class_="pair",
        ),
        *[_section("Timeline", *pipeline, charts.timeline(stretches), id="timeline")]
        * bool(stretches),
        _tensors(plan, details),
        *_explained(plan, details),
        tag("script", Markup(script)),
    )
    page = f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
    return Page(page.encode(errors="backslashreplace").decode())


def _section(title: str, *content: Markup, id: str | None = None) -> Markup:
    return tag("section", tag("h2", title), *content, id=id)


def _table(heads: Sequence[str], rows: Iterable[Markup], **attributes: object) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", each) for each in heads)))
    return tag("div", tag("table", head, tag("tbody", *rows), class_="list"), **attributes)


def _row(*cells: str, **attributes: object) -> Markup:
    return tag("tr", *(tag("td", *_breakable(cell)) for cell in cells), **attributes)


def _breakable(cell: str) -> list[str]:
    """A path may wrap after each of its keys."""
    first, *keys = text.printable(cell).split("/")
    return [first, *(part for key in keys for part in ("/", tag("wbr"), key))]


def _overview(plan: Summary) -> Markup:
    def card(label: str, figure: str, detail: str) -> Markup:
        return tag("section", tag("h2", label), tag("strong", figure), tag("p", detail))

    exposed = text.share(plan.communication_seconds, plan.seconds)
    full = f"{text.share(plan.peak_bytes, plan.memory_limit)} of {text.size(plan.memory_limit)}"
    gap = "unknown" if plan.gap is None else f"{plan.gap:.2%}"
    step = text.seconds(plan.seconds), f"{exposed} communication"
    if plan.share_of_peak and plan.flops:
        step = step[0], f"{step[1]}, {text.share(plan.share_of_peak, 1)} of the chip's peak"
    if plan.unpriced:
        step = "unknown", f"{step[0]} is priced, but {words.unpriced(plan.unpriced)}"
    third = "Gap", gap, "at most, to the best"
    if plan.is_estimate:
        third = "Estimate", "jax.jit", "nothing was searched"
        full += f": it {words.overflow(plan)}" * (not plan.fits)
    axes = [
        tag("tr", tag("th", f"{axis.name}={axis.size}"), tag("td", words.sentence(axis)))
        for axis in plan.listed_axes
    ]
    return tag(
        "div",
        card("Step", *step),
        card("Peak memory", text.size(plan.peak_bytes), full),
        card(*third),
        _section(words.title(plan.axes), tag("table", tag("tbody", *axes)), id="axes"),
        class_="cards",
    )


def _tensors(plan: Summary, details: Details) -> Markup:
    drawn = {axis.name: axis.size for axis in plan.listed_axes}
    idle = {axis.name for axis in plan.axes} - set(drawn)

    def row(group: Sequence[Tensor]) -> Markup:
        tensor = folding.merged(group)
        dims = [[axis for axis in axes if axis not in idle] for axes in tensor.dims]
        return _row(
            folding.counted(tensor.name, len(group)),
            tensor.type,
            tensor.spec,
            text.size(tensor.nbytes),
            tabindex=0,
            title=tensor.role,
            data_names="\n".join(dict.fromkeys(each.name for each in group)),
            data_layout=json.dumps([tensor.shape, dims]),
        )

    ranks = {role: rank for rank, role in enumerate(Role)}
    outer = folding.alike(sorted([*plan.arguments, *plan.results], key=lambda x: ranks[x.role]))
    groups = [
        *sorted(outer, key=folding.nbytes, reverse=True),
        *sorted(folding.alike(details.at_peak), key=folding.nbytes, reverse=True),
    ]
    hint = "Search: words, or a glob such as */embed"
    listed = _section(
        "Tensors: arguments, results, and what else is held at the peak",
        tag("input", type="search", id="search", placeholder=hint, aria_label=hint),
        _table(("Name", "Type", "Spec", "A device"), map(row, groups), id="tensors"),
        tag("p", id="count", class_="faint", aria_live="polite"),
    )
    mesh = json.dumps(list(drawn.items()))
    picture = tag(
        "div", tag("noscript", "This picture needs JavaScript."), id="picture", data_mesh=mesh
    )
    return tag("div", listed, _section("On the devices", picture), class_="pair wide")


def _explained(plan: Summary, details: Details) -> list[Markup]:
    sent = [
        _row(*explanation.cells(each), text.short(each.source), title=each.source)
        for each in details.sent[:_COLLECTIVES]
    ]
    replicated = [
        _row(text.size(x.nbytes), folding.counted(x.name, count), x.spec, ", ".join(axes), reason)
        for x, count, axes, reason in details.replicated
    ]
    repeated = [
        _row(
            text.seconds(seconds), folding.counted(text.short(what), count), ", ".join(axes), reason
        )
        for what, count, axes, seconds, reason in details.repeated
    ]
    prices = tag("p", explanation.PRICES, class_="faint")
    tables = [
        (words.CHOICES, ("Choice", "Of", "Price"), [_row(*each.row) for each in plan.choices]),
        ("Costliest collectives", ("Exposed", "Collective", "Size", "Of", "At"), sent),
        ("Large tensors left replicated", ("A device", "Name", "Spec", "Over", "Why"), replicated),
        ("Work that several devices repeat", ("Time", "Operation", "Over", "Why"), repeated),
    ]
    found = [
        _section(title, _table(heads, rows, class_="scrolls"), prices)
        if "Why" in heads
        else _section(title, _table(heads, rows, class_="scrolls" + " sent" * ("Exposed" in heads)))
        for title, heads, rows in tables
        if rows
    ]
    lists = {"Choice of mesh": plan.mesh_choice, "Notes": plan.notes}
    return found + [
        _section(title, tag("ul", *(tag("li", line) for line in lines)))
        for title, lines in lists.items()
        if lines
    ]
