"""A product is priced at the rate of the unit that would compute it."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import planner
from planner import Cluster, PlannerError, Profile
from planner.backend import CostModel, registry
from planner.hardware.matmuls import Arithmetic, arithmetic_of
from planner.target.resolving import resolve

N = 2**15
PRESETS = lax.DotAlgorithmPreset
SHIPPED = [profile for _, profile in registry.installed_profiles()]


def one(profile):
    return Cluster(
        profile, num_devices=2 if profile == "tpu7x" else 4 if profile == "tpu-v4" else 1
    )


def times_bfloat16s(profile, product, left, right=None, shapes=((N, N), (N, N))):
    """How many times as long the product takes as one of bfloat16 at the default precision."""

    def seconds(*dtypes):
        with jax.enable_x64():
            operands = map(jax.ShapeDtypeStruct, shapes, dtypes)
            step = planner.search(product, one(profile), memory_limit=2**45)
            return step.plan(*operands).compute_seconds

    timed = seconds(left, right or left)
    with jax.default_matmul_precision("default"):
        return timed / seconds("bfloat16", "bfloat16")


def dot(**options):
    """The options are not for the product of bfloat16 that it is compared with."""
    return lambda a, b: lax.dot(a, b, **({} if a.dtype == b.dtype == jnp.bfloat16 else options))


# From the published peaks. On a GPU exact float32 gets nearer to its peak than bfloat16 does.
@pytest.mark.parametrize(
    ("profile", "left", "right", "precision", "times"),
    [
        ("h100-sxm", "float8_e4m3fn", "float8_e5m2", None, 1 / 2),
        ("h100-sxm", "float8_e4m3fn", "bfloat16", None, 1),
        ("h100-sxm", "int8", None, None, 1 / 2),
        ("h100-sxm", "int8", "bfloat16", None, 1),
        ("h100-sxm", "int4", None, None, 989 / 33.5),
        ("h100-sxm", "float16", None, "highest", 1),
        ("h100-sxm", "bfloat16", "float32", "high", 714 / 303),
        ("h100-sxm", "float32", None, "highest", 989 / 67),
        ("h100-sxm", "float32", None, PRESETS.BF16_BF16_F32_X3, 3),
        ("h100-sxm", "float32", None, PRESETS.TF32_TF32_F32_X3, 3 * 714 / 303),
        ("h100-sxm", "float64", None, None, 989 / 67),
        ("h100-sxm", "complex128", None, None, 4 * 989 / 67),
        ("a100-sxm", "float8_e4m3fn", None, None, 1),
        ("l40s", "float64", None, None, 191 / (0.8 * 1.43)),
        ("tpu-v4", "int8", None, None, 1),
        ("tpu-v6e", "int8", None, None, 1 / 2),
        ("tpu-v6e", "int4", None, None, 1 / 4),
        ("tpu-v6e", "float8_e4m3fn", None, None, 1),
        ("tpu-v6e", "float32", None, None, 1),
        ("tpu-v6e", "float32", None, "high", 3),
        ("tpu-v6e", "float32", None, ("default", "highest"), 6),
        ("tpu-v6e", "complex64", None, "highest", 24),
        ("tpu7x", "float8_e4m3fn", None, None, 1 / 2),
        ("tpu7x", "int8", None, None, 1),
    ],
)
def test_the_rate_follows_types_and_precision(profile, left, right, precision, times):
    found = times_bfloat16s(profile, dot(precision=precision), left, right)
    if left.startswith(("float8", "int")) and right != "bfloat16":
        found /= planner.Profile.load(profile).extra["narrow_slowdown"]
    assert found == pytest.approx(times, rel=0.12)


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (jnp.matmul, ((N, N), (N, N))),
        (lambda a, b: lax.conv(a, b, (1,), "SAME"), ((64, N, 512), (N, N, 3))),
        (lambda a, b: lax.ragged_dot(a, b, jnp.full(2, N // 2, "int32")), ((N, N), (2, N, N))),
        (lambda a, b: jax.shard_map(jnp.matmul, in_specs=P(), out_specs=P())(a, b), ((N, N),) * 2),
    ],
    ids=["matmul", "convolution", "ragged", "in a shard_map"],
)
def test_the_default_precision_counts_for_every_product(product, shapes):
    with jax.default_matmul_precision("highest"):
        found = times_bfloat16s("tpu-v5e", product, "float32", shapes=shapes)
    assert found == pytest.approx(6, rel=0.05)


def test_products_that_differ_only_in_precision_are_priced_apart():
    def both(a, b):
        return lax.dot(lax.dot(a, b), b, precision="highest")

    assert times_bfloat16s("tpu-v5e", both, "float32") == pytest.approx(7 / 2, rel=0.05)


def test_an_algorithm_names_its_own_type():
    def of(precision, primitive="dot_general"):
        return arithmetic_of(primitive, ["float32"] * 2, "float32", precision)

    assert of(lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32, 3, 3, 6)) == of(
        PRESETS.BF16_BF16_F32_X6
    )
    assert of(PRESETS.F32_F32_F32) == of((lax.Precision.HIGHEST,) * 2) != of(PRESETS.DEFAULT)
    assert of(PRESETS.BF16_BF16_F32_X6, "conv_general_dilated") == of(None)
    for preset in PRESETS:
        assert Arithmetic.named(of(preset).name) == of(preset)


@pytest.mark.parametrize("profile", SHIPPED, ids=lambda profile: profile.name)
@pytest.mark.parametrize("bare", [False, True], ids=["as shipped", "with only a default rate"])
def test_wider_types_are_slower(profile, bare):
    if bare:
        extra = {key: value for key, value in profile.extra.items() if key != "device"}
        profile = dataclasses.replace(profile, flops={"default": 1e14}, extra=extra)
    costs = resolve(Cluster(profile, num_devices=8)).costs
    names = "float32", "float32 high", "float32 highest", "float64", "complex128"
    rates = [costs.rate_of(Arithmetic.named(name)) for name in names]
    assert rates == sorted(rates, reverse=True) and rates[0] > rates[3] == 4 * rates[4] > 0


def test_a_rate_that_the_profile_lists_wins():
    h100 = Profile.load("h100-sxm")
    ours = dataclasses.replace(h100, flops={"default": 8e14, "int8": 2e14, "complex64": 1e14})
    narrow = h100.extra["narrow_slowdown"]
    assert times_bfloat16s(ours, dot(), "int8") == pytest.approx(4 * narrow, rel=0.01)
    assert times_bfloat16s(ours, dot(), "complex64") == pytest.approx(8, rel=0.01)


def test_a_described_gpu_with_a_bad_figure_is_refused():
    h100 = Profile.load("h100-sxm")
    ours = dataclasses.replace(h100, extra={**h100.extra, "device": {"core_count": "many"}})
    with pytest.raises(PlannerError, match=r"extra\.device\.core_count must be"):
        times_bfloat16s(ours, dot(), "float64")


def test_a_model_that_prices_by_type_alone_is_given_only_types():
    seen = set()

    class Costs(CostModel):
        def compute_seconds(self, flops, nbytes, dtype):
            seen.add(dtype)
            return super().compute_seconds(flops, nbytes, dtype)

    class Acme(planner.Backend):
        name = "acme"

        def cost_model(self, topology):
            return Costs(topology)

    x = jax.ShapeDtypeStruct((64, 64), "float32")
    planner.search(dot(precision="highest"), Cluster("l4", backend=Acme())).plan(x, x)
    assert seen - {"default"} == {"float32"}
