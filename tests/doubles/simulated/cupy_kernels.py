"""Compiles CuPy's kernels for the CPU, in place of NVRTC. `include/cuda_on_cpu.hpp` runs them."""

import hashlib
import os
import re
import subprocess
from pathlib import Path

_HEADERS = Path(__file__).with_name("include")
_CACHE = _HEADERS.parents[3] / "build" / "doubles" / "kernels"
_KERNEL = re.compile(r'extern "C"\s+__global__\s+void\s+(\w+)\s*\(([^)]*)\)')


def _launcher(name, parameters, has_barriers):
    """A kernel may write every array that it does not declare as const."""
    listed = re.sub(r"<.*?>", "", parameters).split(",")
    writes = ", ".join(str("const" not in each.split()).lower() for each in listed)
    return f"LAUNCHER({name}, {str(has_barriers).lower()}, {writes})\n"


def _compile(source, *_options, **_others):
    import cupy

    kernels = _KERNEL.findall(source)
    # CuPy includes it in every kernel, and it is only written for a GPU.
    source = source.replace("#include <cupy/atomics.cuh>", "")
    source += "".join(_launcher(*kernel, "__syncthreads" in source) for kernel in kernels)
    inputs = "".join(map(Path.read_text, sorted(_HEADERS.iterdir()))) + source + cupy.__version__
    library = _CACHE / f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), "-xc++", "-std=c++17", "-shared", "-fPIC", "-w"]
        cupys = Path(cupy.__path__[0], "_core", "include")
        own_headers = [f"-I{each}" for each in (cupys, *cupys.glob("cupy/_cccl/*"))]
        command += [f"-I{_HEADERS}", "-include", "cuda_on_cpu.hpp", *own_headers]
        subprocess.run([*command, "-", "-o", draft], input=source, text=True, check=True)
        draft.rename(library)
    module = cupy.cuda.function.Module()
    module.load(os.fsencode(library))
    return module


def install(compiler):
    compiler._compile_module_with_cache = _compile
