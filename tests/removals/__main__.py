"""Removes each wait and hold in turn, in a copy of the checkout, and expects a test to fail.

The exit status is 1 if the tests miss one.
"""

import argparse
import os
import queue
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.doubles import ROOT
from tests.removals.table import REMOVALS

_TESTS_FAILED, _SECONDS = 1, 120  # without a wait, a test may hang instead


def _run(copy, *command):
    env = os.environ | {"PYTHONPATH": str(copy / "comm"), "CFLAGS": "-O0"}
    return subprocess.run([sys.executable, *command], cwd=copy, env=env, capture_output=True)


def _build(copy):
    done = _run(copy, "setup.py", "build_ext", "--inplace")
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def _test(copy, names, *options):
    options = [*options, "-xq", "--slow", "-m", "not gpu", f"--timeout={_SECONDS}", "-k", names]
    return _run(copy, "-m", "pytest", *options)


def _is_noticed(copy, removal):
    path = copy / "comm" / removal.file
    source = path.read_text()
    start = removal.place(source)
    path.write_text(source[:start] + removal.without + source[start + len(removal.text) :])
    try:
        _build(copy)
        return _test(copy, removal.tests).returncode == _TESTS_FAILED
    finally:
        path.write_text(source)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.removals", description=__doc__)
    parser.add_argument("places", nargs="*", help="only those with this in their FILE:LINE")
    parser.add_argument("--jobs", type=int, default=3)
    options = parser.parse_args()
    named = [(f"{each.file}:{each.line()}", each) for each in REMOVALS]
    chosen = [pair for pair in named if any(text in pair[0] for text in options.places or [""])]
    copies = queue.SimpleQueue()

    def check(pair):
        copy = copies.get()
        try:
            noticed = _is_noticed(copy, pair[1])
        finally:
            copies.put(copy)
        print(
            f"{'noticed' if noticed else 'MISSED '} {pair[0]}  {pair[1].text.strip()}", flush=True
        )
        return noticed

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        first = Path(shutil.copytree(ROOT, Path(folder, "0"), ignore=shutil.ignore_patterns(".*")))
        _build(first)
        # A test that fails anyway would notice everything.
        every_test = " or ".join({removal.tests for _, removal in chosen})
        if (done := _test(first, every_test, f"-n{options.jobs}")).returncode:
            sys.exit(f"The tests fail with nothing removed:\n{done.stdout.decode()[-3000:]}")
        copies.put(first)
        for number in range(1, options.jobs):
            copies.put(Path(shutil.copytree(first, Path(folder, str(number)))))
        noticed = sum(pool.map(check, chosen))
    print(f"The tests noticed {noticed} of {len(chosen)} removals.")
    return int(noticed < len(chosen))


sys.exit(main())
