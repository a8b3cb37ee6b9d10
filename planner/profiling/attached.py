"""Describes the attached devices, as the base of a profile that is about to be measured."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from planner import compat
from planner.backend import registry
from planner.backend.contract import usable_memory
from planner.backend.generic import guessed_profile
from planner.errors import PlannerError
from planner.hardware import figures
from planner.hardware.profile import Profile
from planner.profiling import journal, text
from planner.profiling.fitting import check_base
from planner.profiling.journal import Journal
from planner.target import lookup

_MOST_IN_HOST = 16
"""A domain of more GPUs than this is a rack of several hosts."""


def base_for(devices: Sequence[Any], given: Profile | None) -> Profile:
    """The profile to start from: `given`, or else the backend's for these devices, or guesses.
    It gets the devices' kind, and the figures that they report, such as their memory."""
    kinds = sorted({device.device_kind for device in devices})
    if len(kinds) > 1:
        raise PlannerError(
            f"The devices are of several kinds ({', '.join(kinds)}), and a profile describes "
            "one. Hide the others from JAX."
        )
    backend, types = registry.backend_of(devices[0]), registry.device_types(devices[0])
    platform = next((name for name in types if name in backend.device_types), types[0])
    if given is not None and given.platform not in (None, *types):
        raise PlannerError(
            f"The base profile {given.name} is for {given.platform}, and JAX's devices here are "
            f"{platform}. Leave out --base, or check that JAX finds your devices."
        )
    known = backend.profile_for(devices)
    base = given or known or _guessed(devices)
    check_base(base)
    # The backend has read some figures from the devices, such as their memory.
    now, recorded = figures.of(known or base), figures.of(figures.as_recorded(known or base))
    read = {name: value for name, value in now.items() if value != recorded[name]}
    if memory := usable_memory(devices):
        read["memory_bytes"] = memory
    base = figures.as_read(base, read)
    return dataclasses.replace(
        base,
        backend=base.backend or backend.name,
        platform=base.platform or platform,
        device_kinds=base.device_kinds if kinds[0] in base.device_kinds else tuple(kinds),
        curves=() if read.keys() - {"memory_bytes"} else base.curves,
    )


def _guessed(devices: Sequence[Any]) -> Profile:
    backend = registry.backend_of(devices[0])
    per_process = max(Counter(device.process_index for device in devices).values())
    domains = Counter(compat.partition_of(device) for device in devices)
    per_domain = per_process if None in domains else max(domains.values())
    per_host = per_domain if per_domain <= _MOST_IN_HOST else per_process
    extra: dict[str, Any] = {"devices_per_host": per_host} if per_host > 1 else {}
    if "launch_seconds" in backend.extra_fields:
        extra["launch_seconds"] = 1e-5
    guess = dataclasses.replace(guessed_profile(devices), backend=backend.name, extra=extra)
    if per_domain > per_host:
        rack = dataclasses.replace(guess.links[0], devices=per_domain)
        guess = dataclasses.replace(guess, links=(rack, *guess.links[1:]))
    try:
        lookup.backend_for(guess).topology(guess, devices)
    except PlannerError:
        return dataclasses.replace(guess, backend=registry.GENERIC.name)
    return guess


def opened(path: Path, base: Profile, devices: Sequence[Any]) -> Journal:
    """Start the journal at `path`, keeping any measurements that it has of this same machine."""
    machine = {
        "devices": len(devices),
        "kind": devices[0].device_kind,
        "processes": jax.process_count(),
        "jax": jax.__version__,
    }
    record = Journal(base, machine)
    if path.exists() and any(lines := text.lines(path)):
        remedy = "Move it away to start afresh, or choose another output."
        if not journal.is_journal(lines):
            raise PlannerError(f"{path} is in the way, and holds no measurements. {remedy}")
        old = journal.parse(str(path), lines)
        if old.machine != machine:
            raise PlannerError(
                f"{path} was measured on {old.where}, and this is {record.where}. {remedy}"
            )
        if [link.name for link in old.base.links] != [link.name for link in base.links]:
            raise PlannerError(f"{path} was measured with the base {old.base.name}. {remedy}")
        record.samples = old.samples
    journal.start(path, record)
    return record
