"""`doctor --check`: chooses the engine, starts the ranks, and collects their verdicts."""

import os
import sys
import threading
from functools import partial

from ... import testing
from ..._bindings import _cuda
from ..._bindings._library import library_info
from ..._bindings._locate import HOST_LIBRARY, host_environment
from ..._rendezvous._launchers import read_launcher
from ...testing._placement import Placement
from ...testing._ranks import run_on_gpus
from ._probes import Facts, ask
from ._steps import PACKAGES, run_steps, step
from ._survey import is_installed

_HOST = "ncclink's host library"
_ALONE = 1, 0, None


def is_under_launcher() -> bool:
    """A Slurm allocation of one task is a shell, more likely than a launch."""
    try:
        return (read_launcher() or _ALONE)[0] > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    except ValueError:
        return False


def _why_host(gpus: int) -> str | None:
    if os.environ.get("NCCLINK_LIBRARY") == "host":
        return "NCCLINK_LIBRARY=host"
    return None if gpus else "no GPU was found"


def _reasons_to_skip(packages: Facts) -> dict[str, str]:
    return {
        name: facts.get("error", "it is not installed")
        for name, facts in packages.items()
        if "error" in facts or not facts["installed"]
    }


def _verdict(engine: str, steps: list[Facts]) -> Facts:
    passed = all(each["result"] != "failed" for each in steps)
    return {"engine": engine, "steps": steps, "passed": passed}


def _failure(error: BaseException) -> list[Facts]:
    return [step("running the ranks", "failed", f"{type(error).__name__}: {error}")]


def run_locally(found: Facts, timeout: float) -> Facts:
    gpus, packages = len(found["gpus"]["devices"]), found["packages"]
    if os.environ.get("NCCLINK_LIBRARY") and "error" in packages["ncclink"]:
        failure = step("loading it", "failed", packages["ncclink"]["error"])
        return _verdict("the library that NCCLINK_LIBRARY names", [failure])
    if why := _why_host(gpus):
        placement, engine = None, f"{_HOST} with 2 ranks, since {why}"
        # A package that only lacks a real NCCL works here.
        packages = {n: f for n, f in packages.items() if not ("error" in f and "version" in f)}
    else:
        ours: Facts = next(
            (each for each in found["libraries"] if "ncclink" in each["used_by"]), {}
        )
        placement = Placement(max(gpus, 2), gpus)  # one rank would prove nothing
        engine = f"NCCL {ours.get('version', '(missing)')} with {placement}"
    return _verdict(engine, _run(placement, _reasons_to_skip(packages), timeout))


def try_host_library(timeout: float) -> Facts:
    """Every collective on two ranks, with no package."""
    steps = _run(None, dict.fromkeys(PACKAGES, "not tried"), timeout)
    failed = [f"{each['name']}: {each['detail']}" for each in steps if each["result"] == "failed"]
    return {"works": False, "error": failed[0]} if failed else {"works": True}


def _run(placement: Placement | None, skipped: dict[str, str], timeout: float) -> list[Facts]:
    """Each step's worst result over the ranks. With no placement, on the host library."""
    work = partial(run_steps, skipped, timeout)
    try:
        if placement is None:
            by_rank = testing.run(work, 2, timeout, host=True)
        else:
            by_rank = run_on_gpus(work, placement, timeout)
    except Exception as error:
        return _failure(error)
    return [
        next((each for each in same if each["result"] == "failed"), same[0])
        for same in zip(*by_rank, strict=False)
    ]


def run_as_one_rank(timeout: float) -> Facts:
    why = _why_host(_cuda.device_count())
    if why and HOST_LIBRARY.name not in os.environ.get("LD_PRELOAD", ""):
        command = [sys.executable, "-m", "ncclink", *sys.argv[1:]]
        os.execve(sys.executable, command, host_environment(os.environ))

    def give_up() -> None:
        print(f"ncclink doctor: the check FAILED: it timed out after {timeout:g} s", flush=True)
        os._exit(1)  # a first collective can wait inside NCCL, where nothing else reaches

    watchdog = threading.Timer(timeout, give_up)
    watchdog.daemon = True
    watchdog.start()
    packages = {
        name: {"installed": True} | ask(name, timeout)
        if is_installed(name)
        else {"installed": False}
        for name in PACKAGES
    }
    engine = _HOST if why else "NCCL"
    try:
        if not why:
            engine += " " + ".".join(map(str, library_info().version))
        steps = run_steps(_reasons_to_skip(packages), timeout)
    except Exception as error:
        steps = _failure(error)
    watchdog.cancel()
    size, rank, _ = read_launcher() or _ALONE
    return _verdict(f"{engine} with the launcher's {size} rank(s)", steps) | {"rank": rank}
