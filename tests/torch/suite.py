"""Runs torch's own distributed tests on our backend and on gloo: python -m tests.torch.suite

It fails if a test passes on gloo and not on ours, unless it needs what NCCL cannot do. Ranks are
forks of one process that has imported the suite, on the host library.
"""

import argparse
import collections
import fnmatch
import multiprocessing
import os
import sys
import tempfile
import time
import unittest

from tests.support import LOOPBACK

TIMEOUT = 120
PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"
NOT_FOR_GLOO = "do not apply to gloo on a CPU"
BEYOND_NCCL = {
    "*sparse*": "sparse tensors",
    "*any_source*": "a receive from any source",
    "*monitored_barrier*": "monitored_barrier",
}


class Ours(str):
    """Some tests choose their CPU branch by comparing the backend's name with "gloo"."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        is_test = sys._getframe(1).f_globals["__name__"].endswith(".distributed_test")
        return str.__eq__(self, other) is True or (is_test and other == "gloo")

    def __ne__(self, other):
        return str.__eq__(self, other) is not True


def load_suite(ranks):
    """Imported as for gloo, so that the same tests apply."""
    os.environ.update(LOOPBACK, BACKEND="gloo", WORLD_SIZE=str(ranks), NCCLINK_LIBRARY="host")
    import torch
    from torch.testing._internal.common_distributed import DistTestCases
    from torch.testing._internal.distributed import distributed_test as suite

    import ncclink.torch  # noqa: F401

    torch.set_num_threads(1)
    lists = [getattr(suite, name) for name in dir(suite) if name.endswith("SUPPORTED_BACKENDS")]
    for backends in lists:
        backends.append("ncclink")
    for backends in DistTestCases.backend_feature.values():
        if "gloo" in backends:
            backends.add("ncclink")

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    return suite, Case


def run_test(suite, case, backend, name):
    """Returns the outcome, and the ranks' output."""
    context = multiprocessing.get_context("fork")
    suite.BACKEND = os.environ["BACKEND"] = backend
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output", "a+") as output:
        os.environ["TEMP_DIR"] = folder
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{folder}/{part}")

        def rank_main(rank):
            os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
            sys.stdout = sys.stderr = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
            _ours, theirs = context.Pipe()
            case._run(rank, name, f"{folder}/store", theirs)

        ranks = [
            context.Process(target=rank_main, args=(rank,))
            for rank in range(int(os.environ["WORLD_SIZE"]))
        ]
        for rank in ranks:
            rank.start()
        fine = {None, 0} | {skip.exit_code for skip in suite.TEST_SKIPS.values()}
        end = time.monotonic() + TIMEOUT
        while None in (codes := {rank.exitcode for rank in ranks}) and codes <= fine:
            if time.monotonic() > end:
                break
            time.sleep(0.01)
        for rank in ranks:
            rank.kill()
            rank.join()
        output.seek(0)
        outcome = (
            FAILED if None in codes or not codes <= fine else SKIPPED if any(codes) else PASSED
        )
        return outcome, output.read()


def compare(patterns, ranks):
    """Returns how many tests had each verdict, and the output of those that we failed."""
    suite, case = load_suite(ranks)
    verdicts, failures = collections.Counter(), {}
    for name in unittest.defaultTestLoader.getTestCaseNames(case):
        if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        if hasattr(getattr(case, name), "_skipped_reason"):
            verdicts[NOT_FOR_GLOO] += 1
            continue
        lack = next((why for key, why in BEYOND_NCCL.items() if fnmatch.fnmatch(name, key)), None)
        ours, output = (FAILED, "") if lack else run_test(suite, case, Ours("ncclink"), name)
        if ours == PASSED:
            verdict = "pass"
        elif (gloos := run_test(suite, case, "gloo", name)[0]) != PASSED:
            verdict = NOT_FOR_GLOO if gloos == SKIPPED else "fail on gloo too"
        elif lack:
            verdict = f"need {lack}"
        else:
            verdict, failures[name] = "FAIL", output
        verdicts[verdict] += 1
        print(f"{name}: {verdict}", flush=True)
    return verdicts, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'test_all_reduce_*'")
    parser.add_argument("--ranks", type=int, default=3)
    verdicts, failures = compare(**vars(parser.parse_args()))
    for name, output in failures.items():
        print(f"\n---- {name}\n{output[-3000:]}")
    print("; ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return bool(failures) or not verdicts["pass"]


if __name__ == "__main__":
    sys.exit(main())
