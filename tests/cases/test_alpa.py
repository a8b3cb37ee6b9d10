"""The cases that Alpa ran on TPU, and the ZeRO variants that it skipped there.

Sizes, options and figures are from tests/tpu and tests/shard_parallel of alpa-projects/alpa at
b8078a9. Alpa asks for its figure within 1%. Our search has more candidates, so it may go below.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from benchmarks.xla_warnings import capture_warnings
from planner import BatchOn, DataParallel, Forbid, Like
from tests.backends.compilers import require
from tests.cases import alpa_models as models
from tests.cases.alpa_costs import WORK, Links, OnCpu, OnTpu
from tests.helpers import assert_same, bytes_by_kind, is_split, mesh_of

slow = pytest.mark.slow
ROW, COLUMN = Links((4, 1)), Links((1, 4))
SQUARE, UNEVEN = Links((2, 2), flat=True), Links((2, 2), beta=(1, 0.1))
BOTH = (ROW, COLUMN)
NARROW, WIDE = (functools.partial(models.mlp, *sizes) for sizes in ((256, 32), (32, 256)))
FACTORED = functools.partial(NARROW, "adafactor")
QUICKLY = {"xla_backend_optimization_level": 0}


@dataclasses.dataclass(frozen=True)
class Case:
    model: Callable[[], models.Training]
    meshes: tuple[Links, ...]
    figure: float | None = None
    constraints: tuple = ()
    scatters: bool = False
    """Alpa's `prefer_reduce_scatter`. Without it, it has no reduce-scatter."""

    @property
    def zero(self):
        return next((c.zero for c in self.constraints if isinstance(c, DataParallel)), None)


def zero(stage):
    return (DataParallel("batch", zero=stage),)


BATCH_ON_X, NO_GATHER = (BatchOn("batch", "x"),), (Forbid("all_gather"),)
CASES = {
    "mlp_data_parallel": Case(NARROW, BOTH, 38_139.12),
    "mlp_model_parallel": Case(WIDE, BOTH, 245_765.05),
    "mlp_2d_mesh": Case(NARROW, (UNEVEN,), 21_265.17),
    "mlp_force_data_parallel": Case(WIDE, (SQUARE, ROW), 2_368_635.12, zero(0)),
    "mlp_force_batch_dim_mapping": Case(WIDE, (ROW,), 2_368_635.12, BATCH_ON_X),
    "mlp_force_batch_dim_mapping_to_a_short_axis": Case(WIDE, (COLUMN,), 245_765.05, BATCH_ON_X),
    "moe_layer": Case(models.moe_layer, BOTH, 893_965.09),
    "moe_layer_2d": Case(models.moe_layer, (SQUARE,), None, NO_GATHER),
    "moe_lm": Case(models.moe_lm, BOTH),
    "moe_lm_2d": Case(models.moe_lm, (SQUARE,)),
    "moe_lm_data_parallel": Case(models.moe_lm, BOTH, None, zero(0)),
    "mlp_data_parallel_zero_2": Case(NARROW, BOTH, 38_139.12, zero(2), True),
    "mlp_model_parallel_reduce_scatter": Case(WIDE, BOTH, 245_765.05, (), True),
    "mlp_2d_mesh_reduce_scatter": Case(NARROW, (UNEVEN,), 21_265.17, (), True),
    "mlp_data_parallel_adafactor_reduce_scatter": Case(FACTORED, BOTH, 38_139.12, (), True),
    "mlp_data_parallel_zero_3": Case(NARROW, BOTH, 38_139.12, zero(3), True),
    "moe_layer_2d_reduce_scatter": Case(models.moe_layer, (SQUARE,), None, (), True),
    "moe_lm_reduce_scatter": Case(models.moe_lm, BOTH, None, (), True),
    "moe_lm_2d_reduce_scatter": Case(models.moe_lm, (SQUARE,), None, (), True),
    "moe_lm_data_parallel_reduce_scatter": Case(models.moe_lm, BOTH, None, zero(2), True),
    "moe_lm_zero_3": Case(models.moe_lm, BOTH, None, zero(3), True),
}


