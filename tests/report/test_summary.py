"""`print(plan)`."""

import dataclasses
import fnmatch

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import decode, llama, moe, recommender, resnet, unet
from planner import BatchOn, DataParallel, Pin
from planner.analysis.roles import Role
from planner.report import folding
from tests.helpers import EAGER, abstract_mesh, shaped
from tests.report.steps import arguments, axes, forward, planned, section

MEGATRON = Pin("*/p", P(None, "y")), Pin("*/q", P("y"))


@pytest.mark.parametrize(
    ("zero", "words"),
    [
        (0, "weights replicated"),
        (1, "weights replicated; optimizer state split (ZeRO)"),
        (3, "weights split and gathered for use (FSDP)"),
    ],
)
def test_the_stages_of_zero_are_told_apart(zero, words):
    assert axes(planned(DataParallel("b", zero))) == {"x=4": f"data parallel; {words}"}


def test_each_axis_has_its_own_words():
    assert axes(planned(BatchOn("b", "x"), *MEGATRON, mesh=abstract_mesh(2, 4, 1))) == {
        "x=2": "data parallel; weights replicated",
        "y=4": "tensor parallel",
        "z=1": "unused",
    }


def test_many_axes_of_size_one_are_only_counted(tmp_path):
    mesh = jax.sharding.AbstractMesh((1, 4, 1, 1), ("stage", "x", "context", "expert"))
    plan = planned(DataParallel("b"), mesh=mesh)
    assert list(axes(plan)) == ["x=4"] and "(x=4, and 3 axes of size 1)" in str(plan)
    plan.report(tmp_path / "plan.html")
    assert "stage=1" not in plan.diff(plan) + (tmp_path / "plan.html").read_text()


def test_weights_are_known_without_a_gradient_and_on_either_side():
    def flipped(b, p, q):
        return q @ jnp.tanh(p @ b)

    args = shaped(32, 64), shaped(128, 32), shaped(32, 128)
    data = planned(fn=flipped, args=args, in_shardings=(P(None, "x"), P(), P()))
    assert axes(data)["x=4"] == "data parallel; weights replicated"
    tensor = planned(fn=flipped, args=args, in_shardings=(P(), P("x"), P(None, "x")))
    assert axes(tensor)["x=4"] == "tensor parallel"


def test_a_program_without_weights_claims_no_kind_of_parallelism():
    def attend(q, k, v):
        return jnp.einsum("bst,btd->bsd", jax.nn.softmax(jnp.einsum("bsd,btd->bst", q, k)), v)

    assert axes(planned(fn=attend, args=[shaped(8, 16, 16)] * 3)) == {"x=4": "splits the work"}
    assert axes(planned(fn=jnp.sin, args=[shaped(64, 64)])) == {"x=4": "splits the work"}
    assert axes(planned(fn=jnp.sin, args=[shaped(63, 63)])) == {"x=4": "repeats the work"}


def test_memory_is_told_by_purpose_and_time_by_phase():
    plan = planned(DataParallel("b", 1), donate_argnums=0)
    summary = plan._reader.summary
    weights = 2 * 2 * 32 * 128 * 4
    assert summary.memory[Role.WEIGHTS] == weights
    assert summary.memory[Role.OPTIMIZER] == weights // 4
    assert sum(summary.memory.values()) == plan.peak_bytes
    # Four products forward. Backward, each has two, but for the input's gradient.
    product = 2 * 64 * 32 * 128 / 4 / 1e9
    assert summary.compute["forward"] == pytest.approx(4 * product, rel=0.01)
    assert summary.compute["backward"] == pytest.approx(7 * product, rel=0.01)
    assert sum(each.seconds for each in summary.traffic) == pytest.approx(
        plan.communication_seconds
    )
    assert any(line.startswith("all_gather over x") for line in section(str(plan), "Time"))


@pytest.mark.slow
def test_a_mask_that_leaves_the_loop_is_no_gradient():
    plan = of_model(llama, llama.Config(sequence=256), DataParallel("batch"))
    moments = [each for each in plan._reader.details.moments if each.phase == "forward"]
    assert moments and not any(Role.GRADIENTS in each.memory for each in moments)


def test_only_the_dearest_branch_counts():
    def either(a, b, flag):
        return jax.lax.cond(flag, lambda: forward(a, b), lambda: forward(a[:1], b))

    plan = planned(fn=either, args=(arguments()[0]["u"], shaped(64, 32), shaped(dtype=bool)))
    assert sum(plan._reader.compute[n] > 0 for n in plan._reader.roles.usage.products) == 4


