"""Opens the operator library, which is built from `comm/native`."""

from posix.dlfcn cimport dlsym

import os

from .._base._errors import LibraryError
from .._base._paths import get_library_dir
from . import _linker

cdef str FILE = "libncclink_ops.so"


cdef bint attach(size_t library) noexcept:
    global bridge
    cdef Bridge** shared = <Bridge**>dlsym(<void*>library, "ncclinkOpsBridge") if library else NULL
    if shared != NULL:
        bridge = shared[0]
    return bridge != NULL


def register_operators() -> None:
    """Loads the library. torch must be in the process."""
    path = os.path.join(get_library_dir(), FILE)
    try:
        attach(_linker.open_library(path))
    except OSError as error:
        raise LibraryError(f"cannot load {path} ({error}); reinstall ncclink") from None
    if bridge.register_ops():
        raise LibraryError(bridge.failure().text.decode("utf-8", "replace"))


def unbind_communicator(size_t pointer) -> None:
    """Removes every name of a handle, those that C code gave it included."""
    if bridge != NULL or attach(_linker.loaded_library(FILE)):
        with nogil:
            bridge.unbind_comm(<void*>pointer)
