"""`planner.attention` as a function: its results, JAX's transformations, and bad input."""

import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner import compat
from tests.helpers import abstract_mesh, assert_same, mesh_of, shaped
from tests.kernels.reference import TOLERANCE, inputs, reference, segments, with_gradients

pytestmark = pytest.mark.usefixtures("quick_compiles")

causal, expected_causal = (partial(f, is_causal=True) for f in (planner.attention, reference))
EXPECTED = jax.jit(with_gradients(expected_causal))


def compare(arrays, tolerance=1e-4, **options):
    found, expected = (
        jax.jit(with_gradients(f, **options))(*arrays) for f in (planner.attention, reference)
    )
    assert_same(found, expected, tolerance)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"key_heads": 4}, {}),
        ({"key_heads": 1, "keys": 31}, {"is_causal": True, "scale": 0.7}),
        ({}, {"local_window_size": 3, "segment_ids": segments(2, 24)}),
        ({"queries": 1, "keys": 9}, {"local_window_size": (0, 5)}),
        ({"batch": 1, "queries": 300}, {"is_causal": True, "local_window_size": (40, 7)}),
        # Some queries see no key in these two.
        ({"keys": 9}, {"local_window_size": (2, 1)}),
        ({"keys": 16}, {"segment_ids": (segments(2, 24, 4), segments(2, 16, 2))}),
    ],
)
def test_values_and_gradients_are_those_of_jax(sizes, options):
    compare(inputs(**sizes), **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types(dtype):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.jit(lambda s: causal(*inputs(dtype=dtype), scale=s)).lower(np.float32(0.5))
    compare(inputs(dtype=dtype), TOLERANCE[dtype], is_causal=True)


def test_eagerly_without_a_batch():
    arrays = [each[0] for each in inputs()]
    options = {"segment_ids": segments(1, 24)[0]}
    expected = jax.jit(with_gradients(reference, **options))(*arrays)
    assert_same(with_gradients(planner.attention, **options)(*arrays), expected)
    with jax.disable_jit():
        assert_same(planner.attention(*arrays, **options), expected[0])


def test_a_traced_scale_has_a_gradient():
    def gradient(attend):
        return jax.jit(jax.grad(lambda s: jnp.sin(attend(*inputs(), scale=s)).sum()))(0.3)

    assert_same(gradient(planner.attention), gradient(reference))


def test_no_queries_give_no_rows():
    assert planner.attention(*inputs(queries=0, keys=4)).shape == (2, 0, 4, 8)


def test_under_vmap_and_scan():
    query, key, value = inputs()

    def stepped(attend):
        def layer(x, _):
            return jax.vmap(attend, (2, None, None), 2)(x, key, value), None

        def loss(x):
            return jnp.sin(jax.lax.scan(layer, x, length=2)[0]).sum()

        return jax.jit(jax.value_and_grad(loss))(np.stack([query, 2 * query, -query], 2))

    assert_same(stepped(causal), stepped(expected_causal))


@pytest.mark.parametrize("manual", ["xy", "x"])
def test_under_shard_map_with_keys_that_all_devices_share(manual):
    arrays, heads = inputs(key_heads=1), P(None, None, "x")
    specs = {"in_specs": (heads, P(), P()), "out_specs": heads, "axis_names": set(manual)}
    mapped = jax.shard_map(causal, mesh=mesh_of(2, 2), **specs)
    found, expected = (jax.jit(with_gradients(f))(*arrays) for f in (mapped, expected_causal))
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("names", "forwards"), [((), 2), (("attention_output", "attention_statistics"), 1)]
)
def test_a_checkpoint_can_save_what_the_backward_pass_reads(names, forwards):
    layer = jax.checkpoint(causal, policy=jax.checkpoint_policies.save_only_these_names(*names))
    traced = jax.jit(with_gradients(layer)).trace(*inputs())
    jaxpr = compat.low_level(traced.jaxpr, inputs())
    counts = Counter(eqn.primitive.name for eqn in compat.equations(jaxpr))
    assert (counts["attention"], counts["attention_backward"]) == (forwards, 1)
    assert_same(traced.lower().compile()(*inputs()), EXPECTED(*inputs()))


