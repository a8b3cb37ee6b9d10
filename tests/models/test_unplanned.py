"""The models under plain `jax.jit`, so that a failure elsewhere is the planner's."""

import inspect
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks.models import MODELS, decode, llama, mlp, moe, nnx_transformer, unet

LLAMA_F32 = llama.Config(dtype="float32")
DEEPSEEK_LIKE = moe.Config(
    layers=3,
    dense_layers=1,
    shared_experts=1,
    top_k=4,
    group_size=16,
    latent=moe.LatentAttention(),
    scan=True,
    checkpoint=True,
    dtype="bfloat16",
    optimizer="adamw",
    learning_rate=1e-3,
)
DEFAULTS = {name: (module, module.Config()) for name, module in MODELS.items()}
VARIANTS = {
    "mlp-microbatches": (mlp, mlp.Config(bias=True, optimizer="adamw", microbatches=4)),
    "llama-unrolled": (llama, llama.Config(scan=False, checkpoint=False, microbatches=2)),
    "moe-dropless": (moe, moe.Config(dropless=True, scan=True, checkpoint=True)),
    "moe-deepseek": (moe, DEEPSEEK_LIKE),
    "decode-sampled": (decode, decode.Config(llama.Config(), temperature=0.8, stop_token=None)),
}
CASES = DEFAULTS | VARIANTS


def params(names, *, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def signature(tree):
    return [
        (jax.tree_util.keystr(path), leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def as_numpy(leaf):
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def run(case, steps=3):
    step = jax.jit(case.step, donate_argnums=case.donate_argnums)
    state, *rest = case.args
    history = []
    for _ in range(steps):
        state, metrics = step(state, *rest)
        history.append(metrics)
    return state, history


def losses(case):
    return [float(metrics["loss"]) for metrics in run(case)[1]]


@pytest.mark.parametrize("name", params(CASES, quick=DEFAULTS))
def test_state_comes_back_as_it_went_in(name):
    module, config = CASES[name]
    case = module.build(config, abstract=True)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(case.args))
    assert list(inspect.signature(case.step).parameters)[:2] == ["state", "batch"]
    state, _ = jax.eval_shape(case.step, *case.args)
    assert jax.tree.structure(state) == jax.tree.structure(case.args[0])
    assert signature(state) == signature(case.args[0])


@pytest.mark.parametrize("name", params(CASES, quick=["mlp"]))
def test_builds_agree_and_share_no_arrays(name):
    module, config = CASES[name]
    first, second = module.build(config).args, module.build(config).args
    abstract = module.build(config, abstract=True).args
    assert signature(first) == signature(abstract)
    assert jax.tree.structure(first) == jax.tree.structure(second) == jax.tree.structure(abstract)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(as_numpy(a), as_numpy(b))
        a.delete()
        assert not b.is_deleted()


@pytest.mark.parametrize(
    ("module", "config", "billions"),
    [
        pytest.param(llama, llama.LLAMA_8B, 8.03, id="llama-8b"),
        pytest.param(llama, llama.LLAMA_405B, 405.85, id="llama-405b"),
        pytest.param(moe, moe.DEEPSEEK_V3, 671.03, id="deepseek-v3"),
    ],
)
def test_presets_have_the_public_parameter_counts(module, config, billions):
    state, _ = module.build(config, abstract=True).args
    assert round(sum(leaf.size for leaf in jax.tree.leaves(state["params"])) / 1e9, 2) == billions


def test_adafactor_factors_the_experts():
    state, _ = moe.build(abstract=True).args
    experts = state["opt_state"][0].v_row["layers"][0]["mixture"]["experts"]
    assert experts["up"].shape == (moe.Config().experts, moe.Config().width)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("decode")])
def test_loss_falls(name):
    module, config = CASES[name]
    first, second, third = losses(module.build(config))
    assert first > second > third


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "config", "changes"),
    [
        pytest.param(mlp, mlp.Config(), {"microbatches": 4}, id="microbatches"),
        pytest.param(llama, LLAMA_F32, {"scan": False, "checkpoint": False}, id="unrolled"),
        pytest.param(moe, moe.Config(capacity_factor=4), {"dropless": True}, id="dropless"),
    ],
)
def test_equivalent_options_train_alike(module, config, changes):
    changed = losses(module.build(replace(config, **changes)))
    assert changed == pytest.approx(losses(module.build(config)), rel=1e-4)


@pytest.mark.slow
def test_a_full_expert_drops_the_later_tokens():
    config = moe.Config()
    experts = moe.init_mixture(jax.random.key(0), config)["experts"]
    x = jnp.ones((1, config.sequence, config.width))
    choices = jnp.broadcast_to(jnp.arange(2), (1, config.sequence, 2))
    y = moe.experts_with_capacity(experts, x, jnp.full(choices.shape, 0.5), choices, config)
    capacity = config.sequence * config.top_k // config.experts
    np.testing.assert_array_equal(y[0].any(axis=-1), np.arange(config.sequence) < capacity)


@pytest.mark.slow
def test_native_nnx_step_matches_the_pure_one():
    model, optimizer, batch = nnx_transformer.create()
    step = nnx.jit(nnx_transformer.train_step)
    native = [float(step(model, optimizer, batch)) for _ in range(3)]
    assert native == pytest.approx(losses(nnx_transformer.build()), rel=1e-5)
    assert model.blocks[0].dropout.rngs.count[...] > 0


@pytest.mark.slow
def test_native_equinox_step_matches_the_pure_one():
    model, opt_state, batch = unet.create()
    step = eqx.filter_jit(unet.train_step)
    native = []
    for _ in range(3):
        model, opt_state, loss = step(model, opt_state, batch)
        native.append(float(loss))
    assert native == pytest.approx(losses(unet.build()), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stop_token", [0, None])
def test_cached_decoding_matches_a_full_forward_pass(stop_token):
    config = decode.Config(stop_token=stop_token)
    case = decode.build(config)
    _, batch, weights = case.args
    state, turns = run(case)
    text = np.hstack([part for turn in turns for part in (batch["prompt"], turn["tokens"])])
    assert state["position"] == text.shape[1]
    logits = llama.forward(weights, text, config.model)
    np.testing.assert_allclose(turns[-1]["logits"], logits[:, -1], atol=1e-4)

    tokens = np.asarray(turns[-1]["tokens"])
    stopped = np.cumsum(tokens == stop_token, axis=1) > 0
    likeliest = np.asarray(logits[:, -config.new_tokens - 1 : -1].argmax(axis=-1))
    np.testing.assert_array_equal(tokens[~stopped], likeliest[~stopped])


@pytest.mark.slow
def test_decoding_ends_when_every_reply_has_stopped():
    config = decode.Config(batch=1, stop_token=None)
    _, (turn,) = run(decode.build(config), steps=1)
    stop_token = int(turn["tokens"][0, 0])
    state, (turn,) = run(decode.build(replace(config, stop_token=stop_token)), steps=1)
    assert state["position"] == config.prompt + 1
    assert (turn["tokens"] == stop_token).all()
