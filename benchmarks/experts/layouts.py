"""The hand layouts: names for the dimensions of each model's arrays, and mesh axes for the names.

The mesh's first axis has the slowest links, and its last the fastest. Activations are named in the
models themselves.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from benchmarks.models.hints import Axes

Layout: TypeAlias = dict[str, Axes]

_DECODER = {
    r"attention/(query|key|value)$": "embed heads",
    r"attention/out$": "heads_in embed",
    r"experts/(gate|up)$": "experts embed hidden",
    r"experts/down$": "experts hidden_in embed",
    r"mlp/(gate|up)$": "embed hidden",
    r"mlp/down$": "hidden_in embed",
    r"\bembed$": "_ columns",
    r"unembed$": "embed vocab",
    r"cache/": "cache_batch _ cache_heads _",
}
DIMENSIONS: dict[str, dict[str, str]] = {
    "nnx_transformer": {
        r"(query|key|value)/kernel": "embed heads _",
        r"out/kernel": "heads_in _ embed",
        r"up/kernel": "embed hidden",
        r"up/bias": "hidden",
        r"down/kernel": "hidden_in embed",
        r"embed/embedding": "vocab embed",
    },
    "llama": _DECODER,
    "moe": _DECODER,
    "resnet": {
        r"Block_\d+/Conv_0/kernel": "embed hidden",
        r"Block_\d+/BatchNorm_0/": "hidden",
        r"Block_\d+/Conv_1/kernel": "hidden_in embed",
        r"(Conv_2|Dense_0)/kernel": "embed _",
    },
    "unet": {
        r"convs/0/weight": "hidden embed _ _",
        r"convs/0/bias": "hidden _ _",
        r"norms/0/": "hidden",
        r"convs/1/weight": "embed hidden _ _",
        r"upsample/weight": "embed _ _ _",
    },
    "decode": _DECODER,
    "recommender": {r"large_tables/": "rows columns"},
}
"""By a pattern in an array's path, which its optimizer state matches too. The rest is whole."""


def _dense(every: Axes, *, fsdp: Axes = (), tensor: Axes = (), **others: Axes) -> Layout:
    """Megatron's splits over `tensor`, the batch over all other axes, and weights over `fsdp`."""
    batch = tuple(axis for axis in every if axis not in tensor)
    axes = {
        **dict.fromkeys(("batch", "cache_batch", "groups"), batch),
        **dict.fromkeys(("heads", "cache_heads", "hidden", "routed", "vocab"), tensor),
        "embed": fsdp,
        # FSDP avoids a weight's last dimension: a TPU would all-reduce such a gradient whole.
        **dict.fromkeys(("heads_in", "hidden_in"), tensor or fsdp),
        # A table that is split by columns is read in place, for all the ids of its group.
        "columns": (*tensor, *fsdp),
        "lookups": tuple(axis for axis in batch if axis not in fsdp),
    }
    return axes | others


def _data_parallel(every: Axes) -> dict[str, Layout]:
    found = {"DP": _dense(every), "FSDP": _dense(every, fsdp=every)}
    if len(every) > 1:
        found["HSDP"] = _dense(every, fsdp=every[1:])
    return found


def _size(mesh: Mapping[str, int], axes: Axes) -> int:
    return math.prod(mesh[axis] for axis in axes)


def _transformer(mesh: Mapping[str, int], config: Any) -> dict[str, Layout]:
    every = tuple(mesh)
    found = _data_parallel(every)
    for cut in range(len(every)):
        data, tensor = every[:cut], every[cut:]
        if getattr(config, "kv_heads", config.heads) % (ways := _size(mesh, tensor)):
            continue
        if not data:
            found[f"TP{ways}"] = _dense(every, tensor=tensor)
        elif cut == 1:
            found[f"DP x TP{ways}"] = _dense(every, tensor=tensor)
            found[f"FSDP x TP{ways}"] = _dense(every, fsdp=data, tensor=tensor, length=tensor)
        else:
            found[f"HSDP x TP{ways}"] = _dense(every, fsdp=data[1:], tensor=tensor, length=tensor)
    return found


def _mixture(mesh: Mapping[str, int], config: Any) -> dict[str, Layout]:
    every = tuple(mesh)
    outer, inner = every[:1], every[1:]
    found = {"DP": _dense(every), "FSDP": _dense(every, fsdp=every)}
    if config.experts % _size(mesh, every) == 0:
        found["EP"] = _dense(every, experts=every, groups=())
        found["EP + FSDP"] = _dense(every, fsdp=every, experts=every, groups=())
    if inner:
        ways, data, tensor = _size(mesh, inner), every[:-1], every[-1:]
        found[f"HSDP x EP{ways}"] = _dense(every, fsdp=inner, experts=inner, groups=outer)
        found[f"EP x TP{_size(mesh, tensor)}"] = _dense(
            every, tensor=tensor, experts=data, groups=()
        )
    return found


def _convolutional(mesh: Mapping[str, int], config: Any) -> dict[str, Layout]:
    every = tuple(mesh)
    found = _data_parallel(every)
    if len(every) > 1:
        found[f"DP x TP{mesh[every[-1]]}"] = _dense(every, tensor=every[-1:])
    return found


def _decoding(mesh: Mapping[str, int], config: Any) -> dict[str, Layout]:
    """Weights stay where they are. The cache is split by heads, and beyond that by batch."""
    every = tuple(mesh)
    found = {"DP": _dense(every)}
    for cut in range(len(every)):
        data, tensor = every[:cut], every[cut:]
        if config.model.kv_heads % (ways := _size(mesh, tensor)):
            continue
        found[f"DP x TP{ways}" if data else f"TP{ways}"] = _dense(every, tensor=tensor)
        if data and "2-D TP" not in found:
            cache = {"cache_batch": data, "cache_heads": tensor}
            wide = _dense(every, tensor=(*tensor, *data), **cache)
            found.setdefault(f"TP{_size(mesh, every)}", wide)
            widths = {"features": data, "residual": data, "columns": every}
            found["2-D TP"] = _dense(every, fsdp=data, tensor=tensor, batch=(), **widths)
    return found


def _tables(mesh: Mapping[str, int], config: Any) -> dict[str, Layout]:
    """The MLPs are data parallel, and so are small tables."""
    every = tuple(mesh)

    def split(rows: Axes, columns: Axes) -> Layout:
        return {"rows": rows, "columns": columns, "looked_up": rows, "batch": (*rows, *columns)}

    found = {
        "DP": dict.fromkeys(("batch", "lookups", "looked_up"), every),
        "rows": split(every, ()),
        "columns": split((), every),
    }
    if len(every) > 1:
        found["rows x columns"] = split(every[:1], every[1:])
        found["columns x rows"] = split(every[-1:], every[:-1])
    return found


_FAMILIES: dict[str, Callable[[Mapping[str, int], Any], dict[str, Layout]]] = {
    "nnx_transformer": _transformer,
    "llama": _transformer,
    "moe": _mixture,
    "resnet": _convolutional,
    "unet": _convolutional,
    "decode": _decoding,
    "recommender": _tables,
}


def layouts_for(model: str, config: Any, mesh: Mapping[str, int]) -> dict[str, Layout]:
    """Those that apply to a model of these sizes on a mesh of this shape, by name."""
    return _FAMILIES[model](mesh, config)
