"""Drivers for the cluster of `nodes`: `python -m tests.ray.drivers NAME FOLDER`.

Each leaves what it saw, and what each start of each worker saw, in FOLDER as JSON.
"""

import json
import os
import pickle
import signal
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import ray.train
from jax.experimental import multihost_utils

import planner
import planner.ray
from benchmarks.models import llama
from tests.storage.steps import no_solve

MODEL = llama.Config(layers=2, dtype="float32", checkpoint=False, learning_rate=1e-2)
STEPS, SAVED_AFTER, KILLED_AFTER = 6, 2, 4
SLICES = {"profile": "tpu-v4", "topology": "2x2x2"}


def note(folder, **seen):
    """Adds to this worker's record."""
    path = Path(folder, f"worker-{os.getpid()}.json")
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | seen))


def note_place(folder):
    mesh = planner.ray.get_mesh()
    listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    note(
        folder,
        rank=ray.train.get_context().get_world_rank(),
        mesh=dict(mesh.shape),
        processes=[device.process_index for device in mesh.devices.flat],
        environment={k: v for k, v in os.environ.items() if k.startswith(("MEGASCALE_", "TPU_"))},
        listening=sorted({each.laddr.ip for each in listening}),
    )


def train_loop(config):
    """Trains straight through. To be killed, it then starts over, with a checkpoint on the way."""
    folder, rank = config["folder"], ray.train.get_context().get_world_rank()
    case = llama.build(MODEL, abstract=True)
    initial, batch = config["arguments"]
    note_place(folder)

    def advance(state, steps):
        losses = []
        for _ in range(steps):
            state, metrics = step(state, batch)
            losses.append(float(metrics["loss"]))
        return state, losses

    with no_solve(), tempfile.TemporaryDirectory() as scratch:
        step = planner.ray.load("train", case.step)
        step.plan(*case.args).save(saved := Path(scratch, "plan.json"))
        done, state = 0, initial
        if checkpoint := ray.train.get_checkpoint():
            done, state = pickle.loads(Path(checkpoint.path, "state").read_bytes())
        _, losses = advance(state, STEPS - done)
        note(folder, done=done, losses=losses, plan=saved.read_text(), reserved=reserved())

        if config["kill"] and not checkpoint:
            state, _ = advance(initial, SAVED_AFTER)
            whole = multihost_utils.process_allgather(state, tiled=True)
            Path(scratch, "state").write_bytes(pickle.dumps((SAVED_AFTER, whole)))
            ray.train.report({}, None if rank else ray.train.Checkpoint(scratch))
            ray.train.get_all_reported_checkpoints()  # waits until the controller has it
            state, _ = advance(state, KILLED_AFTER - SAVED_AFTER)
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            advance(state, STEPS - KILLED_AFTER)


def reserved():
    groups = ray.util.placement_group_table().values()
    return [list(group["bundles"].values()) for group in groups if group["state"] != "REMOVED"]


def left_over():
    """The placement groups that remain, and the TPUs that are not free, once Ray has settled."""
    deadline = time.monotonic() + 60
    while True:
        left = {"groups": reserved(), "tpus": 28 - ray.available_resources().get("TPU", 0)}
        if not any(left.values()) or time.monotonic() > deadline:
            return left
        time.sleep(0.2)


def run_config(folder, max_failures=0):
    failures = ray.train.FailureConfig(max_failures=max_failures)
    return ray.train.RunConfig("run", str(folder), failure_config=failures)


def train(folder, cluster, constraint, *, kill=False, simulate=False):
    case = llama.build(MODEL, abstract=True)
    arguments = jax.device_get(jax.jit(lambda: llama.build(MODEL).args)())
    planned = planner.search(case.step, cluster, donate_argnums=0, constraints=[constraint])
    plan = planned.plan(*case.args)
    plan.save(path := folder / "plan.json")
    trainer = planner.ray.JaxTrainer(
        train_loop,
        train_loop_config={"folder": folder, "arguments": arguments, "kill": kill},
        cluster=cluster,
        plans={"train": path if kill else plan},
        simulate=simulate,
        resource_timeout_s=600,
        run_config=run_config(folder, max_failures=int(kill)),
    )
    saved = path.read_text()
    path.unlink()
    trainer.fit()

    (state, batch), step, losses = arguments, jax.jit(case.step), []
    for _ in range(STEPS):
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    return {
        "plan": saved,
        "mesh": dict(plan.mesh.shape),
        "axes": sorted({axis for each in plan.collectives for axis in each.axes}),
        "pipeline": plan.pipeline_axis,
        "devices": jax.device_count(),
        "losses": losses,
        "left_over": left_over(),
    }


def two_hosts(folder):
    cluster = planner.Cluster("cpu", num_hosts=2, num_devices=4)
    return train(folder, cluster, planner.DataParallel("batch/*", zero=3), kill=True)


def two_slices(folder):
    cluster = planner.Cluster(**SLICES, num_slices=2).with_mesh(slices=2, chips=8)
    return train(folder, cluster, planner.Pipeline("slices", 2), simulate=True)


def two_machines(folder):
    planner.ray.JaxTrainer(
        lambda: note_place(folder),
        cluster=planner.Cluster("tpu-v6e", topology="2x4", num_hosts=2),
        simulate=True,
        resource_timeout_s=600,
        run_config=run_config(folder),
    ).fit()
    return {"left_over": left_over()}


def too_much(folder):
    clusters = {
        "slices": planner.Cluster(**SLICES, num_slices=3),
        "one_host_slices": planner.Cluster("tpu-v5e", topology="2x2", num_slices=2),
        "unknown_slice": planner.Cluster("tpu-v4", topology="4x4x32"),
        "gpus": planner.Cluster("h100-sxm", num_hosts=2, num_devices=4),
    }
    seen = {}
    for name, cluster in clusters.items():
        trainer = planner.ray.JaxTrainer(
            lambda: note_place(folder),
            cluster=cluster,
            resource_timeout_s=5 if name == "slices" else 1,
            run_config=run_config(folder),
        )
        try:
            trainer.fit()
        except planner.PlannerError as error:
            seen[name] = {"error": str(error), "left_over": left_over()}
    return seen


def shared_host(folder):
    """Two workers with a GPU each, which plan for themselves with the driver's settings."""

    def loop():
        note_place(folder)
        x = np.arange(64, dtype=np.float32).reshape(8, 8)
        step = planner.search(lambda a: (a @ a).sum(), planner.ray.get_mesh())
        note(
            folder,
            x64=jax.config.jax_enable_x64,
            right=bool(float(step(x)) == (x @ x).sum()),
            visible=os.environ["CUDA_VISIBLE_DEVICES"],
            used=jax.config.values["jax_cuda_visible_devices"],
        )

    jax.config.update("jax_enable_x64", True)
    cluster = planner.Cluster("h100-sxm", num_devices=2)
    planner.ray.JaxTrainer(
        loop,
        cluster=cluster,
        scaling_config=planner.ray.scaling_config(cluster, resources_per_worker={"GPU": 1}),
        simulate=True,
        resource_timeout_s=600,
        run_config=run_config(folder),
    ).fit()


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    (folder / "driver.json").write_text(json.dumps(globals()[name](folder)))
