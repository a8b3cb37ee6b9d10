"""Stand-ins for devices that are not here, with the attributes that the real ones have."""

import itertools
from types import SimpleNamespace


def gpus(hosts, per_host, kind="NVIDIA H100 80GB HBM3", version="PJRT C API\ncuda 12090"):
    return [
        SimpleNamespace(
            id=i,
            process_index=i // per_host,
            local_hardware_id=i % per_host,
            platform="gpu",
            device_kind=kind,
            client=SimpleNamespace(platform_version=version),
        )
        for i in range(hosts * per_host)
    ]


def tpus(shape, slices=1, kind="TPU v5 lite"):
    places = itertools.product(range(slices), *map(range, shape))
    return [
        SimpleNamespace(
            id=i,
            process_index=i // 4,
            platform="tpu",
            device_kind=kind,
            slice_index=index,
            coords=[*coords, 0][:3],
            core_on_chip=0,
        )
        for i, (index, *coords) in enumerate(places)
    ]
