import dataclasses
import itertools

import jax
import numpy as np
import pytest

from planner import PlannerError, Profile, backends
from planner.backend import Request
from planner.backend.contract import host_memory
from planner.hardware import figures
from planner.hardware.calibration import GROUP, laid_out
from planner.hardware.collectives import KINDS
from planner.profiling import attached, journal, text
from planner.profiling.fitting import fit
from planner.profiling.host import host_figures
from planner.profiling.journal import MATMUL, MEMORY, Journal
from planner.profiling.kernels import ProbeRunner, batch
from planner.profiling.measuring import measure
from planner.profiling.probes import groups, probes
from tests.backend.fakes import gpus, tpus
from tests.profiling.samples import BASE, TRUE, seconds

CUDA = backends()["cuda"]
PROBES = probes(CUDA.topology(BASE, Request(num_hosts=2)))
REAL = dataclasses.replace(
    TRUE,
    flops={"default": 5e14, "float32": 7e13, "float16": 4e14},
    memory_bandwidth=1.3e12,
    matmul_latency=5e-6,
)


class Simulated:
    """A machine with known figures, whose calls cost far more than a small operation does."""

    def __init__(self, seed=0, compile_seconds=0.05, dies_at=None):
        self.now, self.calls, self.compiled = 0.0, 0, set()
        self.compile_seconds, self.dies_at = compile_seconds, dies_at
        self.rng = np.random.default_rng(seed)
        self.known = {}

    def once(self, probe):
        costs = CUDA.cost_model(laid_out(REAL, probe.group))
        if probe.what in KINDS:
            return costs.collective_seconds(probe.what, GROUP, probe.nbytes)
        return costs.compute_seconds(*np.array([[probe.flops], [probe.nbytes]]), probe.dtype)[0]

    def run(self, probe, trips):
        self.calls += 1
        if self.calls == self.dies_at:
            raise KeyboardInterrupt
        spent = 5e-4 * self.rng.lognormal(0, 0.2)
        if probe not in self.known:
            self.known[probe] = self.once(probe)
            spent += self.compile_seconds
        spent += trips * batch(probe) * self.known[probe] * self.rng.lognormal(0, 0.04)
        spent += 0.02 * (self.rng.random() < 0.03)  # something else ran
        self.now += spent
        return spent

    def measure(self, path, budget=120, record=None, wanted=PROBES):
        record = record or Journal(BASE, {})
        journal.start(path, record)
        missed = measure(self.run, wanted, record, path, budget, lambda *_: None, lambda: self.now)
        return record, missed


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(journal.os, "fsync", lambda _: None)
    return tmp_path / "raw.jsonl"


def saved(path):
    return journal.parse(str(path), text.lines(path))


def test_known_figures_are_recovered_from_noisy_timings(path):
    record, _ = Simulated().measure(path)
    assert saved(path) == record
    profile = fit(BASE, saved(path).timings(), "Simulated.", judged=False)
    assert figures.of(profile) == pytest.approx(figures.of(REAL), rel=0.1)
    errors = [
        abs(seconds(profile, *case) / seconds(REAL, *case) - 1)
        for kind, size in itertools.product(KINDS, (0, 3e6, 2**33))
        for case in [(kind, 8, 1, size), (kind, 64, 8, size)]
    ]
    assert np.median(errors) < 0.03 and max(errors) < 0.2


@pytest.mark.parametrize(("budget", "compile_seconds"), [(10, 0.05), (120, 1.5)])
def test_a_short_budget_is_kept_and_still_covers_everything_coarsely(path, budget, compile_seconds):
    machine = Simulated(compile_seconds=compile_seconds)
    record, missed = machine.measure(path, budget)
    assert missed and 0.9 * budget < machine.now <= budget
    timed = {(probe.what, probe.group.link) for probe in record.samples}
    assert timed == {*itertools.product(KINDS, ("nvlink", "network")), (MATMUL, ""), (MEMORY, "")}


