"""The steps of a run, the most telling first: the tests for GPUs, and the benchmark's parts."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from . import ROOT, CannotRun

# A step takes the place of the longest entry that its name starts with.
ORDER = (
    *("tests/cli/", "tests/gpu/", "tests/test_", "bench calls", "bench peers", "bench sweep"),
    *("tests/", "tests/ops/test_order.py", "bench "),
)
BAD = ("failed", "missed a target")
Entry = dict[str, Any]
_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--slow", "-m", "gpu"]
_TEST_SECONDS, _SECONDS_TO_REPORT, _KEPT_OUTPUT = 300, 15, 8000


def list_steps() -> list[str]:
    from bench.__main__ import PARTS

    done = subprocess.run([*_PYTEST, "--co"], cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CannotRun(f"pytest cannot list the tests:\n{(done.stdout + done.stderr)[-4000:]}")
    tests = [
        line for line in done.stdout.splitlines() if line.startswith("tests/") and "::" in line
    ]
    return sorted([*tests, *(f"bench {part}" for part in (*PARTS, "sweep"))], key=_place)


def _place(name: str) -> int:
    return ORDER.index(max(filter(name.startswith, ORDER), key=len))


def run_until(end: float, command: list[str], log: Path) -> int | None:
    """Returns the exit status, or None if the time ran out. pytest then still writes its report."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, process_group=0)
    try:
        return process.wait(end - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_REPORT)
        return None
    finally:  # with its ranks, since one that stayed could keep a kernel spinning
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_tests(report: Path) -> Iterator[tuple[str, Entry]]:
    for case in ElementTree.parse(report).iterfind(".//testcase[@classname]"):
        entry: Entry = {"outcome": "passed", "seconds": round(float(case.get("time", 0)), 1)}
        if case.find("failure") is not None or case.find("error") is not None:
            output = "\n".join(case.itertext())[-_KEPT_OUTPUT:]
            entry |= {"outcome": "failed", "output": output.splitlines()}
        elif (skipped := case.find("skipped")) is not None:
            entry |= {"outcome": "skipped", "reason": skipped.get("message")}
        yield f"{case.attrib['classname'].replace('.', '/')}.py::{case.get('name')}", entry


def read_benchmark(status: int, report: Path, log: Path) -> Entry:
    figures: Entry = json.loads(report.read_text()) if report.exists() else {"rows": []}
    if status and any(row.get("met") is False for row in figures["rows"]):
        return {"outcome": "missed a target"} | figures
    if status:
        output = log.read_text(errors="replace")[-_KEPT_OUTPUT:]
        return {"outcome": "failed", "output": output.splitlines()}
    if all(row.get("skipped") for row in figures["rows"]):
        return {"outcome": "skipped", "reason": "; ".join(r["measured"] for r in figures["rows"])}
    return {"outcome": "passed"} | figures


def run(names: list[str], jobs: int, end: float, folder: Path) -> Iterator[tuple[str, Entry]]:
    """Yields the steps that end in time. A benchmark runs alone, or other work would spoil it."""
    batches = itertools.groupby(names, lambda name: name.partition("bench ")[2])
    for number, (part, batch) in enumerate(batches):
        report, log, start = folder / f"{number}", folder / f"{number}.log", time.monotonic()
        if start >= end:
            return
        if not part:
            options = [f"-n{jobs}", f"--timeout={_TEST_SECONDS}", "--tb=short", "--dist=load"]
            options += [f"--junitxml={report}", "-ojunit_logging=all"]
            if run_until(end, [*_PYTEST, *options, *batch], log) not in (None, 0, 1):
                raise CannotRun(f"pytest has failed:\n{log.read_text()[-_KEPT_OUTPUT:]}")
            yield from read_tests(report) if report.exists() else ()
            continue
        program = (
            ["bench.sweep", f"--plot={report}.png"]
            if part == "sweep"
            else ["bench", "--only", part]
        )
        status = run_until(end, [sys.executable, "-m", *program, f"--json={report}"], log)
        if status is not None:
            seconds = round(time.monotonic() - start, 1)
            yield f"bench {part}", read_benchmark(status, report, log) | {"seconds": seconds}