def search(fn, links, constraints=(), scatters=False, *, tpu=False, **options):
    if tpu:
        cluster = require(planner.Cluster("tpu-v5e", topology="2x2"))
        mesh = cluster.with_mesh(**dict(zip("xy", links.shape, strict=True)))
        options.update(backend=OnTpu(links, scatters))
    else:
        mesh = mesh_of(*links.shape)
        options.update(backend=OnCpu(links, scatters), compiler_options=QUICKLY)
    disable = ["overlap", "collective_combining", *["reduce_scatter"] * (not scatters)]
    return planner.search(fn, mesh, constraints=constraints, disable=disable, **options)


@functools.cache
def planned(name, links, tpu=False):
    case = CASES[name]
    return search(
        case.model().step, links, case.constraints, case.scatters, tpu=tpu, donate_argnums=0
    )


@functools.cache
def on_one_device(model):
    step, state, batch = model()
    return jax.jit(step, compiler_options=QUICKLY)(state, batch)


def matmul_flops(jaxpr):
    total = sum(map(matmul_flops, jax.extend.core.subjaxprs(jaxpr)))
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            total += (
                2
                * eqn.outvars[0].aval.size
                * np.prod([eqn.invars[0].aval.shape[d] for d in summed])
            )
    return total


def test_the_formulas_give_alpas_figures():
    reduce = functools.partial(ROW.cost, "all_reduce", "x")
    assert 6 * (reduce(4 * 32**2) + reduce(4 * 32)) + 3 * 37 == pytest.approx(38_139.12, abs=1e-6)
    sizes = [12 * 64**2, 12 * 64, 4 * 64**2, *[4 * 64] * 5, 4 * 64 * 16]
    exchanges = 4 * ROW.cost("all_to_all", "x", 524_288 / 4)
    assert exchanges + sum(map(reduce, sizes)) == pytest.approx(893_965.09, abs=0.01)
    reduce = functools.partial(UNEVEN.cost, "all_reduce")
    total = 6 * (reduce("x", 2 * 32**2) + reduce("x", 4 * 32)) + 5 * reduce("y", 2 * 256 * 32)
    assert total == pytest.approx(21_265.17, abs=1e-6)


def assert_as_good_as_alpas(case, links, plan):
    step, state, batch = case.model()
    flops = matmul_flops(step.trace(state, batch).jaxpr.jaxpr)
    assert plan.compute_seconds / WORK == pytest.approx(flops / 4, rel=1e-3), "a matmul is repeated"

    collectives, sent = plan.collectives, bytes_by_kind(plan.collectives)
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(state["params"]))
    assert ("reduce_scatter" in sent) == case.scatters
    if case.zero is not None:
        assert set(sent) <= (
            {"all_reduce", "reduce_scatter", "all_gather"} if case.zero else {"all_reduce"}
        )
        assert sent.get("all_gather", 0) <= 1.05 * (2 if case.zero == 3 else 1) * weights
        for part, stage in (("optimizer", 1), ("params", 3)):
            placed = jax.tree.leaves(plan.in_shardings[0][part])
            pairs = zip(jax.tree.leaves(state[part]), placed, strict=True)
            assert {is_split(each) for leaf, each in pairs if leaf.size > 1} == {case.zero >= stage}
    if case.zero == 3:
        # Alpa's figure is from before it splits the weights, so it has no second gather.
        collectives = [
            dataclasses.replace(each, kind="all_reduce")
            for each in collectives
            if each.kind != "all_gather"
        ]
    if case.figure is not None:
        assert links.objective(collectives) <= 1.01 * case.figure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "links"),
    [
        pytest.param(
            name, links, id=f"{name}-{links.shape}", marks=[slow] * (case.model is models.moe_lm)
        )
        for name, case in CASES.items()
        for links in case.meshes
    ],
)
def test_the_plan_is_no_worse_than_alpas(name, links):
    _, state, batch = CASES[name].model()
    plan = planned(name, links).plan(state, batch)
    assert_as_good_as_alpas(CASES[name], links, plan)


