"""The benchmark of estimates, on one small case."""

import contextlib

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from benchmarks.estimates.__main__ import groups, line
from benchmarks.estimates.case import Case, Step
from benchmarks.estimates.rows import measure
from tests.helpers import mesh_of, shaped


def test_a_case_is_compiled_once_and_judged(tmp_path, compiles):
    args, options = (shaped(512, 256), shaped(256, 256)), {"in_shardings": (P("x"), P("x"))}
    step = Step(jnp.dot, args, mesh_of(8), options)
    case = Case("cpu", "product", "FSDP", lambda: contextlib.nullcontext(step))
    row, again = measure(case, tmp_path), measure(case, tmp_path)
    assert (len(compiles), row[:5]) == (1, again[:5])
    assert row.sent == row.compiled_sent == 4 * 256**2
    assert [missed for _, missed in groups([row])] == [False]
    assert [missed for _, missed in groups([row._replace(peak=int(1.1 * row.peak))])] == [True]
    assert line(row._replace(sent=2 * row.sent)).endswith("MISS")
