"""A ResNet in Flax Linen, with batch norm, trained by SGD with momentum."""

from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training import train_state

from benchmarks.models.case import Case, PyTree, make_args
from benchmarks.models.hints import gathered, hint

WHOLE, SPLIT = "batch _ _ _", "batch _ _ hidden"


@dataclass(frozen=True)
class Config:
    stages: tuple[int, ...] = (1, 1)
    """Blocks per stage. Each stage after the first halves the image and doubles the channels."""
    channels: int = 16
    classes: int = 16
    image_size: int = 32
    batch: int = 16
    learning_rate: float = 1e-2
    momentum: float = 0.9
    seed: int = 0


class TrainState(train_state.TrainState):
    batch_stats: PyTree


class Block(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv = partial(nn.Conv, self.channels, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        y = hint(nn.relu(norm()(hint(conv((3, 3), self.stride)(x), SPLIT))), SPLIT)
        y = norm()(hint(conv((3, 3))(y), WHOLE))
        if x.shape != y.shape:
            x = norm()(hint(conv((1, 1), self.stride)(x), WHOLE))
        return hint(nn.relu(x + y), WHOLE)


class ResNet(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(self.config.channels, (7, 7), strides=2, padding=3, use_bias=False)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(hint(x, WHOLE)))
        x = hint(nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME"), WHOLE)
        for stage, blocks in enumerate(self.config.stages):
            for index in range(blocks):
                stride = 2 if stage > 0 and index == 0 else 1
                x = Block(self.config.channels * 2**stage, stride)(x, train)
        return hint(nn.Dense(self.config.classes)(hint(x.mean(axis=(1, 2)), "batch _")), "batch _")


def train_step(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, jax.Array]]:
    def loss_fn(params: PyTree) -> tuple[jax.Array, tuple[jax.Array, PyTree]]:
        variables = {"params": gathered(params), "batch_stats": state.batch_stats}
        logits, updates = state.apply_fn(
            variables, batch["images"], train=True, mutable=["batch_stats"]
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()
        return loss, (logits, updates)

    (loss, (logits, updates)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    state = state.apply_gradients(grads=grads, batch_stats=updates["batch_stats"])
    accuracy = jnp.mean(logits.argmax(axis=-1) == batch["labels"])
    return state, {"loss": loss, "accuracy": accuracy}


@cache
def _model_and_optimizer(config: Config) -> tuple[ResNet, optax.GradientTransformation]:
    # A TrainState's tree structure holds both by identity, and two builds should have the same.
    return ResNet(config), optax.sgd(config.learning_rate, config.momentum)


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    model, optimizer = _model_and_optimizer(config)

    def init() -> tuple[TrainState, PyTree]:
        params_key, images_key, labels_key = jax.random.split(jax.random.key(config.seed), 3)
        shape = (config.batch, config.image_size, config.image_size, 3)
        batch = {
            "images": jax.random.normal(images_key, shape),
            "labels": jax.random.randint(labels_key, (config.batch,), 0, config.classes),
        }
        example = jax.ShapeDtypeStruct(shape, jnp.float32)
        variables = model.lazy_init(params_key, example, train=False)
        state = TrainState.create(apply_fn=model.apply, tx=optimizer, **variables)
        return state.replace(step=jnp.zeros((), jnp.int32)), batch

    return Case(train_step, make_args(init, abstract=abstract))
