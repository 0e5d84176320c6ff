"""What a run happens on: real GPUs, or in a rehearsal the simulated one."""

import ctypes
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

from . import CannotRun

_PACKAGES = re.compile(r"torch|cupy.*|nccl4py|nvidia-nccl.*|numpy|jax|numba.*|triton|cython", re.I)
_PROBE_SECONDS = 60


def require_gpu() -> None:
    """Asks the driver itself, so that a refusal does not have to wait for the build."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise CannotRun(f"there is no GPU: no CUDA driver was found ({error})") from None
    if status := driver.cuInit(0):
        raise CannotRun(f"there is no GPU: the CUDA driver shows none (cuInit returned {status})")
    if hasattr(driver, "standin_stall"):
        raise CannotRun("there is no GPU: this CUDA driver is the tests' stand-in")


def describe() -> dict[str, Any]:
    from ncclink._bindings._locate import HOST_LIBRARY
    from ncclink._cli._doctor._probes import ask
    from ncclink.testing._placement import Placement

    def answer(question: str, *arguments: str) -> dict[str, Any]:
        facts = ask(question, _PROBE_SECONDS, *arguments)
        if "error" in facts:
            raise CannotRun(f"{question} cannot be used: {facts['error']}")
        return facts

    gpus, ours = answer("gpus"), answer("ncclink")
    if Path(ours["nccl"]).name == HOST_LIBRARY.name:
        raise CannotRun("the host library is in place of NCCL; run this without `ncclink host`")
    versions = {"python": platform.python_version(), "ncclink": ours["version"]}
    versions |= {"NCCL": answer("library", ours["nccl"])["version"], "CUDA driver": gpus["driver"]}
    for package in importlib.metadata.distributions():
        if _PACKAGES.fullmatch(package.name or ""):
            versions.setdefault(package.name, package.version)
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    hardware = {
        "gpus": gpus["devices"],
        "two_ranks": str(Placement(2, len(gpus["devices"]))),
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
    }
    return {"hardware": hardware, "versions": versions}
