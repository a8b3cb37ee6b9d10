"""What each of two processes does. `test_processes.py` says what must come of it."""

import contextlib
import functools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama
from planner.distributed import together
from planner.graph.digest import digest
from planner.searching import plan_data, rounds
from planner.target.processes import ProcessGroup
from planner_cpu import CpuBackend
from tests.helpers import EAGER, SLOW_CPU, array, assert_same, mesh_of
from tests.storage.steps import ARGS, no_solve, step
from tests.transforms import layered

TRANSFORMER = llama.Config(layers=1, batch=8, sequence=8, dtype="float32", learning_rate=1e-2)
STEPS = 3
LIKE = {"result": "weights"}
SCENARIOS = {}


def scenario(fn):
    SCENARIOS[fn.__name__] = fn
    return fn


def second():
    return jax.process_index() == 1


def only_the_first_solves():
    return no_solve() if second() else contextlib.nullcontext()


def searched(fn=step, **options):
    return planner.search(fn, mesh_of(2, 2), **{"profile": EAGER, **options})


def identity(tree):
    return tree


def whole(tree):
    replicated = NamedSharding(jax.tree.leaves(tree)[0].sharding.mesh, P())
    return jax.device_get(jax.jit(identity, out_shardings=replicated)(tree))


def expected():
    return jax.jit(step)(*ARGS)


def described(plan):
    return {"text": str(plan), "seconds": plan.seconds, "module": digest([plan.lower().as_text()])}


def checked(planned):
    """Runs the small step against one device, and describes its plan."""
    assert_same(whole(planned(*ARGS)), expected())
    return described(planned.plan(*ARGS))


def training():
    """A step, its state and its batch, made by NumPy to spare the compiler."""
    case, random = llama.build(TRANSFORMER, abstract=True), np.random.default_rng(0)
    state, batch = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), case.args)
    state["params"] = jax.tree.map(lambda x: array(*x.shape) / 8, state["params"])
    batch = jax.tree.map(lambda x: random.integers(0, TRANSFORMER.vocab, x.shape, x.dtype), batch)
    return case.step, state, batch


@scenario
def transformer(folder):
    train, state, batch = training()
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    planned, losses = planner.search(train, mesh, donate_argnums=0, profile=EAGER), []
    with only_the_first_solves():
        if not second():  # so that the processes trace and lower from different lines
            planned.plan(state, batch).lower()
        for _ in range(STEPS):
            state, metrics = planned(state, batch)
            losses.append(float(metrics["loss"]))
    np.savez(folder / f"{jax.process_index()}.npz", *jax.tree.leaves(whole(state["params"])))
    return {"losses": losses, **described(planned.plan(state, batch))}


@scenario
def pipeline(folder):
    """From a saved plan, with a stage in each process."""
    train, (state, tokens) = layered.training(layered.MODELS["masked"]), layered.arguments(4)
    plan = searched(train, constraints=[planner.Pipeline("x", 3)]).plan(state, tokens)
    if not second():
        plan.save(folder / "pipeline.json")
    ours, theirs = state, state
    with no_solve():
        loaded = planner.load(folder / "pipeline.json", train, mesh_of(2, 2), profile=EAGER)
        for _ in range(STEPS):
            ours, theirs = loaded(ours, tokens)[0], jax.jit(train)(theirs, tokens)[0]
    assert_same(whole(ours), theirs, 2e-3)
    return loaded.plan(state, tokens).pipeline_axis


@scenario
def scalars_and_keys(folder):
    def fn(key, keys, scale, x):
        return jax.random.normal(key, x.shape) * scale + x + jax.vmap(jax.random.uniform)(keys)

    key = jax.random.key(0)
    args = key, jax.random.split(key, 8), 0.5, jax.device_put(array(8), jax.local_devices()[1])
    assert_same(whole(searched(fn)(*args)), jax.jit(fn)(*args))


@scenario
def long_search(folder):
    def slowly(*args, solve=rounds.solve, **options):
        time.sleep(2)
        return solve(*args, **options)

    with (
        mock.patch.object(together, "_BEAT_SECONDS", 0.05),
        mock.patch.object(rounds, "solve", slowly),
        mock.patch.object(
            ProcessGroup, "first", autospec=True, side_effect=ProcessGroup.first
        ) as waits,
    ):
        checked(searched())
    return waits.call_count


@scenario
def memory_check(folder):
    """Compiling is made collective, and the first plan is said to be too large."""
    limit, compiled = searched().plan(*ARGS).peak_bytes, []

    def peak(plan, real=plan_data.compiled_peak):
        ProcessGroup(jax.devices()).gather([0])
        compiled.append(plan.executable.compiled)
        return limit * 1.02 if len(compiled) == 1 else min(real(plan), limit)

    with mock.patch.object(plan_data, "compiled_peak", peak):
        planned = searched(memory_limit=limit * (1 + second()))
        plan = planned.plan(*ARGS)
    return {
        "compiles": len(compiled),
        "kept": plan.compile() in compiled,
        "smaller": plan.peak_bytes < limit,
        **checked(planned),
    }


@scenario
def refusal(folder):
    """Every process's compiler refuses the first plan, as a TPU's does one that is too large."""
    first, compiles = searched().plan(*ARGS).peak_bytes, []

    def compile(self, *args, real=CpuBackend.compile):
        compiles.append(1)
        if len(compiles) == 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Used 31.90G of 31.25G hbm.")
        return real(self, *args)

    with mock.patch.object(CpuBackend, "compile", compile):
        planned = searched()
        assert planned.plan(*ARGS).peak_bytes < first and len(compiles) > 1
    return checked(planned)


