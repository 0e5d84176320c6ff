"""Builds the test doubles, and gives the environment that puts them in place.

By itself, the CUDA stand-in's kernels do nothing, so fill tensors there by copying. With
`simulated/` it becomes the simulation of a GPU:

- Work is asynchronous. A kernel or an NCCL call returns at once, and runs when its turn on the
  stream comes. NCCL's work waits there for its peers, even dead ones, until it is aborted. A
  stream's queue blocks at 1,024 entries, freeing memory waits for the device, and graphs are
  captured and replayed.
- Values are real. Each of torch's kernels runs as its CPU twin, CuPy's are compiled for the CPU,
  and the host library moves NCCL's data. Inductor schedules and reuses memory as usual, but calls
  torch's kernels instead of generating its own.
- A race fails the test, and the message names both uses. The stand-in tracks what is sure to come
  before what, over streams, events and the host's waits, and the bytes that each kernel, copy and
  NCCL call reads and writes. Two uses of a byte with no order between them, one of them a write,
  are a race whichever would have run first. That includes memory that an allocator has handed out
  again.

It has these limits. All of a process's threads share what one of them has waited for, and the CPU's
own uses of pinned memory are not tracked. Of a bare pointer in a CuPy `RawKernel`, only the first
byte is. CuPy's atomics, CUB, Thrust and CUDA's other libraries do not run, nor do JAX's and Numba's
kernels, and torch's random numbers cannot be captured. Device memory is the host's. Ranks whose
calls disagree fail the test, where NCCL would hang or mix them up, unless STANDIN_NOTICES_NOTHING
is set. CuPy 14.3 cannot be installed beside torch's default wheels, so only the tests without torch
can use it.
"""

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
