"""The benchmark of published runs, on made-up rows."""

import pytest

from benchmarks.runs import fitting, ranking
from benchmarks.runs.pricing import price
from benchmarks.runs.rows import Run

COLUMNS = """id set framework jax kind group hardware devices slices network model layers d_model
d_ff gated_mlp heads kv_heads head_dim vocab tied_embeddings experts experts_per_token expert_d_ff
seq_len_tokens global_batch_seqs microbatch_seqs accumulation_steps dtype remat offload attention dp
fsdp zero_stage tp sequence_parallel cp ep pp step_seconds config_basis notes"""
LAYERS, WIDTH, HIDDEN, VOCABULARY, LENGTH, BATCH = 2, 1024, 4096, 2048, 512, 32


def run(**cells):
    sizes = {"layers": LAYERS, "d_model": WIDTH, "d_ff": HIDDEN, "vocab": VOCABULARY, "heads": 8}
    sizes |= {"seq_len_tokens": LENGTH, "global_batch_seqs": BATCH, "gated_mlp": 1, "kv_heads": 8}
    usual = {"jax": 1, "kind": "train", "hardware": "tpu-v5e", "devices": 8, "fsdp": 8}
    usual |= {"dtype": "bf16", "remat": "none", "tied_embeddings": 0, "step_seconds": 1}
    given = dict.fromkeys(COLUMNS.split(), "") | sizes | usual | cells
    return Run({name: str(value) for name, value in given.items()})


def products(priced):
    workload = priced.plan._data.schedule.workload
    pairs = zip(workload.graph.ops, workload.program.rules, strict=True)
    return sum(r.flops * workload.graph.runs[op.scope] for op, r in pairs if r.multiplies)


@pytest.mark.parametrize(
    "cells",
    [{}, {"jax": 0, "hardware": "a100", "fsdp": 1, "dp": 4, "tp": 2, "accumulation_steps": 2}],
)
def test_a_step_has_six_flops_for_each_weight_and_token(cells):
    weights = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * HIDDEN) + WIDTH * VOCABULARY
    assert products(price(run(**cells))) == 6 * weights * BATCH * LENGTH


@pytest.mark.slow
@pytest.mark.parametrize(
    "cells",
    [
        {"remat": "full", "dtype": "int8"},
        {"remat": "custom", "offload": "decoder_layer_input query_proj", "fsdp": 2, "cp": 4},
        {"experts": 4, "experts_per_token": 2, "expert_d_ff": 512},
        {"experts": 4, "experts_per_token": 2, "expert_d_ff": 512, "notes": "capacity_factor=1.25"},
        {"kind": "decode", "fsdp": 1, "tp": 8},
    ],
)
def test_pricing_again_under_the_same_constants_gives_the_same(cells):
    priced = price(run(**cells))
    assert priced.fits and priced.seconds({}) == pytest.approx(priced.plan.seconds)
    assert priced.seconds({"extra.matmul_slowdown": 3}) > priced.plan.seconds


@pytest.mark.slow
def test_a_fit_follows_the_timings_and_leaves_a_model_out():
    priors = {name: prior.value for name, prior in fitting.PRIORS["tpu"].items()}

    def timed(model, slowdown):
        seconds = price(run()).seconds(priors | {"extra.matmul_slowdown": slowdown})
        return price(run(model=model, set=model, step_seconds=seconds))

    runs = [timed("a", 1.3), timed("b", 1.3), timed("c", 3.0)]
    constants, held_out = fitting.fit(runs)
    assert constants["extra.matmul_slowdown"] == pytest.approx(1.3, rel=0.05)
    assert held_out[runs[2]] == pytest.approx(runs[0].run.seconds, rel=0.03)


def test_a_group_needs_five_layouts_and_a_tie_counts_against_us():
    runs = [run(group="g", tp=n, step_seconds=n) for n in (1, 2, 3, 4, 4)]
    assert ranking.groups_of([*runs, run(group="g", tp=5, pp=2)]) == []
    (group,) = ranking.groups_of(
        [*runs, run(group="g", tp=5), run(group="g", tp=4, step_seconds=3)]
    )
    assert sorted(each.seconds for each in group) == [1, 1, 2, 3, 3]
    assert ranking.ranked([1, 2, 4], [3, 3, 5]).regret == 1
    assert ranking.ranked([1, 2, 4], [1, 5, 6]) == pytest.approx((1, 0))
