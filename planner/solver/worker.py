"""The child process that runs large programs, so that its parent can end one at any moment.

Parent and child exchange messages of plain arrays over the child's standard input and output.
"""

import io
import json
import os
import queue
import signal
import sys
import threading
from dataclasses import fields
from typing import IO, Any

import numpy as np
from scipy import sparse

from planner.errors import PlannerError
from planner.solver.highs import run_highs
from planner.solver.memory import Memory
from planner.solver.program import Outcome, Program, Request
from planner.solver.pulp_bridge import run_pulp


def send(stream: IO[bytes], **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    stream.write(buffer.tell().to_bytes(8, "little"))
    stream.write(buffer.getbuffer())
    stream.flush()


def receive(stream: IO[bytes]) -> dict[str, Any] | None:
    """Returns the next message, or `None` if the other side has gone."""
    length = int.from_bytes(stream.read(8), "little")
    data = stream.read(length)
    if not length or len(data) < length:
        return None
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return {name: array if array.ndim else array.item() for name, array in archive.items()}


def send_task(stream: IO[bytes], program: Program, request: Request, solver: str) -> None:
    """Asks for a solve by HiGHS if `solver` is empty, else by the PuLP solver in that JSON."""
    matrix = program.matrix
    send(
        stream,
        solver=solver,
        offsets=program.offsets,
        costs=program.costs,
        steps=program.steps,
        start=program.start,
        data=matrix.data,
        indices=matrix.indices,
        indptr=matrix.indptr,
        height=matrix.shape[0],
        **{f"memory_{f.name}": getattr(program.memory, f.name) for f in fields(Memory)},
        **request._asdict(),
    )


def _run(task: dict[str, Any]) -> Outcome:
    shape = (task["height"], len(task["costs"]))
    matrix = sparse.csc_array((task["data"], task["indices"], task["indptr"]), shape=shape)
    memory = Memory(*(task[f"memory_{field.name}"] for field in fields(Memory)))
    program = Program(task["offsets"], task["costs"], matrix, memory, task["steps"], task["start"])
    request = Request(*(task[name] for name in Request._fields))
    if not task["solver"]:
        return run_highs(program, request, threading.Event())
    import pulp

    solver = pulp.getSolverFromDict(json.loads(task["solver"]))
    solver.tmpDir = os.environ["TMPDIR"]
    return run_pulp(program, request, solver)


def main() -> None:
    """Serves tasks until standard input closes, which it also does if the parent dies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A solver's log must not mix with the replies.
    tasks: queue.Queue[dict[str, Any]] = queue.Queue()

    def listen() -> None:
        while task := receive(sys.stdin.buffer):
            tasks.put(task)
        if os.name == "posix" and os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            send(replies, **_run(tasks.get())._asdict())
        except PlannerError as error:
            send(replies, error=str(error))


if __name__ == "__main__":
    main()
