import random
import re

import pytest

from planner import PlannerError
from planner.profiling.timings import Ranks
from tests.profiling.samples import SIZES, log

TESTS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "permute",
}
INFO = "box0:25:86 [0] NCCL INFO Connected all rings"


def check(found, kind="all_reduce", ranks=(16, 8), sizes=SIZES):
    assert [(t.kind, t.group, t.nbytes) for t in found.collectives] == [
        (kind, Ranks(*ranks), size) for size in sizes
    ]
    expected = [20e-6 + size / 1e11 for size in sizes]
    assert [t.seconds for t in found.collectives] == pytest.approx(expected, rel=1e-3)


def test_five_named_tests_in_one_file(read):
    found = read("\n".join(log(test) for test in TESTS))
    assert [t.kind for t in found.collectives[:: len(SIZES)]] == list(TESTS.values())
    assert not found.warnings


@pytest.mark.parametrize(
    ("test", "columns"),
    [
        *((test, "redop root") for test in TESTS),
        ("all_gather", ""),
        ("all_reduce", "redop"),
        ("alltoall", "redop"),
    ],
)
def test_a_test_without_a_name_is_known_by_its_columns(read, test, columns):
    found = read(log(test, named=False, columns=columns))
    check(found, TESTS[test])
    assert f"those of {TESTS[test]}" in found.warnings[0]


@pytest.mark.parametrize("test", ["all_reduce", "all_gather"])
def test_ranks_that_are_not_listed_are_worked_out(read, test):
    text = log(test, 32, listed=False)
    found = read(text, host_size=8)
    check(found, test, (32, 8))
    assert "4 hosts of 8" in found.warnings[0]
    check(read(text, hosts=8), test, (32, 4))
    with pytest.raises(PlannerError, match="among 16 ranks"):
        read(text, devices=16, hosts=2)


def test_what_cannot_be_worked_out_is_asked_for(read):
    pair = log(ranks=2, named=False).replace("  0\n", "  N/A\n").replace("  0 ", "  N/A ")
    pair = pair.replace("Group  N/A", "Group 0").replace("Rank  N/A", "Rank 0")
    pair = re.sub(r"(?m)^ +N/A +N/A .*\n", "", pair)
    with pytest.raises(PlannerError, match="--collective all_reduce or --collective permute"):
        read(pair)
    check(read(pair, collective="all_reduce"), ranks=(2, 1))
    with pytest.raises(PlannerError, match="is no all_gather"):
        read(pair, collective="all_gather")
    with pytest.raises(PlannerError, match="--hosts"):
        read(log(ranks=4, listed=False), host_size=8)
    with pytest.raises(PlannerError, match="--devices"):
        read(log(ranks=1024, listed=False), host_size=8)


@pytest.mark.parametrize("prefix", ["[1,0]<stdout>:", " 0: ", "    ", "2025-01-02T03:04:05.6Z "])
def test_prefixes_and_chatter(read, prefix):
    text = log().replace("\n        4096", f"\n{INFO}\n...\n        4096")
    text = text.replace("-1     20.16", f"-1{INFO}\n{INFO}\n     20.16")
    assert text.count(INFO) == 3
    check(read("".join(prefix + line for line in text.splitlines(True))))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_on_windows(read, encoding):
    text = "Our run\n\n" + re.sub(r"(\d)\.(\d)", r"\1,\2", log().upper())
    check(read(text.replace("\n", "\r\n").encode(encoding)))


def test_a_log_cut_anywhere_gives_its_complete_rows_and_a_warning(read):
    text = log(ranks=4)
    whole = read(text).collectives
    for cut in random.Random(0).sample(range(text.index("# Using"), text.index("# Out")), 150):
        found = read(text[:cut])
        assert "truncated" in found.warnings[0]
        assert found.collectives == whole[: len(found.collectives)]
        assert len(found.collectives) >= text[:cut].count("  0\n") - 1


def test_a_crash_does_not_cost_the_next_test(read):
    crashed = log().partition("       65536")[0] + "       65536  16384  float  sum  -1\nSegfault\n"
    found = read(crashed + log("all_gather"))
    assert len(found.collectives) == 3 + len(SIZES)
    assert re.search("truncated in line 26.*3 complete rows", found.warnings[0])


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("-20.16", "time must be a positive number"),
        ("nan", "time must be a positive number"),
        ("", "a figure is missing"),
        ("2016", "but algbw is"),
    ],
)
def test_a_bad_figure_is_refused_with_its_line(read, new, message):
    with pytest.raises(PlannerError, match=rf"t\.txt, line 25: .*{message}"):
        read(log().replace("20.16", new, 1))


def test_what_no_plan_uses_is_left_out(read):
    for text in (log("broadcast"), log("broadcast", named=False, columns="root")):
        found = read(text + log())
        check(found)
        assert "broadcast" in found.warnings[0]
