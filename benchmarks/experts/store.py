"""Compiles a module once, and keeps its text and the facts that were read from it in a folder."""

import gzip
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from benchmarks.experts.pricing import Facts
from benchmarks.xla_warnings import capture_warnings
from planner.backend import compiled as reader
from planner.target.resolving import Target

_HERE = Path(__file__).parent
_READERS = (
    *(_HERE / f"{name}.py" for name in ("flops", "kernels", "overlap", "pricing")),
    *(Path(reader.__file__).with_name(f"{name}.py") for name in ("compiled", "groups", "hlo")),
)
_COMPILERS = ("jax", "jaxlib", "libtpu", "jax-cuda12-pjrt", "jax-cuda13-pjrt")
_REFUSED = re.compile(r"memory space hbm|exceed\w* (available )?(hbm|memory)|of hbm", re.IGNORECASE)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@cache
def sources(*paths: Path) -> str:
    return digest(*(path.read_text() for path in paths))


@cache
def versions(*names: str) -> list[tuple[str, str]]:
    return [(name, each.version) for name in names for each in metadata.distributions(name=name)]


def compiler_of(target: Target) -> str:
    """Stands for all that decides a compile, but for the module."""
    options = {k: v for each in target.compile_with for k, v in each.compiler_options.items()}
    topology, profile = target.topology, target.profile
    hardware = profile.device_kinds, profile.memory_bytes, topology.grid, topology.places
    return digest(versions(*_COMPILERS), sorted(options.items()), hardware, str(target.mesh))


class Store:
    """Every file is written whole or not at all, so a run can stop anywhere and start again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def compile(
        self, target: Target, lowered: jax.stages.Lowered, run: Callable[[], jax.stages.Compiled]
    ) -> str:
        """The module's key. Calls `run` only for a module that has not been compiled before."""
        key = digest(compiler_of(target), lowered.as_text())
        if self.has(key):
            return key
        start = time.process_time()
        record: dict[str, Any] = {"peak": None, "rematerialized": 0}
        try:
            with capture_warnings() as complaints:
                module = run()
            text = module.as_text() or ""
            record = {"peak": reader.read_peak(module), "rematerialized": len(complaints)}
        except jax.errors.JaxRuntimeError as error:
            if not _REFUSED.search(text := str(error)):
                raise
        record["cpu_seconds"] = time.process_time() - start
        print(f"  compiled in {record['cpu_seconds']:.0f} CPU-seconds", file=sys.stderr)
        self._write(f"{key}.hlo.gz", gzip.compress(text.encode(), 3))
        self._write(f"{key}.json", json.dumps(record).encode())
        return key

    def has(self, key: str) -> bool:
        return (self._folder / f"{key}.json").exists()

    def text(self, key: str) -> str:
        """The compiled module, or the compiler's refusal."""
        return gzip.decompress((self._folder / f"{key}.hlo.gz").read_bytes()).decode()

    def facts(self, key: str, target: Target) -> Facts:
        """Reads the text again if the code that reads it has changed."""
        record = json.loads((self._folder / f"{key}.json").read_text())
        if record.get("reader") != sources(*_READERS):
            figures = record["peak"], record["rematerialized"]
            record |= Facts.read(self.text(key), target.device_mesh(), *figures).to_json()
            record["reader"] = sources(*_READERS)
            self._write(f"{key}.json", json.dumps(record).encode())
        return Facts.from_json(json.loads(json.dumps(record)))  # with lists, as a later run has

    def remember(self, recipe: str, make: Callable[[], str]) -> str:
        """The key that `make` gave for this recipe, which spares tracing the module again."""
        path = self._folder / f"{recipe}.key"
        if not (path.exists() and self.has(path.read_text())):
            self._write(path.name, make().encode())
        return path.read_text()

    def _write(self, name: str, data: bytes) -> None:
        partial = self._folder / f"{name}.{os.getpid()}.{time.monotonic_ns()}.partial"
        partial.write_bytes(data)
        partial.replace(self._folder / name)