@scenario
def cache_and_load(folder):
    own = folder / f"host{jax.process_index()}"
    plan = searched(cache_dir=own).plan(*ARGS)
    if not second():
        plan.save(own / "plan.json")
    with no_solve():
        again = checked(searched(cache_dir=own))
        loaded = checked(planner.load(own / "plan.json", step, mesh_of(2, 2), profile=EAGER))
    return [described(plan), again, loaded]


@scenario
def alone(folder):
    if second():
        local = jax.make_mesh((2,), ("x",), devices=jax.local_devices())
        assert_same(planner.search(step, local, profile=EAGER)(*ARGS), expected())
        planner.search(step, planner.Cluster("h100-sxm").with_mesh(x=8)).plan(*ARGS)


@scenario
def feeding(folder):
    weights, batch = ARGS
    rows = np.split(batch, 2)[jax.process_index()]
    for spec in P("x"), P(None, "x"), P(("y", "x")), P():
        planned = searched(constraints=[planner.Pin("batch", spec)])
        layout = planned.plan(*ARGS).in_shardings[1]
        read = jax.make_array_from_callback(batch.shape, layout, lambda index: batch[index])
        assert_same(whole(planned(weights, read)), expected())
    by_host = NamedSharding(mesh_of(2, 2), P("x"))
    joined = jax.make_array_from_process_local_data(by_host, rows, batch.shape)
    for each in planned, searched(in_shardings=(None, by_host)):
        assert_same(whole(each(weights, joined)), expected())


@scenario
def own_rows(folder):
    """Each host has only its own rows, and hands them over in the plan's layout."""
    planned = searched(constraints=[planner.BatchOn("batch", "x")])
    layout = planned.plan(*jax.eval_shape(lambda: ARGS)).in_shardings[1]
    rows = np.split(ARGS[1], 2)[jax.process_index()]
    for _ in range(2):  # a second move would warn
        batch = jax.make_array_from_process_local_data(layout, rows, ARGS[1].shape)
        assert_same(whole(planned(ARGS[0], batch)), expected())


@scenario
def chosen_mesh(folder):
    """A whole script for one process, run unchanged by both."""
    cluster = planner.Cluster(SLOW_CPU, num_hosts=2, num_devices=4)
    with only_the_first_solves():
        planned = planner.search(step, cluster, cache_dir=folder / "cache")
        found, plan = checked(planned), planned.plan(*ARGS)
        plan.save(folder / "chosen.json")
        plan.report(folder / "chosen.html")
        assert plan.verify(*ARGS).ok and plan.explain()
        assert plan.what_if(planner.Pin("*/first", P())).mesh == plan.mesh
        init = planner.search(lambda: ARGS[0], cluster, constraints=[planner.Like(plan, LIKE)])
        assert jax.tree.map(lambda x: x.sharding, init()) == plan.in_shardings[0]
    with no_solve():
        assert checked(planner.search(step, cluster, cache_dir=folder / "cache")) == found
        assert checked(planner.load(folder / "chosen.json", step, cluster)) == found
    return {**found, "processes": [each.process_index for each in plan.mesh.devices.flat]}


@scenario
def orbax(folder):
    import orbax.checkpoint as ocp  # takes seconds, which collecting the tests should not

    before = searched(constraints=[planner.Pin("*/first", P("x", "y"))], donate_argnums=0)
    weights, _ = before(*ARGS)
    pins = [planner.Pin("*/first", P(None, "x"))]
    after = planner.search(step, mesh_of(4), constraints=pins, profile=EAGER, donate_argnums=0)
    shapes = jax.eval_shape(lambda: ARGS[0])
    layouts = after.plan(shapes, ARGS[1]).in_shardings[0]
    target = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, layouts)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", weights)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(folder / "checkpoint", target)
    assert jax.tree.map(lambda x: x.sharding, restored) == layouts
    assert_same(whole(after(restored, ARGS[1])), jax.jit(step)(expected()[0], ARGS[1]))


def branches(x):
    return x if second() and x.sum() > 0 else -x


def fails_to_compile(folder):
    def peak(plan):
        if second():
            raise MemoryError("no room")

    with mock.patch.object(plan_data, "compiled_peak", peak):
        searched(memory_limit=searched().plan(*ARGS).peak_bytes).plan(*ARGS)


def with_activation(first, other):
    return searched(functools.partial(step, activation=other if second() else first))


SCENARIOS |= {
    "does_not_fit": lambda _: searched(memory_limit=100).plan(*ARGS),
    "no_mesh_fits": lambda _: planner.search(
        step, planner.Cluster("cpu", num_hosts=2, num_devices=4), memory_limit=100
    )(*ARGS),
    "tracing": lambda _: searched(branches)(ARGS[1]),
    "compiling": fails_to_compile,
    "option": lambda _: searched(time_limit=-1 if second() else 1),
    "no_file": lambda folder: planner.load(folder / "none.json", step, mesh_of(2, 2)),
    "shapes": lambda _: searched()(ARGS[0], ARGS[1][: 8 if second() else 24]),
    "function": lambda _: with_activation(jnp.tanh, jnp.sin)(*ARGS),
    "constant": lambda _: with_activation(lambda x: x * 2, lambda x: x * 3)(*ARGS),
    "parameter": lambda _: searched(lambda x: jnp.cumsum(x, int(second())))(ARGS[1]),
    "constraints": lambda _: searched(constraints=[planner.Forbid("permute")] * second())(*ARGS),
    "values": lambda _: searched()(ARGS[0], ARGS[1] + second()),
    "calls": lambda folder: (
        searched() if second() else planner.load(folder / "host0/plan.json", step, mesh_of(2, 2))
    ),
    "afterwards": lambda _: checked(searched()),
}
