"""A multilayer perceptron in plain JAX, simple enough that its best plans have closed forms."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from benchmarks.models import training
from benchmarks.models.case import Case, PyTree, make_args


@dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 64
    batch: int = 32
    bias: bool = False
    optimizer: training.OptimizerName = "sgd"
    learning_rate: float = 1e-2
    microbatches: int = 1
    seed: int = 0


def init_params(key: jax.Array, config: Config) -> PyTree:
    layers = []
    for layer_key in jax.random.split(key, config.layers):
        kernel = jax.random.normal(layer_key, (config.width, config.width))
        layer = {"kernel": kernel * config.width**-0.5}
        if config.bias:
            layer["bias"] = jnp.zeros(config.width)
        layers.append(layer)
    return {"layers": layers}


def forward(params: PyTree, x: jax.Array) -> jax.Array:
    for index, layer in enumerate(params["layers"]):
        if index > 0:
            x = jax.nn.relu(x)
        x = x @ layer["kernel"]
        if "bias" in layer:
            x = x + layer["bias"]
    return x


def loss_fn(params: PyTree, batch: PyTree) -> jax.Array:
    return jnp.mean((forward(params, batch["inputs"]) - batch["targets"]) ** 2)


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    optimizer = training.make_optimizer(config.optimizer, config.learning_rate)

    def init() -> tuple[PyTree, PyTree]:
        params_key, inputs_key, targets_key = jax.random.split(jax.random.key(config.seed), 3)
        batch = {
            "inputs": jax.random.normal(inputs_key, (config.batch, config.width)),
            "targets": jax.random.normal(targets_key, (config.batch, config.width)),
        }
        return training.init_state(init_params(params_key, config), optimizer), batch

    step = training.make_train_step(loss_fn, optimizer, config.microbatches)
    return Case(step, make_args(init, abstract=abstract))
