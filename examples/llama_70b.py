"""An AdamW step with the sizes of Llama 3.1 70B, as shapes alone. From the root of a checkout:

planner search examples/llama_70b.py:setup --cluster tpu-v5p --mesh data=32,model=8 --explain
"""

import dataclasses

from benchmarks.models import llama

CONFIG = dataclasses.replace(
    llama.LLAMA_405B, layers=80, width=8192, hidden=28_672, heads=64, batch=256
)


def setup():
    """The step, its arguments, and options for `planner.search`."""
    case = llama.build(CONFIG, abstract=True)
    return case.step, case.args, {"donate_argnums": 0}