@slow
@pytest.mark.parametrize("name", CASES)
def test_a_step_matches_one_device(name):
    case = CASES[name]
    _, state, batch = case.model()
    result, expected = planned(name, case.meshes[0])(state, batch), on_one_device(case.model)
    for (path, start), got, wanted in zip(
        jax.tree.leaves_with_path(state), *map(jax.tree.leaves, (result, expected)), strict=True
    ):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert np.linalg.norm(got - wanted) <= 2e-3 * np.linalg.norm(wanted - start), path


@slow
@pytest.mark.parametrize("name", CASES)
def test_the_tpu_compiler_takes_the_plan(name):
    case = CASES[name]
    _, state, batch = case.model()
    plan = planned(name, case.meshes[0], tpu=True).plan(state, batch)
    assert_as_good_as_alpas(case, case.meshes[0], plan)
    assert assert_compiles_for_tpu(plan).compiled.collectives


def assert_compiles_for_tpu(plan):
    with capture_warnings() as complaints:
        found = plan.verify()
    assert not complaints
    outputs = jax.tree.leaves(plan.compile().output_shardings)
    assert [each.spec for each in outputs] == [s.spec for s in jax.tree.leaves(plan.out_shardings)]
    assert {device.platform for device in outputs[0].device_set} == {"tpu"}
    return found


def creator(width, layers):
    def create(key):
        draw = jax.nn.initializers.lecun_normal()
        params = [
            {"kernel": draw(each, (width, width)), "bias": jnp.zeros(width)}
            for each in jax.random.split(key, layers)
        ]
        return {"params": params, "optimizer": optax.adam(1e-2).init(params)}

    return create


ON = pytest.mark.parametrize("tpu", [False, pytest.param(True, marks=slow)], ids=["cpu", "tpu"])
DEFAULT = Links((1, 4), beta=(1, 0.1))


def assert_works(step, fn, *args, tpu):
    if tpu:
        assert_compiles_for_tpu(step.plan(*args))
    else:
        assert_same(step(*args), jax.jit(fn, compiler_options=QUICKLY)(*args))


@ON
def test_weight_init(tpu):
    """Nothing is sent either way, so this is about ties."""
    create, key = creator(16, 2), jax.random.key(0)
    step = search(create, DEFAULT, tpu=tpu)
    plan = step.plan(key)
    params, (count, first, second) = (
        plan.out_shardings["params"],
        plan.out_shardings["optimizer"][0],
    )
    assert all(is_split(layer["kernel"]) for layer in (*params, first[0], second[1]))
    assert not is_split(count) and not plan.collectives
    assert_works(step, create, key, tpu=tpu)


@pytest.mark.slow
@ON
def test_create_state(tpu):
    train, state, batch = models.mlp(8, 32, layers=4)
    plan = search(train, DEFAULT, tpu=tpu, donate_argnums=0).plan(state, batch)
    create, key = creator(32, 4), jax.random.key(0)
    step = search(create, DEFAULT, [Like(plan)], tpu=tpu)
    assert step.plan(key).out_shardings == plan.in_shardings[0]
    assert any(map(is_split, jax.tree.leaves(plan.in_shardings[0])))
    assert_works(step, create, key, tpu=tpu)


@ON
def test_follow_parallel(tpu):
    def evaluate(params, batch):
        return models.mlp_loss(params, batch)

    train, state, batch = models.mlp(32, 8, layers=4)
    args = state["params"], models.regression(64, 8)
    # At Alpa's sizes the weights may well stay whole, so a second plan splits them.
    for constraints in ((), zero(3)):
        plan = search(train, DEFAULT, constraints, tpu=tpu, donate_argnums=0).plan(state, batch)
        step = search(evaluate, DEFAULT, [Like(plan)], tpu=tpu)
        assert step.plan(*args).in_shardings[0] == plan.in_shardings[0]["params"]
    assert_works(step, evaluate, *args, tpu=tpu)