def test_memory_grows_with_the_length_and_not_its_square():
    array = shaped(1, 16384, 2, 64)
    compiled = jax.jit(with_gradients(causal)).lower(array, array, array).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * array.size


HEADS, ROWS = P(None, None, "y"), P("x", "y")


@pytest.mark.parametrize(
    ("sizes", "specs", "explicit", "collectives"),
    [
        ((2, 2), (P("x", None, "y"),) * 2, False, {}),
        # An axis of four cuts the two key heads, and each one's group.
        ((2, 4), (HEADS, P()), False, {"all-gather": 2, "all-reduce": 1}),
        ((2, 3), (ROWS, P("x")), True, {"collective-permute": 6, "all-reduce": 1}),
    ],
)
def test_plain_jit_leaves_the_queries_where_they_are(sizes, specs, explicit, collectives):
    mesh, arrays = mesh_of(*sizes, explicit=explicit), inputs()
    placed = [jax.device_put(x, NamedSharding(mesh, specs[n > 0])) for n, x in enumerate(arrays)]
    with jax.set_mesh(mesh if explicit else None):
        compiled = jax.jit(with_gradients(causal)).lower(*placed).compile()
        found = compiled(*placed)
    assert_same(found, EXPECTED(*arrays))
    assert found[0].sharding.is_equivalent_to(placed[0].sharding, 4)
    sent = re.findall(r" (all-[a-z-]+|collective-permute|reduce-scatter)\(", compiled.as_text())
    assert Counter(sent) == collectives


def test_it_is_exported_with_no_devices_for_several_platforms():
    sharding = NamedSharding(abstract_mesh(2), P("x"))
    arrays = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in inputs()]
    exported = jax.export.export(jax.jit(causal), platforms=compat.PLATFORMS)(*arrays)
    placed = jax.device_put(inputs(), NamedSharding(mesh_of(2), P("x")))
    assert_same(exported.call(*placed), jax.jit(expected_causal)(*inputs()))


Q, K, V = inputs()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((Q[0, 0], K, V), {}, r"query has shape \(4, 8\), but must be"),
        ((Q, None, V), {}, "key must be an array, not NoneType"),
        ((Q, K.astype("float16"), V), {}, "float32, float16 and float32. Cast"),
        ([x.astype("int32") for x in (Q, K, V)], {}, "Cast all three"),
        ((Q, K, V[:, :5]), {}, "key has shape .* and value"),
        ((Q[:1], K, V), {}, "their batch must be the same"),
        ((Q[..., :4], K, V), {}, "their width must be the same"),
        ((Q[:, :, :3], K, V), {}, "3 heads, which is not a multiple of the key's 2"),
        ((Q, K, V), {"is_causal": jnp.array(True)}, "static argument"),
        ((Q, K, V), {"local_window_size": -1}, "not negative"),
        ((Q, K, V), {"local_window_size": (1, 2, 3)}, "a pair"),
        ((Q, K, V), {"local_window_size": 2.5}, "whole number"),
        ((Q, K, V), {"scale": np.ones(3)}, r"not an array of shape \(3,\)"),
        ((Q, K, V), {"scale": float("nan")}, "finite"),
        ((Q, K, V), {"segment_ids": np.zeros((2, 24))}, "must be integers"),
        ((Q, K, V), {"segment_ids": segments(2, 5)}, r"of shape \(2, 24\)"),
        ((Q[:, :5], K, V), {"segment_ids": segments(2, 5)}, "must be a pair"),
    ],
)
def test_bad_input_is_named(arrays, options, message):
    with pytest.raises(planner.PlannerError, match=f"planner.attention: .*{message}"):
        planner.attention(*arrays, **options)


def test_a_second_derivative_is_refused():
    first = jax.grad(lambda query: causal(query, K, V).sum())
    with pytest.raises(planner.PlannerError, match="first derivatives"):
        jax.make_jaxpr(jax.grad(lambda query: first(query).sum()))(Q)
