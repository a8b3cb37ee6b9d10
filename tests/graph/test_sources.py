"""The lines that an operation is put down to."""

import runpy

import pytest

from planner.graph import sources
from tests.helpers import shaped
from tests.transforms.running import request_of

MODEL = """def linear(x):
    return x @ x

def step(x):
    return linear(x)
"""


@pytest.mark.parametrize("folder", ["work", "site-packages"])
def test_a_helpers_caller_is_named_even_if_the_model_is_installed(folder, tmp_path):
    (file := tmp_path / folder / "model.py").parent.mkdir()
    file.write_text(MODEL)
    graph = request_of(runpy.run_path(str(file))["step"], (shaped(4, 4),)).graph(True)
    (product,) = (op for op in graph.ops if op.primitive == "dot_general")
    assert sources.lines(product) == [f"{file}:2", f"{file}:5"]
