"""Sends CuPy's calls of the CUDA runtime to the stand-in. Preloading cannot, since CuPy up to 14.2
has its own copy of the runtime built in, and later ones use the copy inside `cuda.bindings`.
"""

import ctypes
import mmap
import platform
import struct
import subprocess

_standin = ctypes.CDLL("libcuda.so.1")
_JUMPS = {  # machine code that jumps to the address which follows it
    "x86_64": bytes.fromhex("ff2500000000"),
    "aarch64": struct.pack("<II", 0x58000050, 0xD61F0200),
}


def _address(library, name):
    return ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value


def _overwrite_built_in_functions(path):
    listing = subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in listing.splitlines())
    offsets = {row[2]: int(row[0], 16) for row in rows if len(row) == 3 and row[1] in "tT"}
    if "cudaMalloc" not in offsets:
        return
    base = _address(ctypes.CDLL(path), "PyInit_runtime") - offsets["PyInit_runtime"]
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for name, offset in offsets.items():
        if name.startswith("cuda") and (ours := _address(_standin, name)):
            code, start = _JUMPS[platform.machine()] + struct.pack("P", ours), base + offset
            page = start - start % mmap.PAGESIZE
            anything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            assert protect(page, start + len(code) - page, anything) == 0
            ctypes.memmove(start, code, len(code))


def _replace_exported_functions(capsules):
    set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    for name, capsule in capsules.items():
        if ours := _address(_standin, name):
            set_pointer(capsule, ours)


def install(module):
    if module.__name__.startswith("cupy"):
        _overwrite_built_in_functions(module.__file__)
    else:
        _replace_exported_functions(module.__pyx_capi__)
