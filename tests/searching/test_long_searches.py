"""The time limit, Ctrl-C, and progress on a terminal."""

import gc
import io
import re
import subprocess
import sys
import threading
from unittest import mock

import pytest

import planner
from benchmarks.models import llama
from planner import progress
from tests.helpers import abstract_mesh, plain


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 4), (2, 2, 2)])
def test_out_of_time_the_best_plan_so_far_comes_with_a_true_gap(shape):
    case = llama.build(llama.Config(layers=1, scan=False, checkpoint=False), abstract=True)

    def plan(**options):
        step = planner.search(case.step, abstract_mesh(*shape), profile=plain(), **options)
        return step.plan(*case.args)

    hurried, full = plan(time_limit=1e-3), plan()
    assert "stopped at time_limit" in str(hurried) or hurried.seconds == full.seconds
    assert "time_limit" not in str(full)
    assert hurried.seconds * (1 - hurried.gap) <= full.seconds * (1 + 1e-4)


def test_ctrl_c_ends_a_search_and_leaves_the_function_usable(monkeypatch):
    case = llama.build(llama.Config(layers=1, scan=False, checkpoint=False), abstract=True)
    step = planner.search(case.step, abstract_mesh(8), profile=plain())
    with monkeypatch.context() as patch:
        patch.setattr(progress.Progress, "__call__", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            step.plan(*case.args)
    assert gc.isenabled()
    assert step.plan(*case.args).gap < 0.01


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty = lambda: terminal
        self.written = threading.Event()

    def flush(self):
        if "best so far" in self.getvalue():
            self.written.set()


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only_and_is_wiped(terminal, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.0)
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
    with progress.Progress("train") as report:
        report(0.25, 0.2)
        stream.written.wait(30 if terminal else 0.3)
    if terminal:
        assert "Planning train" in stream.getvalue() and "250 ms a step" in stream.getvalue()
        assert re.search(r"a step\r {30,}\r$", stream.getvalue())
    else:
        assert stream.getvalue() == ""


def test_progress_leaves_no_thread_and_no_start_method_behind():
    code = """
import multiprocessing, threading
from planner.progress import Progress
with Progress("train"):
    pass
print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"1", b"None"]
