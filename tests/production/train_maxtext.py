"""Runs MaxText's own training program: `python -m tests.production.train_maxtext HOW KEY=VALUE...`.

HOW is a key of `STAND_INS`, which says what takes the place of `jax.jit` for the training step.
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import jax

import planner
from tests.production.offline import loopback_only
from tests.transforms.running import forcing


def free(fn, *, in_shardings, out_shardings, **options):
    """Leaves to the search all that MaxText's authors chose, but for the layout of the batch."""
    data = in_shardings[1]
    constraints = [planner.IgnoreAnnotations()]
    return planner.search(fn, in_shardings=(None, data), constraints=constraints, **options)


def forced(fn, **options):
    """In microbatches and chunks of the loss, and under a random policy."""
    return planner.search(fn, constraints=[planner.Microbatches(2)], **options)


def staged(fn, **options):
    """As a pipeline along the axis that the authors split their batch and their weights over."""
    return planner.search(fn, constraints=[planner.Pipeline("fsdp", 2)], **options)


STAND_INS = {"jit": jax.jit, "search": planner.search}
STAND_INS |= {each.__name__: each for each in (free, forced, staged)}


class JaxWith:
    """The module `jax`, with another `jit`."""

    def __init__(self, jit):
        self.jit = jit

    def __getattr__(self, name):
        return getattr(jax, name)


def main(how, *settings):
    import maxtext
    from maxtext.trainers.pre_train import train
    from maxtext.utils import train_utils

    steps = []

    def jit(fn, **options):
        steps.append(STAND_INS[how](fn, **options))
        return steps[-1]

    with mock.patch.object(train_utils, "jax", JaxWith(jit)):
        train.main(["", str(Path(maxtext.__file__).parent / "configs" / "base.yml"), *settings])
    print("steps:", *(type(step).__name__ for step in steps))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    with loopback_only(), forcing(0) if sys.argv[1] == "forced" else contextlib.nullcontext():
        main(*sys.argv[1:])
