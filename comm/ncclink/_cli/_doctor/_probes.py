"""Questions that load a library, so each is asked in a process of its own, which may crash."""

import ctypes
import importlib
import json
import mmap
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..._base._versions import format_version
from ..._bindings._library import library_info, nccl_called_by
from ..._bindings._linker import file_of
from ..._config._config import Config

Facts = dict[str, Any]
_MARK = "ncclink-answer:"  # a library may print too
# The import path comes first, since ncclink itself may only be found through it.
_PROGRAM = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from ncclink._cli._doctor._probes import answer
answer(*sys.argv[2:])
"""
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76
LOADER_FOUND_NO_NCCL = "libnccl.so.2: cannot open"
_WE_FOUND_NO_NCCL = "no NCCL library was found"


def ask(
    question: str, timeout: float, *arguments: str, env: Mapping[str, str] | None = None
) -> Facts:
    """A probe that fails gives {"error": why}."""
    command = [sys.executable, "-c", _PROGRAM, json.dumps(sys.path), question, *arguments]
    try:
        done = subprocess.run(
            command,
            env=env,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it did not load within {timeout:g} s"}
    _, mark, text = done.stdout.decode(errors="replace").rpartition(_MARK)
    if mark:
        return dict(json.loads(text.partition("\n")[0]))
    if done.returncode < 0:
        return {"error": f"it crashed with {signal.Signals(-done.returncode).name}"}
    return {"error": f"it ended the process, with status {done.returncode}"}


def found_no_nccl(facts: Facts) -> bool:
    return any(text in facts.get("error", "") for text in (LOADER_FOUND_NO_NCCL, _WE_FOUND_NO_NCCL))


def answer(question: str, *arguments: str) -> None:
    facts: Facts = {}
    try:
        _QUESTIONS[question](facts, *arguments)
    except Exception as error:
        facts["error"] = f"{type(error).__name__}: {str(error).strip()[:400]}"
    print(f"\n{_MARK}{json.dumps(facts)}", flush=True)
    os._exit(0)  # a broken library may hang at exit


def _library(facts: Facts, path: str) -> None:
    code = ctypes.c_int()
    ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    facts.update(version=format_version(code.value), code=code.value)
    # A library holds the name of every variable that it reads.
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        names = set(re.findall(rb"NCCL_[A-Z0-9_]+(?=\0)", contents))
    facts["variables"] = sorted(name.decode() for name in names)


def _struct_bytes(config: object) -> int:
    view = Config.view(config)
    return ctypes.c_size_t.from_address(view.unsafe_get_ptr()).value


def _ncclink(facts: Facts) -> None:
    facts.update(version=sys.modules["ncclink"].__version__, config_bytes=_struct_bytes(Config()))
    facts["nccl"] = library_info().path


def _torch(facts: Facts) -> None:
    torch = importlib.import_module("torch")
    facts.update(version=str(torch.__version__), cuda=torch.version.cuda)
    if (backend := getattr(torch.distributed, "ProcessGroupNCCL", None)) is not None:
        groups = importlib.import_module("ncclink.torch._compat.groups")
        facts["nccl"] = nccl_called_by(groups.cuda_library_path())
        if hasattr(backend.NCCLConfig, "unsafe_get_ptr"):
            facts["config_bytes"] = _struct_bytes(backend.Options())


def _cupy(facts: Facts) -> None:
    facts["version"] = importlib.import_module("cupy").__version__
    importlib.import_module("cupy.cuda.nccl")
    nccl = importlib.import_module("cupy_backends.cuda.libs.nccl")
    facts["nccl"] = nccl_called_by(str(nccl.__file__))
    if hasattr(nccl, "NcclConfig"):
        facts["config_bytes"] = _struct_bytes(nccl.NcclConfig())


def _nccl4py(facts: Facts) -> None:
    facts["version"] = importlib.import_module("nccl.core").__version__
    facts["config_bytes"] = _struct_bytes(importlib.import_module("nccl.bindings.nccl").Config())
    functions = importlib.import_module("nccl.bindings._internal.nccl")
    facts["nccl"] = file_of(functions._inspect_function_pointer("__ncclAllReduce"))


def _gpus(facts: Facts) -> None:
    facts.update(driver=None, devices=[])
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(value), *arguments)
        return value.value

    code = number("cuDriverGetVersion")
    facts["driver"] = f"{code // 1000}.{code % 1000 // 10}" if code else None
    facts["status"] = driver.cuInit(0)
    for index in range(0 if facts["status"] else number("cuDeviceGetCount")):
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        if hasattr(driver, "cuDeviceGetName"):
            driver.cuDeviceGetName(name, len(name), index)
            driver.cuDeviceTotalMem_v2(ctypes.byref(memory), index)
        parts = (number("cuDeviceGetAttribute", a, index) for a in (_COMPUTE_MAJOR, _COMPUTE_MINOR))
        capability = ".".join(map(str, parts))
        facts["devices"].append(
            {"name": name.value.decode(), "bytes": memory.value, "capability": capability}
        )


_QUESTIONS: dict[str, Callable[..., None]] = {
    "library": _library,
    "gpus": _gpus,
    "ncclink": _ncclink,
    "torch": _torch,
    "cupy": _cupy,
    "nccl4py": _nccl4py,
}
