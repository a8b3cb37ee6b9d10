"""Runs MaxText 0.2.7's own trainer, with a saved plan in place of its training step's `jax.jit`.

    python examples/maxtext_train.py PLAN [CONFIG.yml] [KEY=VALUE ...]

PLAN is the file, or `search` to plan in the job, or `jit` to change nothing. The rest is MaxText's
own command line, after any settings in the variable MAXTEXT. docs/maxtext.md has a whole run.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import maxtext
from absl import app
from maxtext.trainers.pre_train import train
from maxtext.utils import train_utils

import planner


class JaxWithPlan:
    """Stands for the module `jax` where MaxText jits its steps, so that no file of it changes."""

    def __init__(self, plan: str) -> None:
        named = {"jit": jax.jit, "search": planner.search}
        self.for_training = named.get(plan, partial(planner.load, plan))

    def jit(self, step: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        is_training = getattr(step, "__name__", "") == "train_step"
        return (self.for_training if is_training else jax.jit)(step, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(jax, name)


if __name__ == "__main__":
    if len(sys.argv) < 2 or "=" in sys.argv[1] or sys.argv[1].endswith(".yml"):
        sys.exit(__doc__)
    program, plan, *settings = sys.argv
    config = str(Path(maxtext.__file__).parent / "configs" / "base.yml")
    if settings and settings[0].endswith(".yml"):
        config = settings.pop(0)
    train_utils.jax = JaxWithPlan(plan)
    app.run(train.main, [program, config, *os.getenv("MAXTEXT", "").split(), *settings])
