"""MaxText and Tunix train in their own loops, with only their `jit` replaced, as they do under it.

Each run is a process of its own, since both change JAX's settings.
"""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.docs.pages import ROOT

STEPS = 4
TINY = {
    "run_name": "tiny",
    "steps": STEPS,
    "dataset_type": "synthetic",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "enable_tensorboard": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "attention": "dot_product",
    "dtype": "float32",
    "learning_rate": 1e-2,
    "per_device_batch_size": 1,
    "max_target_length": 32,
    "vocab_size": 256,
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_decoder_layers": 4,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
}
MODELS = {
    # With less than one example a device, MaxText trims the batch dict inside the step.
    "dense": {"per_device_batch_size": 0.5, "ici_tensor_parallelism": 2},
    "mixture": {
        "decoder_block": "mixtral",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "base_moe_mlp_dim": 128,
        "ici_expert_parallelism": 2,
        "megablox": False,
        "sparse_matmul": False,
    },
}
HOWS = {"dense": ("free", "forced", "staged"), "mixture": ("search", "staged")}


def run(program, *arguments):
    command = [sys.executable, "-m", f"tests.production.{program}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.parametrize("model", MODELS)
def test_maxtext(model, tmp_path):
    def metrics(how, kind):
        file = tmp_path / f"{how}.jsonl"
        settings = TINY | MODELS[model] | {"base_output_directory": tmp_path, "metrics_file": file}
        printed = run("train_maxtext", how, *(f"{key}={value}" for key, value in settings.items()))
        assert f"steps: {kind}" in printed
        rows = map(json.loads, file.read_text().splitlines())
        return np.array([(row["learning/loss"], row["learning/grad_norm"]) for row in rows])

    expected = metrics("jit", "PjitFunction")
    assert len(expected) == STEPS and expected[-1, 0] < 0.99 * expected[0, 0]
    for how in HOWS[model]:
        np.testing.assert_allclose(metrics(how, "Planned"), expected, rtol=1e-3, err_msg=how)


def test_tunix_lora(tmp_path):
    run("train_tunix", tmp_path / "found.npz")
    found = np.load(tmp_path / "found.npz")
    losses = found["jit_losses"]
    assert len(losses) > 2 and losses[-1] < 0.99 * losses[0] and len(found["jit_eval_losses"])
    assert found["search_split"]
    for name in ("losses", "eval_losses", "weights"):
        np.testing.assert_allclose(found[f"search_{name}"], found[f"jit_{name}"], atol=1e-4)