def test_a_run_that_is_stopped_loses_nothing_and_repeats_nothing(path):
    with pytest.raises(KeyboardInterrupt):
        Simulated(dies_at=200).measure(path)
    with path.open("a") as file:
        file.write('{"what": "all_red')
    before = saved(path)
    kept = dict(before.samples)
    assert len(kept) > 10 and "truncated" in before.warnings[0]
    machine = Simulated(seed=1)
    machine.measure(path, record=before, wanted=PROBES[:30])
    after = saved(path)
    assert list(after.samples) == PROBES[:30] and not after.warnings
    assert kept.items() <= after.samples.items() and not kept.keys() & machine.known.keys()


def test_a_probe_that_does_not_fit_in_memory_is_passed_over(path):
    class Small(Simulated):
        def once(self, probe):
            if probe.what == MATMUL:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            return super().once(probe)

    record, missed = Small().measure(path, wanted=PROBES[:20])
    assert not missed and not record.timings().compute and record.timings().collectives


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"seconds": [', '"seconds": [-', r"line 2: seconds\[0\] must be"),
        ('"seconds": [', '"seconds": [NaN, ', r"line 2: seconds\[0\] must be"),
        ('"seconds"', '"secnods"', "line 2: .*Did you mean 'seconds'"),
        ('"seconds"', "seconds", "line 2 is not valid JSON"),
        ('"seconds": [', '"seconds": ' + "[" * 10**5, "line 2 is not valid JSON"),
        ('measurements": 1', 'measurements": 2', "line 1: .*Upgrade"),
    ],
    ids=lambda value: value[:14],
)
def test_damaged_measurements_are_refused_with_their_line(path, old, new, message):
    Simulated().measure(path, wanted=PROBES[:3])
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(PlannerError, match=message):
        saved(path)


def test_another_machines_measurements_are_not_added_to(path):
    attached.opened(path, BASE, gpus(1, 8))
    before = path.read_text()
    with pytest.raises(PlannerError, match=r"measured on 8 x NVIDIA.*this is 4 x"):
        attached.opened(path, BASE, gpus(1, 4))
    assert path.read_text() == before


def test_groups_cross_each_kind_of_link():
    found = groups(CUDA.topology(BASE, Request(num_hosts=4)))
    assert [str(group) for group, rank in found.items() if rank == 0] == [
        "8 nvlink",
        "4 network x 8 nvlink",
    ]
    assert {"2 nvlink", "4 nvlink", "4 network", "2 network x 8 nvlink"} < set(map(str, found))
    tpu = backends()["tpu"]
    found = groups(tpu.topology(Profile.load("tpu-v5e"), tpus((4, 4), slices=2)))
    assert {"4 ici", "4 ici x 4 ici", "2 dcn", "2 dcn x 4 ici x 4 ici"} < set(map(str, found))


@pytest.mark.parametrize(
    ("devices", "backend"),
    [
        (gpus(2, 4, kind="NVIDIA X9"), "cuda"),
        (gpus(2, 4, kind="Instinct", version="rocm 6"), "generic"),
        (tpus((2, 4), kind="TPU v9"), "generic"),
    ],
)
def test_devices_that_nobody_knows_get_a_base(devices, backend):
    base = attached.base_for(devices, None)
    assert (base.backend, base.device_kinds) == (backend, (devices[0].device_kind,))
    assert backends()[backend].topology(base, devices).num_devices == 8
    with pytest.raises(PlannerError, match="is for cpu"):
        attached.base_for(devices, Profile.load("cpu"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_probe_holds_just_its_collective(kind):
    cpu = backends()["cpu"]
    topology = cpu.topology(Profile.load("cpu"), jax.devices())
    machine = ProbeRunner(cpu, topology, jax.devices())
    probe = next(p for p in probes(topology) if (p.what, p.group.devices) == (kind, 4))
    [sent] = cpu.collectives(machine.compiled(probe), machine.mesh(probe.group))
    assert (sent.kind, sent.axes, sent.bytes, sent.trips) == (
        kind,
        GROUP,
        probe.nbytes,
        batch(probe),
    )


def test_the_hosts_memory_and_link_become_figures_of_the_profile():
    found = host_figures(jax.devices()[:2], 2**20)
    profile = figures.as_read(Profile.load("cpu"), found)
    assert 1e6 < profile.host_bandwidth == found["host_bandwidth"] < 1e13
    assert profile.host_memory_bytes == host_memory() // 2 > 2**28
