"""Builds the checkout, runs the GPU tests and the benchmark, and writes the results.

The exit status is 0 if all is well, 1 after a failure or a missed target, 2 if it cannot run, and
3 if work is left. Then the same command goes on where this one stopped.

It needs one GPU, a C compiler, and a Python (PYTHON, or else python3) with torch, CuPy, NumPy,
Cython, setuptools, cloudpickle, hypothesis, pytest, pytest-timeout and pytest-xdist. A step that
needs more is skipped by name. It needs no network, and ignores NCCL's variables. A test fails after
five minutes.

The results file has these keys:

- ran_on: "real GPUs", or a sentence that says that this was a rehearsal, whose steps count as
  rehearsed and never as passed
- code: a hash of the sources, the tests and the benchmark
- hardware, versions: the GPUs and the processor; Python, NCCL, the driver and the packages
- summary: the number of steps with each outcome
- steps: each finished step's outcome and seconds, with the reason for a skip, the end of the output
  after a failure, and a benchmark's figures
- left: the steps that have not finished, in order

A failed step is not run again. If the code, the hardware or a version has changed, the run starts
afresh, and the old file gets ".previous" added to its name.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support import LOOPBACK

from . import ROOT, CannotRun, building, machine, steps
from .results import ON_GPUS, REHEARSAL, Results

_FAILED, _CANNOT_RUN, _WORK_IS_LEFT = 1, 2, 3


def _read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=".ci/gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--results", type=Path, metavar="FILE", help="default: gpu-results.json in the checkout")
    add("--minutes", type=float, default=9, help="when to stop, with the build (default: 9)")
    add("--jobs", type=int, help="tests at a time (default: one for 4 cores, at most 4)")
    add("--only", action="append", metavar="TEXT", help="run the steps with this in their names")
    add("--build", type=Path, metavar="FOLDER", help="default: under build/gpu in the checkout")
    add("--rehearse", action="store_true", help="try this script on the simulated GPU")
    options = parser.parse_args()
    if options.jobs is None:
        options.jobs = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
    if options.jobs < 1 or not options.minutes >= 0:
        parser.error("--jobs must be at least 1, and --minutes at least 0")
    default = "rehearsal-results.json" if options.rehearse else "gpu-results.json"
    options.results = options.results or ROOT / default
    options.only = options.only or [""]
    return options


def main() -> int:
    start, options = time.monotonic(), _read_options()
    for name in list(os.environ):  # the tests import torch hundreds of times, and need no settings
        if name.startswith(("NCCL_", "NCCLINK_", "PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE")):
            del os.environ[name]
    os.environ |= LOOPBACK
    if not options.rehearse:
        machine.require_gpu()
    building.build(options.build and options.build.resolve())
    if options.rehearse:
        from tests import doubles

        os.environ |= doubles.simulated_gpus(1)
    subject: dict[str, Any] = {
        "ran_on": REHEARSAL if options.rehearse else ON_GPUS,
        "code": building.digest(building.EVERYTHING),
    } | machine.describe()
    print(f"Running on {subject['ran_on']}")
    print(f"NCCL {subject['versions']['NCCL']}, with {subject['hardware']['two_ranks']}")
    results = Results(options.results, subject, steps.list_steps)

    def chosen(names: list[str]) -> list[str]:
        return [name for name in names if any(text in name for text in options.only)]

    for text in options.only:
        if not any(text in name for name in (*results.steps, *results.left)):
            raise CannotRun(f"no step has {text!r} in its name")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    end = start + 60 * options.minutes
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder:
        for name, entry in steps.run(chosen(results.left), options.jobs, end, Path(folder)):
            results.add(name, entry)
            print(f"{entry['outcome']:<9} {entry['seconds']:4.0f} s  {name}", flush=True)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in results.summary().items())
    print(f"On {subject['ran_on']}: {counts}. The results are in {results.path}")
    if chosen(results.left):
        print("Work is left: run the same command again.")
        return _WORK_IS_LEFT
    return _FAILED if any(each["outcome"] in steps.BAD for each in results.steps.values()) else 0


try:
    sys.exit(main())
except CannotRun as error:
    print(f".ci/gpu: {error}", file=sys.stderr)
    sys.exit(_CANNOT_RUN)
