"""Models written as their frameworks' users write them, with no sharding annotations.

Every module in `MODELS` has a frozen `Config` whose defaults are tiny, and
`build(config=Config(), *, abstract=False)`, which returns a `Case`. They name their activations'
dimensions with `hints.hint`, which does nothing unless a hand layout is being traced.
"""

from types import ModuleType

from benchmarks.models import decode, llama, mlp, moe, nnx_transformer, recommender, resnet, unet
from benchmarks.models.case import Case

MODELS: dict[str, ModuleType] = {
    "mlp": mlp,
    "nnx_transformer": nnx_transformer,
    "llama": llama,
    "moe": moe,
    "resnet": resnet,
    "unet": unet,
    "decode": decode,
    "recommender": recommender,
}

__all__ = ["MODELS", "Case"]
