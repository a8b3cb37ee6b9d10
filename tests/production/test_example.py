"""The MaxText examples, and the manual's commands that run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import ROOT, blocks

EXAMPLE = ROOT / "examples/maxtext_llama.py"
WITHOUT_SEARCH = f"""
import runpy, warnings, planner
from planner.searching import rounds
rounds.formulate = None
warnings.simplefilter("error", planner.PlannerWarning)
plan = runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")["plan"]
assert "tpu_custom_call" in plan.lower().as_text()
"""


def test_llama_is_planned_saved_and_loaded(tmp_path):
    def printed(*command):
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return done.stdout[done.stdout.index("Plan for train_step") :]

    planned = printed(EXAMPLE)
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert (saved["hardware"]["profile"], dict(saved["mesh"])["fsdp"]) == ("tpu-v6e", 32)
    assert printed("-c", WITHOUT_SEARCH) == planned
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_the_manuals_tiny_model_trains_under_its_saved_plan_as_under_jit(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    *settings, plan, train = blocks(ROOT / "docs/maxtext.md", "sh")[-1].code.splitlines()

    def run(*commands):
        options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "timeout": 900}
        script = "\n".join([*settings, *commands])
        return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, **options)

    def losses(*commands):
        done = run(*commands)
        assert done.returncode == 0, done.stderr[-6000:]
        assert "PlannerWarning" not in done.stderr
        return list(map(float, re.findall(r"completed step.*?, loss: ([\d.]+)", done.stderr)))

    expected = losses(train.replace("tiny.json", "jit"))
    assert len(expected) == 4 and expected[-1] < 0.99 * expected[0]
    assert losses(plan, train) == pytest.approx(expected, rel=0.01)
    other = run(f"{train} max_target_length=64")
    assert other.returncode and "tiny.json" in other.stderr.partition("PlannerError")[2]