def test_layers_and_moments_fold_into_patterns_that_can_be_pinned():
    plan = planned(DataParallel("b"), args=arguments(layers=12))
    assert section(str(plan), "Arguments") == [
        "a/u/*/p (x12) float32[32, 128] P() 192 KiB",
        "a/u/*/q (x12) float32[128, 32] P() 192 KiB",
        "a/v/*/p (x12) float32[32, 128] P() 192 KiB",
        "a/v/*/q (x12) float32[128, 32] P() 192 KiB",
        "b float32[64, 32] P('x') 2 KiB",
    ]


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["s/0/Dense_1/w", "s/0/Dense_12/w"], "s/0/Dense_*/w"),
        (["s/params/3/w", "s/opt/1/mu/3/w", "s/opt/1/nu/3/w"], "s/*/3/w"),
        (["s/p/1/w", "s/p/2/w", "s/mu/1/w", "s/mu/2/w"], "s/*/*/w"),
        (["w", "w"], "w"),
    ],
)
def test_a_pattern_matches_all_that_it_stands_for(names, pattern):
    assert folding.pattern(names) == pattern
    assert fnmatch.filter(names, pattern) == names


def test_a_weight_folds_with_its_moments_and_not_with_its_neighbours():
    names = ["query", "key", "value", "out", "up", "down", "gate"]
    tree = {name: {"kernel": {"value": shaped(7, 7)}} for name in names}
    args = [{"params": tree, "mu": tree, "nu": tree}]
    plan = planned(fn=lambda a: jax.tree.map(jnp.sin, a), args=args)
    rows = [row.partition(" float32")[0] for row in section(str(plan), "Arguments")]
    assert rows == [f"a/*/{name}/kernel/value (x3)" for name in sorted(names)]


def test_many_different_arrays_still_fit_and_are_accounted_for():
    tree = {"k" * n: shaped(4 * n) for n in range(1, 41)}
    plan = planned(fn=lambda a, b: sum(map(jnp.sum, a.values())) + b, args=(tree, shaped()))
    rows = section(str(plan), "Arguments")
    assert len(rows) == 18 and rows[-2].startswith("b ") and rows[-1].startswith("24 smaller")


def test_control_characters_in_names_do_not_reach_the_terminal():
    plan = planned(fn=lambda a: a["\x1b[2J\n"] + 1, args=[{"\x1b[2J\n": shaped(63)}])
    for text in str(plan), plan.explain(), plan.as_python():
        assert "\x1b" not in text and "\\x1b[2J\\n" in text


def of_model(model, config, *constraints, mesh=(4,)):
    case = model.build(config, abstract=True)
    options = {"profile": EAGER, "donate_argnums": 0, "constraints": constraints}
    return planner.search(case.step, abstract_mesh(*mesh), **options).plan(*case.args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "config"),
    [
        (llama, llama.Config(microbatches=2)),
        (llama, llama.Config(scan=False, checkpoint=False)),
        (moe, moe.Config()),
        (resnet, resnet.Config()),
        (unet, unet.Config()),
        (recommender, recommender.Config()),
    ],
)
def test_data_parallel_models_are_called_so(model, config):
    plan = of_model(model, config, DataParallel("batch"))
    assert axes(plan) == {"x=4": "data parallel; weights replicated"}
    assert "pinned by DataParallel" in plan.explain()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "config", "constraints", "words"),
    [
        (llama, llama.Config(batch=1, sequence=3), [], "tensor parallel"),
        (moe, moe.Config(expert_hidden=1023, batch=3, sequence=7), [], "expert parallel"),
        (
            llama,
            llama.Config(batch=1, width=63, hidden=127, heads=3, kv_heads=3, head_dim=6, vocab=99),
            [],
            "sequence parallel",
        ),
        (unet, unet.Config(batch=1, channels=3, groups=1, image_size=64), [], "spatially parallel"),
        (decode, decode.Config(), [BatchOn("batch", "x")], "data parallel"),
        (decode, decode.Config(batch=1, prompt=1), [], "tensor parallel"),
    ],
)
def test_the_only_split_that_divides_is_named(model, config, constraints, words):
    assert axes(of_model(model, config, *constraints))["x=4"].startswith(words)


@pytest.mark.slow
def test_split_tables_are_named():
    config = recommender.Config(tables=(65536, 16))
    assert "embedding tables split" in axes(of_model(recommender, config))["x=4"]


@pytest.mark.slow
@pytest.mark.parametrize("scan", [True, False])
def test_126_layers_fit_a_screen(scan):
    config = dataclasses.replace(llama.LLAMA_8B, layers=126, scan=scan, width=1024, sequence=128)
    case = llama.build(config, abstract=True)
    cluster = planner.Cluster("h100-sxm").with_mesh(x=8)
    plan = planner.search(case.step, cluster, donate_argnums=0).plan(*case.args)
    for text in str(plan), plan.explain(), plan.as_python():
        assert len(text.splitlines()) <= (80 if "import" in text else 50)
    assert max(map(len, str(plan).splitlines())) <= 120
    assert "mlp/down" in str(plan) and "batch/inputs" in str(plan)
