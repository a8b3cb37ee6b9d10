"""Each declared optimization changes the search or the compiled module, until it is disabled."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner import Cluster
from planner.backend.compiled import read_peak
from planner.backend.hlo import Module
from planner.target.resolving import resolve
from tests.backends.compilers import require

SIZES = {
    "cpu": {"num_devices": 8},
    "a100-sxm": {},
    "h100-sxm": {},
    "tpu-v4": {"topology": "2x2x1"},
    "tpu-v5e": {"topology": "2x4"},
    "tpu-v5p": {"topology": "2x2x2"},
    "tpu-v6e": {"topology": "2x4"},
    "tpu7x": {"topology": "2x2x1"},
}
ACCELERATORS = [name for name in SIZES if name != "cpu"]
ONE_OF_EACH = ["cpu", "h100-sxm", "tpu-v5e"]
LAYERS = 3


def flat(name):
    cluster = Cluster(name, **SIZES[name])
    return cluster.with_mesh(x=cluster.num_devices)


def update(weights, batch, constrain=lambda value, spec: value, spec=None):
    def loss(weights):
        x = batch
        for weight in weights:
            x = constrain(jnp.tanh(x @ constrain(weight, P())), P("x"))
        return x.astype(jnp.float32).sum()

    return [w - constrain(g, spec) for w, g in zip(weights, jax.grad(loss)(weights), strict=True)]


def arrays(width, rows, weight_sharding=None, batch_sharding=None):
    weight = jax.ShapeDtypeStruct((width, width), jnp.bfloat16, sharding=weight_sharding)
    batch = jax.ShapeDtypeStruct((rows, width), jnp.bfloat16, sharding=batch_sharding)
    return [weight] * LAYERS, batch


def planned(name, spec, disable):
    mesh = resolve(flat(name)).mesh
    shardings = NamedSharding(mesh, spec), NamedSharding(mesh, P("x"))
    step = planner.search(
        lambda weights, batch: update(weights, batch),
        flat(name),
        in_shardings=shardings,
        out_shardings=shardings[0],
        disable=disable,
    )
    return step.plan(*arrays(1024, 65536))


def compiled(name, spec, disable, width=1024):
    """Data parallel, with weights that are replicated or sharded by `spec`, annotated by hand."""
    target = resolve(require(flat(name)), disable=disable)
    mesh = target.device_mesh()

    def constrain(value, spec):
        return lax.with_sharding_constraint(value, NamedSharding(mesh, spec))

    shapes = arrays(width, 512 * mesh.size, NamedSharding(mesh, spec), NamedSharding(mesh, P("x")))
    module = target.compile(jax.jit(lambda *a: update(*a, constrain, spec)).lower(*shapes))
    return module, [each.kind for each in target.read_collectives(module)]


def overlapped(module, kind):
    """How many matmuls the schedule runs inside a collective of this kind, or fuses with one."""
    parsed = Module(module.as_text())

    def opcodes(instruction):
        inside = [parsed.computations[name].instructions.values() for name in instruction.callees]
        own = "dot" if "cublas" in instruction.attributes else instruction.opcode
        return {own.removesuffix("-start")}.union(*(opcodes(i) for each in inside for i in each))

    waiting, running, count = set(), set(), 0
    for instruction in parsed.computations[parsed.entry].instructions.values():
        does, name, operands = opcodes(instruction), instruction.name, instruction.operands
        communicates = kind.replace("_", "-") in does
        if instruction.opcode.endswith("-start") and communicates:
            # A SparseCore's collective may be set up early, and begin when it gets its operand.
            (running if operands else waiting).add(name)
        elif instruction.opcode.endswith("-update") and operands[0] in waiting:
            running.add(name)
        elif instruction.opcode.endswith("-done"):
            running -= set(operands)
        elif does & {"dot", "convolution"}:
            count += bool(running) or communicates
    return count


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_reduce_scatter_changes_the_search(name):
    on, off = (planned(name, P("x"), disable) for disable in ([], ["reduce_scatter"]))
    assert "reduce_scatter" in {each.kind for each in on.collectives}
    assert "reduce_scatter" not in {each.kind for each in off.collectives}


@pytest.mark.parametrize("name", ["h100-sxm", "tpu-v5e"])
@pytest.mark.parametrize(
    ("optimization", "other"),
    [("overlap", "collective_combining"), ("collective_combining", "overlap")],
)
def test_overlap_and_combining_let_the_search_find_a_faster_plan(name, optimization, other):
    on, off = (planned(name, P(), disable) for disable in ([other], [other, optimization]))
    assert on.collectives and on.seconds < off.seconds


@pytest.mark.parametrize(
    "name", ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ONE_OF_EACH[1:])]
)
def test_deferred_reduction_sums_over_microbatches_once(name):
    def gradient(weight, batches):
        def add(total, batch):
            return total + jax.grad(lambda w: jnp.tanh(batch @ w).sum())(weight), None

        return lax.scan(add, jnp.zeros_like(weight), batches)[0]

    def reductions(disable):
        target = resolve(require(flat(name)))
        whole, split = NamedSharding(target.mesh, P()), NamedSharding(target.mesh, P(None, "x"))
        step = planner.search(
            gradient, flat(name), in_shardings=(whole, split), out_shardings=whole, disable=disable
        )
        shapes = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((256, 256), (4, 32768, 256))]
        plan = step.plan(*shapes)
        return [
            sum(each.trips for each in collectives if "reduce" in each.kind)
            for collectives in (plan.collectives, target.read_collectives(plan.compile()))
        ]

    assert reductions([]) == [1, 1]
    assert reductions(["deferred_reduction"])[0] == 4


def test_the_cpu_keeps_the_barriers_that_bound_memory():
    def forward(weights, x, mesh):
        for weight in weights:
            weight, x = lax.optimization_barrier((weight, x))
            x = jnp.tanh(x @ lax.with_sharding_constraint(weight, NamedSharding(mesh, P())))
        return x

    def build(disable):
        target = resolve(flat("cpu"), disable=disable)
        mesh = target.device_mesh()
        sharding = NamedSharding(mesh, P("x"))
        weight = jax.ShapeDtypeStruct((512, 512), jnp.float32, sharding=sharding)
        return target.compile(jax.jit(forward, static_argnums=2).lower([weight] * 8, weight, mesh))

    on, off = build([]), build(["low_memory_schedule"])
    assert "opt-barrier" in on.as_text() and "opt-barrier" not in off.as_text()
    # Without it, jax 0.10.2 holds all eight gathered weights at once. 0.12.1 does not.
    assert read_peak(on) < 4 * 512 * 512 * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCELERATORS)
def test_the_compiler_scatters(name):
    _, on = compiled(name, P("x"), [])
    _, off = compiled(name, P("x"), ["reduce_scatter"])
    assert "reduce_scatter" in on and "all_reduce" not in on
    assert "all_reduce" in off and "reduce_scatter" not in off


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCELERATORS)
def test_the_compiler_combines_each_declared_kind(name):
    for kind in resolve(flat(name)).optimizations["collective_combining"].kinds:
        spec = P() if kind == "all_reduce" else P("x")
        assert compiled(name, spec, [])[1].count(kind) == 1
        assert compiled(name, spec, ["collective_combining"])[1].count(kind) == LAYERS


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCELERATORS)
def test_the_compiler_overlaps(name):
    declared = resolve(flat(name)).optimizations["overlap"].kinds
    apart = ["collective_combining"]
    whole, _ = compiled(name, P(), apart, width=2048)
    sharded, _ = compiled(name, P("x"), apart, width=2048)
    for kind, module in [
        ("all_reduce", whole),
        ("all_gather", sharded),
        ("reduce_scatter", sharded),
    ]:
        assert bool(overlapped(module, kind)) == (kind in declared), kind
    kind, spec = ("all_reduce", P()) if "all_reduce" in declared else ("all_gather", P("x"))
    assert not overlapped(compiled(name, spec, [*apart, "overlap"], width=2048)[0], kind)


@pytest.mark.slow
def test_the_tpu_compiler_keeps_collectives_whole():
    def kinds(disable):
        target = resolve(require(flat("tpu-v5e")), disable=disable)
        sharding = NamedSharding(target.device_mesh(), P("x"))
        x = jax.ShapeDtypeStruct((16384, 4096), jnp.bfloat16, sharding=sharding)
        lowered = jax.jit(lambda a, b: a.T @ b, out_shardings=sharding).lower(x, x)
        return {each.kind for each in target.read_collectives(target.compile(lowered))}

    assert kinds(["collective_matmul"]) == {"reduce_scatter"}
    assert kinds([]) == {"permute"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tpu-v4", "tpu-v5p", "tpu7x"])
def test_a_gather_over_a_whole_cube_stays_one(name):
    cube = Cluster(name, topology="4x4x4")
    cube = require(cube.with_mesh(x=cube.num_devices))
    step = planner.search(lambda w: w, cube, in_shardings=(P("x"),), out_shardings=P())
    found = step.plan(jax.ShapeDtypeStruct((8192, 2048), jnp.bfloat16)).verify()
    assert [each.kind for each in found.compiled.collectives] == ["all_gather"]
