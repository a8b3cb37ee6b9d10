"""`plan.report`, as a file and in a real browser."""

import os
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner import DataParallel, Pin, text
from tests.helpers import mesh_of, shaped
from tests.report.steps import arguments, planned
from tests.searching import test_pipelining

NAMES = ["<script>document.title='run'</script>", '"><img src=x onerror=alert(1)>', "&lt;\ud800"]
OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def awkward():
    def total(a):
        return sum(each.sum() for each in a.values())

    total.__name__ = "</title><script>"
    return planned(Pin("a", P()), fn=total, args=[dict.fromkeys(NAMES, shaped(8, 8))])


def test_the_file_refers_to_nothing_and_escapes_names(tmp_path):
    awkward().report(path := tmp_path / "plan.html")
    page = path.read_text()
    assert page.count("<script") == 1 and "<img" not in page
    assert re.findall(r"https?://[^\"\s]*", page) == ["http://www.w3.org/2000/svg"]


def test_a_report_that_cannot_be_written_says_so(tmp_path):
    with pytest.raises(planner.PlannerError, match=r"report .*missing.* cannot be written"):
        planned().report(tmp_path / "missing" / "plan.html")
    assert not list(tmp_path.iterdir())


def test_the_chart_of_memory_reaches_the_peak():
    plan = planned(DataParallel("b"), args=arguments(layers=12))
    moments = plan._reader.details.moments
    assert len(moments) < len(plan._reader.graph.ops)
    assert max(sum(each.memory.values()) for each in moments) == plan.peak_bytes
    assert [moments[n].phase for n in (len(moments) // 5, -1)] == ["forward", "update and the rest"]


def test_the_timeline_adds_up_to_the_plans_figures():
    plan = planned(DataParallel("b", zero=3))
    whole = plan._reader.lanes.stretches()[0]
    work, *links = (lane.shares for lane in whole.lanes)
    waiting = work.pop("waiting for a transfer").mean()
    assert whole.seconds == pytest.approx(plan.seconds) and links
    assert 0 < waiting == pytest.approx(plan.communication_seconds / plan.seconds, abs=0.01)
    assert sum(each.mean() for each in work.values()) == pytest.approx(1 - waiting)


def test_the_timeline_has_each_stage_idle_in_its_turn():
    plan = test_pipelining.plan(test_pipelining.FAST, constraints=[planner.Pipeline("x", 4)])
    whole, trip = plan._reader.lanes.stretches()
    idle = [lane.shares["idle stage"] for lane in whole.lanes[:4]]
    assert [each.mean() for each in idle] == pytest.approx([3 / 7] * 4, abs=0.01)
    assert [round(each[5]) for each in idle] == [0, 1, 1, 1] == [round(each[-5]) for each in idle]
    assert "One trip of the loop" in trip.what and "stage 3" in plan._repr_html_()


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=OFF_THE_NETWORK)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which must then log nothing and ask for nothing but itself."""
    page, events, path = browser.new_page(), [], tmp_path / "plan.html"
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda each: events.append(each))
    page.on("request", lambda each: each.url == path.as_uri() or events.append(each))

    def show(plan, *, notebook=False):
        made = plan.report(path)
        if notebook:
            path.write_text(f"<title>book</title>{made._repr_html_()}{plan._repr_html_()}")
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert not events


def names(page):
    return page.locator("#tensors tbody tr:visible td:first-child").all_inner_texts()


@pytest.mark.slow
def test_time_and_memory_are_drawn_to_scale(show):
    peak = planned(DataParallel("b", 1)).peak_bytes
    plan = planned(DataParallel("b", 1), memory_limit=2 * peak)
    page = show(plan)
    assert text.seconds(plan.seconds) in page.inner_text(".cards")
    assert "data parallel" in page.inner_text("#axes")
    assert "all_gather over x" in page.inner_text("#time")
    forward, backward = (page.locator(".bar div").nth(n).bounding_box()["width"] for n in (0, 1))
    assert forward / backward == pytest.approx(4 / 7, rel=0.03)

    limit, floor = (float(page.get_attribute(f"line.{x}", "y1")) for x in ("limit", "grid"))
    height = floor - float(page.get_attribute("#memory circle", "cy"))
    assert height / (floor - limit) == pytest.approx(plan.peak_bytes / (2 * peak), rel=0.01)

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.slow
def test_the_least_collectives_are_folded_away(show):
    specs = [P(axes) for axes in ("x", "y", "z", ("x", "y"), ("x", "z"), ("y", "z"))]
    args = [shaped(64 * n, 64) for n in range(1, 13)]
    plan = planned(
        fn=lambda *a: [*(x.sum(0) for x in a[:6]), *(jnp.sin(x) for x in a[6:])],
        args=args,
        mesh=mesh_of(2, 2, 2),
        in_shardings=tuple(specs * 2),
        out_shardings=P(),
    )
    page, summary = show(plan), plan._reader.summary
    assert page.locator(".bar:visible").count() == 9
    page.click("#time summary")
    assert page.locator(".bar:visible").count() == 1 + len(summary.traffic)


@pytest.mark.slow
def test_search_finds_words_globs_and_one_layer_of_many(show):
    page = show(planned(DataParallel("b"), args=arguments(layers=12)))
    everything = names(page)
    for query, found in [
        ("a/v/11/q", ["a/v/*/q (x12)"]),
        ("*/v/*/p", ["a/v/*/p (x12)"]),
        ("OPTIMIZER [32,", ["a/v/*/p (x12)"]),
        ("(.*+[", []),
        ("", everything),
    ]:
        page.fill("#search", query)
        assert names(page) == found
    assert page.inner_text("#picture h3") == "a/v/*/p (x12)"


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P(), P("y"), P(None, ("z", "x")), P("z", "x", "y")])
def test_the_picture_agrees_with_jax(show, spec):
    mesh, shape = mesh_of(2, 2, 2), (4, 8, 6)
    args = shaped(64, 64), shaped(*shape)
    page = show(planned(Pin("b", spec), fn=lambda a, b: a + b.sum(), args=args, mesh=mesh))
    page.locator("#tensors").get_by_role("cell", name="b", exact=True).click()
    held = NamedSharding(mesh, spec).devices_indices_map(shape)
    blocks = len({str(index) for index in held.values()})
    assert page.locator("#blocks rect").count() == blocks
    for number, ((x, y, z), device) in enumerate(np.ndenumerate(mesh.devices)):
        page.locator("#devices rect").nth(number).hover()
        index = ", ".join(":" if s.start is None else f"{s.start}:{s.stop}" for s in held[device])
        assert page.inner_text("#pointed") == f"Device (x={x}, y={y}, z={z}) holds [{index}]"
        assert page.get_attribute("#blocks rect:not(.dim)", "data-says") == f"Block [{index}]"
        assert page.locator("#devices rect:not(.dim)").count() == 8 // blocks


@pytest.mark.slow
def test_the_picture_leaves_out_many_axes_of_size_one(show):
    mesh = AbstractMesh((1, 4, 1, 1), ("stage", "x", "context", "expert"))
    page = show(
        planned(Pin("a", P(("stage", "x"))), fn=lambda a: -a, args=[shaped(8, 8)], mesh=mesh)
    )
    assert page.locator("#blocks rect").count() == 4
    page.locator("#devices rect").nth(1).hover()
    assert page.inner_text("#pointed") == "Device (x=1) holds [2:4, :]"
    assert "context" not in page.inner_text("#picture")


@pytest.mark.slow
def test_names_stay_text(show):
    page = show(awkward())
    page.fill("#search", "<script>")
    assert names(page)[0] == page.inner_text("#picture h3") == f"a/{NAMES[0]}"
    assert page.title() == page.inner_text("h1") == "Plan for </title><script>"
    assert page.locator("script").count() == 1 and not page.locator("img").count()


@pytest.mark.slow
def test_two_reports_work_side_by_side_in_a_notebook(show):
    page = show(awkward(), notebook=True)
    first, second = (page.frame_locator("iframe").nth(n) for n in range(2))
    first.locator("#search").fill("<img")
    assert names(first)[0] == f"a/{NAMES[1]}" and len(names(second)) > len(names(first))
    assert page.title() == "book"
