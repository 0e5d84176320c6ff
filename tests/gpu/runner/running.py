"""Runs steps in processes of their own, several at a time, until the time is up."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import ROOT

STEP_SECONDS = 300


class Step(NamedTuple):
    name: str
    command: list[str]
    env: dict[str, str]
    log: Path
    alone: bool  # a benchmark, whose figures other work would spoil


class Ended(NamedTuple):
    step: Step
    status: int | None  # None if it ran for too long
    seconds: float


def _start(step: Step) -> subprocess.Popen[bytes]:
    with step.log.open("wb") as log:
        return subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | step.env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its ranks, since one that stays could keep a kernel spinning."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(
    steps: Sequence[Step], jobs: int, end: float, limit: float = STEP_SECONDS
) -> Generator[Ended, None, None]:
    """Yields each step as it ends. One that is still running at `end` is stopped, and left out."""
    waiting = list(steps)
    running: dict[subprocess.Popen[bytes], tuple[Step, float]] = {}

    def has_room_for(step: Step) -> bool:
        together = [step, *(other for other, _ in running.values())]
        return len(together) <= (1 if any(each.alone for each in together) else jobs)

    try:
        while (waiting or running) and time.monotonic() < end:
            while waiting and has_room_for(waiting[0]):
                step = waiting.pop(0)
                running[_start(step)] = step, time.monotonic()
            time.sleep(0.05)
            for process, (step, start) in list(running.items()):
                status, seconds = process.poll(), time.monotonic() - start
                if status is not None or seconds > limit:
                    _stop(process)
                    del running[process]
                    yield Ended(step, status, seconds)
    finally:
        for process in running:
            _stop(process)
