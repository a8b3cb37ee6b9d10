"""What `planner profile measure` does."""

import sys
import time
from argparse import Namespace
from functools import partial

import jax

from planner.backend.optimization import OFFLOAD
from planner.cli import outputs
from planner.cli.profile_actions import base_named, save, warn
from planner.errors import PlannerError
from planner.hardware import figures
from planner.profiling import attached, journal, lockstep
from planner.profiling.host import host_figures
from planner.profiling.journal import Probe
from planner.profiling.kernels import ProbeRunner
from planner.profiling.measuring import measure
from planner.profiling.probes import probes
from planner.progress import Bar
from planner.target import lookup

# The fit comes out of the budget too: this share of it, up to so many seconds.
_FITTING_SHARE = 0.15
_FITTING_SECONDS = 8.0
_LOG_SECONDS = 5.0  # Between updates of the progress, where it goes to a log that keeps each.


def run_measure(arguments: Namespace) -> None:
    """Time the devices, and save a fitted profile. The budget runs from `arguments.started`."""
    devices = _devices(arguments)
    # Waiting for the other processes is not measuring.
    started = time.monotonic() if jax.process_count() > 1 else arguments.started
    path, budget = journal.beside(arguments.output), arguments.budget
    written = {"The output": arguments.output, "The file of measurements": path}
    try:
        with outputs.guarded({} if jax.process_index() else written):
            given = None if arguments.base is None else base_named(arguments.base)
            base = attached.base_for(devices, given)
        backend = lookup.backend_for(base)
        topology = backend.topology(base, devices)
        machine, wanted = ProbeRunner(backend, topology, devices), probes(topology)
    except PlannerError:
        lockstep.check_alike(None)
        raise
    lockstep.check_alike(wanted)
    if any(each.name == OFFLOAD for each in backend.optimizations(topology)):
        base = figures.as_read(base, host_figures(devices))
    if jax.process_index():
        lockstep.follow(machine.run, wanted)
        return

    with lockstep.leading(machine.run, wanted) as run:
        record = attached.opened(path, base, devices)
        _say(f"Timing {record.where} for up to {budget:g} s, into {path}.")
        if record.samples:
            _say(f"Resuming after {len(record.samples)} measurements that are there already.")
        if len(devices) == 1:
            warn(["With one device no collective can be timed. On CPU, give --cpu-devices."])
        left = started + budget - min(_FITTING_SECONDS, _FITTING_SHARE * budget) - time.monotonic()
        try:
            with Bar(
                total=len(wanted),
                bar_format=f"[{{n}}/{{total}}, {{elapsed_s:.0f}} of {budget:g} s] {{desc}}",
                mininterval=0 if sys.stderr.isatty() else _LOG_SECONDS,
                miniters=1,
            ) as bar:
                missed = measure(run, wanted, record, path, left, partial(_show, bar))
        except KeyboardInterrupt:
            _say(f"Stopped. {path} has everything so far: run the command again to go on.")
            raise
    if missed:
        _say(f"The time ran out with {missed} probes to go. Run the command again to add them.")
    timings = record.timings(str(path))
    if not timings.collectives and not timings.compute:
        raise PlannerError(f"Nothing was timed in {budget:g} s. Give a larger --budget.")
    save(base, timings, record.source, arguments)


def _devices(arguments: Namespace) -> list[jax.Device]:
    try:
        if arguments.cpu_devices:
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", arguments.cpu_devices)
        others = (arguments.coordinator, arguments.processes, arguments.process_id)
        if arguments.distributed or any(each is not None for each in others):
            lockstep.join(*others)
        return jax.devices()
    except RuntimeError as error:
        raise PlannerError(f"JAX could not start its devices: {error}") from None


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _show(bar: Bar, done: int, probe: Probe, seconds: float | None) -> None:
    if seconds is None:
        bar.write(f"{probe}: could not run", sys.stderr)
    else:
        bar.set_description_str(f"{probe}: {seconds * 1e6:,.1f} us", refresh=False)
    bar.update(done - bar.n)
