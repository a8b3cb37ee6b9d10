"""The MaxText example plans and saves without devices, and another process loads what it saved."""

import json
import subprocess
import sys

from tests.docs.pages import ROOT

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
