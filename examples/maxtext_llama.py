"""MaxText 0.2.7's training step, for hardware that is not attached.

    python examples/maxtext_llama.py [plan.json]

That plans Llama-3.1 8B for 32 TPU v6e chips and saves the plan, or loads it if the file exists.
The variable MAXTEXT may hold other settings. docs/maxtext.md has those, and how to sweep `setup`.
"""

import os
import sys
from functools import partial
from pathlib import Path

os.environ.setdefault("DECOUPLE_GCLOUD", "TRUE")  # MaxText then needs no cloud

import jax
import maxtext
from flax.linen import logical_axis_rules
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import maxtext_utils, sharding

import planner

SETTINGS = """model_name=llama3.1-8b per_device_batch_size=1 max_target_length=8192 log_config=false
dataset_type=synthetic enable_checkpointing=false skip_jax_distributed_system=true
internal_compile=true compile_topology_num_slices=1"""


def setup(mesh):
    """The step, the shapes of its arguments, and what MaxText gives `jax.jit`."""
    settings = dict(x.split("=", 1) for x in f"{SETTINGS} {os.getenv('MAXTEXT', '')}".split())
    settings |= {key: 1 for key in settings if key.endswith("_parallelism")}  # the mesh decides
    settings |= {"internal_compile_num_devices": mesh.size, "ici_fsdp_parallelism": 1}
    settings |= {f"ici_{axis}_parallelism": size for axis, size in mesh.shape.items()}
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    config = pyconfig.initialize(["", str(base), *(f"{k}={v}" for k, v in settings.items())])
    jax.config.update("jax_default_prng_impl", config.prng_impl)
    sizes = [mesh.shape.get(axis, 1) for axis in config.mesh_axes]  # it has twelve
    mesh = jax.sharding.Mesh(mesh.devices.reshape(sizes), tuple(config.mesh_axes))
    args, _, state, _, model = train_compile.get_shaped_inputs(mesh, config)
    params, state = sharding.maybe_update_params_sharding_with_opt(config, state)
    state = sharding.build_zero1_input_state_mesh_shardings(config, state, params)
    batch = sharding.get_input_data_sharding(config, mesh)
    step, ins, outs, _, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, batch, state, model, config, params
    )
    options = {"in_shardings": ins, "out_shardings": outs, "donate_argnums": donated}
    return logical_axis_rules(config.logical_axis_rules)(step), args, options


if __name__ == "__main__":
    path = Path([*sys.argv, "plan.json"][1])
    mesh = planner.Cluster("tpu-v6e", topology="4x8").with_mesh(fsdp=32).jax_mesh()
    step, args, options = setup(mesh)
    jit = partial(planner.load, path) if path.exists() else planner.search
    plan = jit(step, **options).plan(*args)
    plan.save(path)
    print(plan)
