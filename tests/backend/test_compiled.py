import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.xla_warnings import capture_warnings
from planner import PlannerError
from planner.backend import groups
from planner.backend.compiled import parse_collectives, read_collectives, read_peak
from planner.backend.hlo import Module

MESH = Mesh(np.array(jax.devices())[[3, 1, 4, 0, 5, 2, 7, 6]].reshape(2, 4), ("x", "y"))
BLOCK = 8 * 16 * 4


def compiled(body):
    spec = P("x", "y")
    mapped = jax.shard_map(body, mesh=MESH, in_specs=spec, out_specs=spec, check_vma=False)
    x = jax.ShapeDtypeStruct((16, 64), jnp.float32, sharding=NamedSharding(MESH, spec))
    return jax.jit(mapped).lower(x).compile()


def read(body):
    return [(c.kind, c.axes, c.bytes, c.trips) for c in read_collectives(compiled(body), MESH)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda v: lax.psum(v, ("y", "x")), ("all_reduce", ("x", "y"), BLOCK)),
        (lambda v: lax.all_gather(v, "y", tiled=True), ("all_gather", ("y",), 4 * BLOCK)),
        (lambda v: lax.psum_scatter(v, "x", tiled=True), ("reduce_scatter", ("x",), BLOCK)),
        (lambda v: lax.all_to_all(v, "y", 0, 1, tiled=True), ("all_to_all", ("y",), BLOCK)),
        (lambda v: lax.ppermute(v, "x", [(0, 1)]), ("permute", ("x",), BLOCK)),
        (lambda v: lax.psum(v, "x") * lax.psum(v * v, "x"), ("all_reduce", ("x",), 2 * BLOCK)),
    ],
)
def test_each_kind_with_its_axes_and_bytes(body, expected):
    assert read(body) == [(*expected, 1)]


def test_trips_multiply_and_only_the_dearest_branch_counts():
    def inner(_, v):
        cheap, dear = lambda: v + lax.psum(v[0], "y"), lambda: lax.psum(v, "x")
        return lax.cond(v[0, 0] > 0, cheap, dear)

    found = read(lambda v: lax.fori_loop(0, 3, lambda _, v: lax.fori_loop(0, 5, inner, v), v))
    assert found == [("all_reduce", ("x",), BLOCK, 15)]


def test_the_source_line():
    def body(v):
        return lax.psum(v, "x")

    (found,) = read_collectives(compiled(body), MESH)
    assert found.source == f"{__file__}:{body.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{{0,4},{1,5}}, dimensions={0}", [[0, 4], [1, 5]]),
        ("[2,4]<=[8], x", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("[4,2]<=[2,4]T(1,0)", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("mesh['x'=2,'y'=4] {'x'}", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("mesh['x'=2,'y'=4] {'y':(2)2}", [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("mesh['x'=2,'y'=4] {'x','y':(1)2}", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {'b'}", [[3, 1], [2, 0]]),
    ],
)
def test_every_form_of_replica_groups(text, expected):
    assert groups.parse(text) == expected


def test_text_that_cannot_be_read_is_not_taken_for_no_collectives():
    with pytest.raises(PlannerError, match="Cannot read the device groups"):
        groups.parse("torus[2,4]")
    with pytest.raises(PlannerError, match="not HLO text"):
        parse_collectives("module @jit_f", MESH)


LOOP = """
%test (p: (s32[], f32[4])) -> pred[] {
  %p = (s32[]{:T(128)}, f32[4]{0}) parameter(0)
  %i = s32[]{:T(128)} get-tuple-element(%p), index=0
  %limit = s32[]{:T(128)} constant(11)
  ROOT %lt = pred[]{:T(512)} compare(%i, %limit), direction=LT
}

%body (q: (s32[], f32[4])) -> (s32[], f32[4]) {
  %q = (s32[]{:T(128)}, f32[4]{0}) parameter(0)
  %j = s32[] get-tuple-element(%q), index=0
  %v = f32[4]{0} get-tuple-element(%q), index=1
  %step = s32[] constant(2)
  %next = s32[] OPERATION(%j, %step)
  %start = (f32[4]{0}, f32[16]{0}) all-gather-start(%v), replica_groups=[2,4]<=[8], dimensions={0}
  %done = f32[16]{0} all-gather-done(%start)
  ROOT %out = (s32[], f32[4]{0}) tuple(%next, %v)
}

ENTRY %main (x: f32[4]) -> (s32[], f32[4]) {
  %x = f32[4]{0} parameter(0)
  %one = s32[] constant(1)
  %copy = s32[] copy(%one)
  %init = (s32[], f32[4]{0}) tuple(%copy, %x)
  ROOT %while = (s32[], f32[4]{0}) while(%init), condition=%test, body=%body
}
"""


@pytest.mark.parametrize(("operation", "trips"), [("add", 5), ("multiply", 1)])
def test_a_loop_without_a_known_trip_count_is_read_from_its_counter(operation, trips):
    (found,) = parse_collectives(LOOP.replace("OPERATION", operation), MESH)
    assert (found.kind, found.axes, found.bytes, found.trips) == ("all_gather", ("y",), 64, trips)


def test_a_donated_argument_counts_once_in_the_peak():
    x = jax.ShapeDtypeStruct((1024,), jnp.float32)
    assert read_peak(jax.jit(jnp.negative).lower(x).compile()) == 8192
    assert read_peak(jax.jit(jnp.negative, donate_argnums=0).lower(x).compile()) == 4096


def test_an_involuntary_rematerialization_is_caught_and_still_shown(capfd):
    mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("x", "y"))
    before, after = (NamedSharding(mesh, s) for s in (P("y", None, "x"), P(None, ("x", "y"))))
    x = jax.ShapeDtypeStruct((16, 16, 16), jnp.float32, sharding=before)
    with capture_warnings() as found:
        os.write(2, b"something else\n")
        jax.jit(lambda x: 2 * x, out_shardings=after).lower(x).compile()
    print("afterwards", file=sys.stderr)
    assert len(found) == 1
    shown = capfd.readouterr().err
    assert all(text in shown for text in (found[0], "something else", "afterwards"))


def test_a_loop_whose_count_is_only_in_its_fusions():
    """The GPU compiler drops its note of the count when it peels a trip off an outer loop."""
    module = Module("""
%less (p: s32[]) -> pred[] {
  %p = s32[] parameter(0)
  %three = s32[] constant(3)
  ROOT %c = pred[] compare(%p, %three), direction=LT
}
%next (p: s32[]) -> s32[] {
  %p = s32[] parameter(0)
  %one = s32[] constant(1)
  ROOT %a = s32[] add(%p, %one)
}
%test (t: (s32[])) -> pred[] {
  %t = (s32[]) parameter(0)
  %i = s32[] get-tuple-element(%t), index=0
  ROOT %f = pred[] fusion(%i), kind=kLoop, calls=%less
}
%body (t: (s32[])) -> (s32[]) {
  %t = (s32[]) parameter(0)
  %i = s32[] get-tuple-element(%t), index=0
  %f = s32[] fusion(%i), kind=kLoop, calls=%next
  ROOT %r = (s32[]) tuple(%f)
}
ENTRY %main () -> (s32[]) {
  %zero = s32[] constant(0)
  %t = (s32[]) tuple(%zero)
  ROOT %w = (s32[]) while(%t), condition=%test, body=%body
}""")
    main = module.computations[module.entry]
    assert module.trips(main, main.root) == 3
