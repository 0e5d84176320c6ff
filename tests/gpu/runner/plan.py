"""The steps of a run, the most telling first, and the command of each."""

import subprocess
import sys
from pathlib import Path

from . import ROOT, CannotRun

# A step takes the place of the first entry that its name starts with, or else that of REST.
DEMO, REST = "ncclink demo", "the other tests"
ORDER = (
    DEMO,
    "tests/cli/test_doctor.py",
    "tests/gpu/test_stream_order.py",
    "tests/gpu/test_training.py",
    "tests/test_examples.py",
    "tests/gpu/",
    "tests/test_docs.py",
    "tests/torch/test_borrowing.py",
    "tests/test_pairs.py",
    "tests/ops/test_tracing.py",
    "bench calls",
    "bench peers",
    "bench sweep",
    "tests/calls/test_collectives.py",
    REST,
    "tests/ops/test_order.py",  # slow to compile
    "bench ",
)
# What a rehearsal runs by default: one of each kind, among those that need no kernel.
REHEARSED = (
    DEMO,
    "test_a_jax_array",
    "test_barrier_waits_for_the_slowest_rank[gpu-cupy]",
    "bench calls",
    "bench sweep",
)
_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def _place(name: str) -> int:
    return next((i for i, start in enumerate(ORDER) if name.startswith(start)), ORDER.index(REST))


def steps() -> list[str]:
    from bench.__main__ import PARTS

    command = [*_PYTEST, "--collect-only", "-m", "gpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CannotRun(f"pytest cannot list the tests:\n{(done.stdout + done.stderr)[-4000:]}")
    tests = [
        line for line in done.stdout.splitlines() if line.startswith("tests/") and "::" in line
    ]
    return sorted([DEMO, *tests, *(f"bench {part}" for part in (*PARTS, "sweep"))], key=_place)


def is_benchmark(name: str) -> bool:
    return name.startswith("bench ")


def command_of(name: str, report: Path, rehearsal: bool) -> list[str]:
    """A test or a benchmark writes its details to `report`."""
    if name == DEMO:
        return [sys.executable, "-m", "ncclink", "demo"]
    if name == "bench sweep":
        options = [f"--json={report}", f"--plot={report}.png", *["--largest=4"] * rehearsal]
        return [sys.executable, "-m", "bench.sweep", *options]
    if is_benchmark(name):
        options = [f"--only={name.split()[1]}", f"--json={report}", *["--rounds=1"] * rehearsal]
        return [sys.executable, "-m", "bench", *options]
    return [*_PYTEST, "--tb=short", f"--junitxml={report}", f"--basetemp={report}.files", name]


def takes_stand_ins(name: str) -> bool:
    """CuPy cannot allocate on them, so in a rehearsal the others run as they do with no GPU."""
    return name == "bench sweep" or "::" in name
