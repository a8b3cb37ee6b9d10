"""`explain` and `DoesNotFit` point to `planner.attention` where score matrices fill the memory."""

import inspect

import jax
import jax.numpy as jnp
import pytest

import planner
from tests.helpers import abstract_mesh, plain, shaped


def by_hand(x):
    scores = jnp.einsum("btnh,bsnh->bnts", x, x)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores / 8), x)


def by_jax(x):
    return jax.nn.dot_product_attention(x, x[:, :, :2], x[:, :, :2], is_causal=True)


def in_a_shard_map(x):
    return jax.shard_map(by_hand, in_specs=jax.P("x"), out_specs=jax.P("x"))(x)


def plan(layer, length=2048, *, trained=True, **options):
    def loss(x):
        return jnp.sin(jax.lax.scan(lambda x, _: (layer(x), None), x, length=3)[0]).sum()

    step = planner.search(
        jax.grad(loss) if trained else layer, abstract_mesh(2), profile=plain(), **options
    )
    return step.plan(shaped(2, length, 4, 64))


def line(function):
    return f"test_scores.py:{inspect.getsourcelines(function)[1] + 1}"


@pytest.mark.parametrize(
    ("layer", "trained", "source"),
    [(by_hand, True, by_hand), (by_jax, True, by_jax), (in_a_shard_map, False, by_hand)],
)
def test_explain_names_the_line(layer, trained, source):
    lines = plan(layer, trained=trained).explain().splitlines()
    (advice,) = (each for each in lines if "planner.attention" in each)
    assert line(source) in advice


def test_does_not_fit_names_it_and_the_advice_works():
    with pytest.raises(planner.DoesNotFit, match=rf"scores, from .*{line(by_hand)}.*planner\.att"):
        plan(by_hand, memory_limit="48MiB")
    fused = plan(lambda x: planner.attention(x, x, x), memory_limit="48MiB")
    assert "planner.attention gives" not in fused.explain()


def logits(x):
    return x * jax.nn.logsumexp(x @ jnp.ones((64, 4096)), -1, keepdims=True)


def feed_forward(x):
    return jax.nn.elu(x @ jnp.ones((64, 1024))) @ jnp.ones((1024, 64))


@pytest.mark.parametrize(("layer", "length"), [(by_hand, 16), (logits, 2048), (feed_forward, 2048)])
def test_other_large_arrays_and_small_scores_get_no_advice(layer, length):
    assert "planner.attention" not in plan(layer, length).explain()
