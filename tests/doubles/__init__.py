"""Builds the test doubles, and gives the environment that puts them in place."""

import hashlib
import os
import subprocess
import threading
from pathlib import Path

from ncclink._bindings._locate import HOST_FOLDER, HOST_LIBRARY

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
HOST, SHARED = ROOT / "comm" / "host", ROOT / "comm" / "shared"


def build(source, name, *flags):
    """Compiles one C file into a library called `name`, once for each version of the inputs."""
    inputs = [
        Path(source),
        *sorted([*HOST.glob("*.[ch]"), *SHARED.glob("*.h"), *FOLDER.glob("*.h")]),
    ]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + repr(flags).encode())
    library = ROOT / "build" / "doubles" / digest.hexdigest()[:16] / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{threading.get_native_id()}")
        options = ["-O2", "-std=gnu11", "-shared", "-fPIC", "-pthread", "-Wall", "-Wl,-Bsymbolic"]
        command = [os.environ.get("CC", "cc"), *options, f"-I{HOST}", f"-I{SHARED}"]
        subprocess.run([*command, source, f"-Wl,-soname,{name}", "-o", draft, *flags], check=True)
        draft.rename(library)
    return str(library)


def cuda_library():
    return build(FOLDER / "cuda.c", "libcuda.so.1")


def unkind_library():
    return build(FOLDER / "unkind_nccl.c", "libnccl.so.2")


def old_host_library():
    link = ("-Wl,--no-as-needed", str(HOST_LIBRARY), f"-Wl,-rpath,{HOST_FOLDER}")
    return build(FOLDER / "old_version.c", "libold_host.so", *link)


def disguised_host_library():
    """The host library without the symbol that marks it, so that ncclink takes it for NCCL."""
    first, *others = sorted(HOST.glob("*.c"))
    hide = "-DncclinkHostSetInterruptCheck=hidden"
    return build(first, "libdisguised_host.so", hide, *map(str, others), "-ldl")


def cuda_environment():
    # torch would otherwise ask the real management library about GPUs.
    return {"LD_PRELOAD": cuda_library(), "PYTORCH_NVML_BASED_CUDA_CHECK": "0"}


def nccl_environment(library):
    """The CUDA stand-in, with `library` as the process's one NCCL."""
    return cuda_environment() | {"LD_PRELOAD": f"{cuda_library()}:{library}", "NCCLINK_LIBRARY": ""}
