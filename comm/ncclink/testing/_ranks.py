"""Starts and watches the processes of `testing.run`."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from .._base._errors import Error
from .._base._waiting import Deadline
from .._rendezvous._launchers import LAUNCHER_VARIABLES
from ._placement import Placement

_GRACE = 0.5  # after one rank fails, the cause may still be on its way from another
# The import path comes first, since ncclink itself may only be found through it.
_RANK_PROGRAM = """
import sys
folder, sys.path[:], sys.argv[1:] = sys.argv[1], sys.argv[2:], []
from ncclink.testing._rank_main import main
main(folder)
"""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run_on_gpus(
    fn: Callable[..., Any],
    placement: Placement,
    timeout: float,
    env: Mapping[str, str] | None = None,
) -> list[Any]:
    """As `testing.run` with `host=False`, but there may be more ranks than GPUs."""
    environment, deadline = {**os.environ, **(env or {})}, Deadline("testing.run", timeout)
    return run_ranks(fn, placement.ranks, environment, deadline, placement.environment)


def run_ranks(
    fn: Callable[..., Any],
    count: int,
    environment: Mapping[str, str],
    deadline: Deadline,
    only_for: Callable[[int], dict[str, str]] = lambda _rank: {},
) -> list[Any]:
    shared = {
        name: value
        for name, value in environment.items()
        if name not in LAUNCHER_VARIABLES and not name.startswith("TORCHELASTIC_")
    }
    shared |= {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = str(_free_port())
    with tempfile.TemporaryDirectory(prefix="ncclink-") as name:
        folder = Path(name)
        (folder / "function").write_bytes(cloudpickle.dumps(fn))
        command = [sys.executable, "-c", _RANK_PROGRAM, name, *map(str, sys.path)]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(count):
                own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | only_for(rank)
                processes.append(subprocess.Popen(command, env=own, stdin=subprocess.DEVNULL))
            _watch(processes, folder, deadline)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.wait()
        return [pickle.loads((folder / f"result-{r}").read_bytes()) for r in range(count)]


def _watch(processes: list[subprocess.Popen[bytes]], folder: Path, deadline: Deadline) -> None:
    while True:
        running = [rank for rank, process in enumerate(processes) if process.poll() is None]
        if (failure := _first_failure(processes, folder)) is not None:
            time.sleep(_GRACE)
            raise _first_failure(processes, folder) or failure
        if not running:
            return
        deadline.pause(f"ranks {running} to finish")


def _first_failure(processes: list[subprocess.Popen[bytes]], folder: Path) -> BaseException | None:
    """A rank that died goes before one that raised, since its death makes its peers raise."""
    raised: list[tuple[float, bytes, str, int]] = []
    for rank, process in enumerate(processes):
        status = process.poll()
        report = folder / f"error-{rank}"
        if report.exists():
            failed_at, pickled, trace = pickle.loads(report.read_bytes())
            raised.append((failed_at, pickled, trace, rank))
        elif status is not None and status < 0:
            return Error(f"testing.run: rank {rank} was killed by {signal.Signals(-status).name}")
        elif status is not None and (status or not (folder / f"result-{rank}").exists()):
            return Error(f"testing.run: rank {rank} exited early, with status {status}")
    if not raised:
        return None
    _, pickled, trace, rank = min(raised)
    error: BaseException
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = Error(f"testing.run: {trace.splitlines()[-1]}")
    error.add_note(f"Raised on rank {rank}:\n{trace}")
    return error
