"""Collects the facts about an installation, without loading any library into this process."""

import contextlib
import glob
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..._bindings._locate import HOST_LIBRARY, host_environment
from . import _variables
from ._probes import Facts, ask, found_no_nccl

_MODULES = {"ncclink": "ncclink", "torch": "torch", "cupy": "cupy", "nccl4py": "nccl"}
_CUDA_SUFFIX = re.compile(r"-cu(?:da)?(1\d)x?$")
_NEWEST_RULES = 23007


def _folders() -> Iterator[str]:
    for entry in map(glob.escape, sys.path):
        yield from (f"{entry}/nvidia/*/lib", f"{entry}/torch/lib")
    yield from map(glob.escape, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    roots = [
        os.environ.get(name) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "NCCL_HOME")
    ]
    for root in (*filter(None, roots), sys.prefix, "/usr", "/usr/local", "/usr/local/cuda"):
        yield from (
            f"{glob.escape(root)}/{folder}" for folder in ("lib", "lib64", "lib/*-linux-gnu")
        )
    yield os.path.expanduser("~/.cupy/cuda_lib/*/nccl/*/lib")


def _candidates() -> Iterator[str]:
    yield os.environ.get("NCCLINK_LIBRARY", "")
    yield from (p for p in re.split(r"[: ]", os.environ.get("LD_PRELOAD", "")) if "libnccl." in p)
    for folder in filter(None, _folders()):
        yield from glob.glob(f"{folder}/libnccl.so*")
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = [shutil.which("ldconfig") or "/sbin/ldconfig", "-p"]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False)
        yield from re.findall(r"libnccl\.so\S* .*=> (.+)", listing.stdout)
    yield str(HOST_LIBRARY)


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(_MODULES[package]) is not None
    except (ImportError, ValueError):
        return False


def _cuda_packages(torch: Facts) -> dict[str, list[str]]:
    """Names by CUDA's major version."""
    by_major: dict[str, set[str]] = {}
    for package in importlib.metadata.distributions():
        name = re.sub(r"[_.]", "-", package.metadata["Name"] or "").lower()
        if match := _CUDA_SUFFIX.search(name):
            by_major.setdefault(match[1], set()).add(name)
    if torch.get("cuda"):
        by_major.setdefault(torch["cuda"].partition(".")[0], set()).add("torch")
    return {major: sorted(names) for major, names in sorted(by_major.items())}


def _shared_memory() -> Facts:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return {"bytes": 0, "free_bytes": 0}
    return {"bytes": usage.total, "free_bytes": usage.free}


def has_nccl(libraries: list[Facts]) -> bool:
    return not all(each["is_host"] for each in libraries)


def _retry_on_host_library(package: str, timeout: float) -> Facts:
    """Tells a package that only lacks an NCCL from one that is broken too."""
    error = ask(package, timeout, env=host_environment(os.environ)).get("error")
    return {"error": error} if error else {"loads_on_host_library": True}


def survey(timeout: float) -> Facts:
    with ThreadPoolExecutor(4) as pool:
        gpus = pool.submit(ask, "gpus", timeout)
        asked = {name: pool.submit(ask, name, timeout) for name in filter(is_installed, _MODULES)}
        users: dict[str, Facts] = {
            name: {"installed": name in asked} | (asked[name].result() if name in asked else {})
            for name in _MODULES
        }
        named = [*(user.get("nccl") or "" for user in users.values()), *_candidates()]
        paths = list(dict.fromkeys(os.path.realpath(p) for p in named if os.path.isfile(p)))
        answers = list(pool.map(lambda path: ask("library", timeout, path), paths))

    known = {name for answer in answers for name in answer.pop("variables", ())}
    libraries: list[Facts] = [
        {"path": path, "is_host": path == str(HOST_LIBRARY)}
        | answer
        | {"used_by": [name for name, user in users.items() if user.get("nccl") == path]}
        for path, answer in zip(paths, answers, strict=True)
    ]
    for name, user in users.items():
        if found_no_nccl(user) and not has_nccl(libraries):
            user |= _retry_on_host_library(name, timeout)
    ours = (each.get("code") for each in libraries if "ncclink" in each["used_by"])
    return {
        "libraries": libraries,
        "packages": users,
        "cuda_packages": _cuda_packages(users["torch"]),
        "gpus": {"driver": None, "devices": []} | gpus.result(),
        "shared_memory": _shared_memory(),
        "variables": _variables.review(next(ours, None) or _NEWEST_RULES, known),
    }
