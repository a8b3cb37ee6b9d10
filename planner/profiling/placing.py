"""Finds where on a profile's hardware a logged group of devices lay."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from planner.backend.contract import Backend
from planner.errors import PlannerError
from planner.hardware import hosts
from planner.hardware.calibration import group_of
from planner.hardware.curves import Group
from planner.hardware.profile import Profile
from planner.hardware.topology import Request
from planner.profiling.timings import CollectiveTiming, Ranks


def with_hosts_of(profile: Profile, size: int) -> Profile:
    """The profile with `size` devices in a host. A link that joined one host still does."""
    old, links = hosts.devices_per_host(profile), list(profile.links)
    if (
        links
        and links[0].devices is not None
        and (links[0].devices == old or links[0].devices < size)
    ):
        links[0] = dataclasses.replace(links[0], devices=size)
    extra = {**profile.extra, "devices_per_host": size}
    return dataclasses.replace(profile, links=tuple(links), extra=extra)


def placed(
    timings: Sequence[CollectiveTiming], profile: Profile, backend: Backend
) -> list[CollectiveTiming]:
    """The timings of two devices or more, each with a `Group`."""
    groups: dict[Ranks | Group, Group] = {}
    links = {link.name for link in profile.links}
    for timing in timings:
        if timing.group in groups:
            continue
        try:
            if isinstance(timing.group, Ranks):
                groups[timing.group] = place(timing.group, profile, backend)
            elif unknown := {level.link for level in timing.group.levels} - links:
                raise PlannerError(f"It has no link named {min(unknown)!r}.")
            else:
                groups[timing.group] = timing.group
        except PlannerError as error:
            raise PlannerError(
                f"{timing.where}: the base profile {profile.name} has no such group of "
                f"{timing.group.devices} devices. {error} Or choose another base."
            ) from None
    found = [dataclasses.replace(each, group=groups[each.group]) for each in timings]
    return [each for each in found if each.group.devices > 1]


def place(ranks: Ranks, profile: Profile, backend: Backend) -> Group:
    """The innermost devices of the smallest cluster that holds them."""
    errors = []
    for request in _requests(ranks):
        try:
            topology = backend.topology(profile, request)
        except PlannerError as error:
            errors.append(error)
            continue
        mesh = {"rest": topology.num_devices // ranks.devices, "group": ranks.devices}
        topology = topology.with_mesh(mesh)
        return group_of(topology, topology.spans(["group"]))
    raise errors[0]


def _requests(ranks: Ranks) -> Iterator[Request]:
    if ranks.per_host:
        # A ragged group is taken as more hosts that are all alike.
        hosts = ranks.devices // math.gcd(ranks.devices, ranks.per_host)
        yield Request(ranks.devices, 1 if ranks.devices < ranks.per_host else hosts)
    for times in (1, 2, 4, 8):
        yield Request(ranks.devices * times)
