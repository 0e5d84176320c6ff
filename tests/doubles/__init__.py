"""Builds the test doubles, and gives the environment that puts them in place."""

import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from ncclink._bindings._locate import HOST_FOLDER, HOST_LIBRARY

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
HOST, SHARED = ROOT / "comm" / "host", ROOT / "comm" / "shared"
# The parts of the host library that `simulated/nccl.c` puts its own in front of.
_REPLACED = (
    *("GroupStart", "GroupEnd", "CommGetAsyncError", "CommFinalize", "CommDestroy", "CommAbort"),
    *("CommRevoke", "CommShrink", "MemAlloc", "MemFree"),
)
_WRAPPED = ("start_work", "await", "run_split", "run_window", "run_suspend")


def build(sources, name, *flags):
    """Compiles C or C++ files into a library called `name`, once for each version of the inputs."""
    headers = [*HOST.glob("*.h"), *SHARED.glob("*.h"), *FOLDER.rglob("*.h"), *FOLDER.rglob("*.hpp")]
    inputs = b"".join(path.read_bytes() for path in (*sources, *sorted(headers)))
    digest = hashlib.sha256(inputs + repr(flags).encode()).hexdigest()
    folder = ROOT / "build" / "doubles" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / name).exists():
            if sources[0].suffix == ".cpp":
                command = [os.environ.get("CXX", "c++"), "-std=gnu++17", "-Wno-attribute-alias"]
            else:
                command = [os.environ.get("CC", "cc"), "-std=gnu11", f"-I{HOST}", f"-I{SHARED}"]
            command += ["-O2", "-shared", "-fPIC", "-pthread", "-Wall", "-Wl,-Bsymbolic", *sources]
            draft = folder / "draft"
            subprocess.run([*command, f"-Wl,-soname,{name}", "-o", draft, *flags], check=True)
            draft.rename(folder / name)
    return str(folder / name)


@functools.cache
def cuda_library():
    return build(sorted(FOLDER.glob("cuda/*.cpp")), "libcuda.so.1", "-fvisibility=hidden", "-ldl")


def unkind_library():
    return build([FOLDER / "unkind_nccl.c"], "libnccl.so.2")


def old_host_library():
    link = ("-Wl,--no-as-needed", str(HOST_LIBRARY), f"-Wl,-rpath,{HOST_FOLDER}")
    return build([FOLDER / "old_version.c"], "libold_host.so", *link)


@functools.cache
def simulated_nccl_library():
    flags = [f"-Dnccl{name}=host_nccl{name}" for name in _REPLACED]
    flags += [f"-Wl,--wrap={name}" for name in _WRAPPED]
    # Without the symbols that mark the host library, ncclink takes it for NCCL.
    extensions = ("SetInterruptCheck", "SetTimeout", "Cancel", "Stop", "Retire")
    flags += [f"-DncclinkHost{name}=hidden{name}" for name in extensions]
    sources = [FOLDER / "simulated" / "nccl.c", *sorted(HOST.glob("*.c"))]
    return build(sources, "libnccl.so.2", *flags, "-fvisibility=hidden", "-ldl")


def cuda_environment():
    # torch would otherwise ask the real management library about GPUs.
    return {"LD_PRELOAD": cuda_library(), "PYTORCH_NVML_BASED_CUDA_CHECK": "0"}


def nccl_environment(library):
    """The CUDA stand-in, with `library` as the process's one NCCL."""
    return cuda_environment() | {"LD_PRELOAD": f"{cuda_library()}:{library}", "NCCLINK_LIBRARY": ""}


def simulated_gpus(count):
    """The environment of a machine with that many simulated GPUs."""
    path = [str(FOLDER / "simulated" / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return nccl_environment(simulated_nccl_library()) | {
        "STANDIN_GPUS": str(count),
        "STANDIN_SIMULATES": "1",
        "PYTHONPATH": ":".join(path),
        "PYTHONFAULTHANDLER": "1",  # which shows the line that made the second use in a race
        "CUPY_ACCELERATORS": "",  # CUB's kernels are machine code for a GPU
        "OMP_NUM_THREADS": "1",
    }
