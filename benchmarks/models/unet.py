"""A U-Net in Equinox, trained to predict the noise added to an image.

`create` and `train_step` are the form for `eqx.filter_jit`; `build` wraps them for `jax.jit`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from benchmarks.models.case import Case, PyTree, make_args
from benchmarks.models.hints import axes_of, gathered, hint

OPTIMIZER = optax.adamw(1e-3)
WHOLE, SPLIT = "_ _ _", "hidden _ _"


@dataclass(frozen=True)
class Config:
    levels: int = 2
    """Resolutions. Each after the first halves the image and doubles the channels."""
    channels: int = 16
    groups: int = 4
    image_channels: int = 3
    image_size: int = 16
    batch: int = 8
    seed: int = 0


class DoubleConv(eqx.Module):
    convs: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.GroupNorm]
    activation: Callable[[jax.Array], jax.Array]

    def __init__(self, inputs: int, outputs: int, groups: int, *, key: jax.Array) -> None:
        self.convs = [
            eqx.nn.Conv2d(channels, outputs, 3, padding=1, key=conv_key)
            for channels, conv_key in zip((inputs, outputs), jax.random.split(key), strict=True)
        ]
        self.norms = [eqx.nn.GroupNorm(groups, outputs) for _ in self.convs]
        self.activation = jax.nn.silu

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv, norm, names in zip(self.convs, self.norms, (SPLIT, WHOLE), strict=True):
            x = hint(self.activation(norm(hint(conv(x), names))), names)
        return x


class Up(eqx.Module):
    upsample: eqx.nn.ConvTranspose2d
    block: DoubleConv

    def __init__(self, outputs: int, groups: int, *, key: jax.Array) -> None:
        upsample_key, block_key = jax.random.split(key)
        self.upsample = eqx.nn.ConvTranspose2d(2 * outputs, outputs, 2, stride=2, key=upsample_key)
        self.block = DoubleConv(2 * outputs, outputs, groups, key=block_key)

    def __call__(self, x: jax.Array, skip: jax.Array) -> jax.Array:
        return self.block(hint(jnp.concatenate([skip, hint(self.upsample(x), WHOLE)]), WHOLE))


class UNet(eqx.Module):
    downs: list[DoubleConv]
    pool: eqx.nn.MaxPool2d
    ups: list[Up]
    head: eqx.nn.Conv2d

    def __init__(self, config: Config, *, key: jax.Array) -> None:
        keys = iter(jax.random.split(key, 2 * config.levels))
        widths = [config.channels * 2**level for level in range(config.levels)]
        self.downs = [
            DoubleConv(inputs, outputs, config.groups, key=next(keys))
            for inputs, outputs in zip([config.image_channels, *widths[:-1]], widths, strict=True)
        ]
        self.pool = eqx.nn.MaxPool2d(2, stride=2)
        self.ups = [Up(width, config.groups, key=next(keys)) for width in reversed(widths[:-1])]
        self.head = eqx.nn.Conv2d(config.channels, config.image_channels, 1, key=next(keys))

    def __call__(self, image: jax.Array) -> jax.Array:
        """Takes one image, of shape (channels, height, width)."""
        x, skips = image, []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = hint(self.pool(skips[-1]), WHOLE)
        x = self.downs[-1](x)
        for up in self.ups:
            x = up(x, skips.pop())
        return hint(self.head(x), WHOLE)


def create(config: Config = Config()) -> tuple[UNet, optax.OptState, PyTree]:
    model_key, images_key, noise_key = jax.random.split(jax.random.key(config.seed), 3)
    model = UNet(config, key=model_key)
    shape = (config.batch, config.image_channels, config.image_size, config.image_size)
    batch = {
        "images": jax.random.normal(images_key, shape),
        "noise": jax.random.normal(noise_key, shape),
    }
    return model, OPTIMIZER.init(eqx.filter(model, eqx.is_array)), batch


def loss_fn(model: UNet, batch: PyTree) -> jax.Array:
    predict = jax.vmap(gathered(model), spmd_axis_name=axes_of("batch"))
    predicted = predict(batch["images"] + batch["noise"])
    return jnp.mean((predicted - batch["noise"]) ** 2)


def train_step(
    model: UNet, opt_state: optax.OptState, batch: PyTree
) -> tuple[UNet, optax.OptState, jax.Array]:
    loss, grads = eqx.filter_value_and_grad(loss_fn)(model, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), opt_state, loss


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    static = None

    def init() -> tuple[PyTree, PyTree]:
        nonlocal static
        model, opt_state, batch = create(config)
        params, static = eqx.partition(model, eqx.is_array)
        return {"params": params, "opt_state": opt_state}, batch

    def step(state: PyTree, batch: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        model = eqx.combine(state["params"], static)
        model, opt_state, loss = train_step(model, state["opt_state"], batch)
        return {"params": eqx.filter(model, eqx.is_array), "opt_state": opt_state}, {"loss": loss}

    return Case(step, make_args(init, abstract=abstract))
