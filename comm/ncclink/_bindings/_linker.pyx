"""Questions for the dynamic linker. Libraries are named by path, and are never unloaded."""

import os

from posix.dlfcn cimport RTLD_LAZY, RTLD_NOW, dlerror, dlopen, dlsym


cdef extern from "_linker.h":
    ctypedef struct Dl_info:
        const char* dli_fname
    const int RTLD_NOLOAD
    void* RTLD_DEFAULT
    int dladdr(const void* address, Dl_info* info)
    void* bound_address(void* library, const char* name)

cdef extern from "readable.h":
    bint address_is_readable(const void* address)


cdef object path_of(void* address):
    cdef Dl_info info
    if address == NULL or not dladdr(address, &info) or info.dli_fname == NULL:
        return None
    return os.path.realpath(os.fsdecode(info.dli_fname))


def file_of(size_t address) -> str | None:
    """The library that holds the function at this address, or None."""
    return path_of(<void*>address)


def is_readable(size_t address) -> bool:
    return address_is_readable(<void*>address)


def open_library(path: str) -> int:
    """Loads a library and returns its handle, or raises OSError."""
    cdef void* library = dlopen(os.fsencode(path), RTLD_NOW)
    if library == NULL:
        raise OSError(os.fsdecode(dlerror()))
    return <size_t>library


def loaded_library(path: str) -> int:
    """The handle of a library that is already in the process, else 0."""
    return <size_t>dlopen(os.fsencode(path), RTLD_LAZY | RTLD_NOLOAD)


def provider(size_t library, str symbol) -> str | None:
    """The file that defines `symbol` for a library, or in the global scope for library 0."""
    return path_of(dlsym(<void*>library if library else RTLD_DEFAULT, symbol.encode()))


def bound_provider(path: str, str symbol) -> str | None:
    """The file that a loaded library's calls to `symbol` reach, or None."""
    cdef size_t library = loaded_library(path)
    if not library:
        return None
    bound = path_of(bound_address(<void*>library, symbol.encode()))
    if bound is not None and bound != os.path.realpath(path):
        return bound
    # Lazy binding has not happened yet; this is the order in which it will search.
    return provider(0, symbol) or provider(library, symbol)
