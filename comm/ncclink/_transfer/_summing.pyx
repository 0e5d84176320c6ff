"""The checksum's arithmetic, on the CPU. `_checksums.py` defines it."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from .._arrays._views cimport View

from typing import Any

cdef enum:
    WORDS = 4096  # in a row; the keys then stay in the CPU's first cache
    ROW = 4 * WORDS

ROW_BYTES = ROW
cdef uint32_t keys[WORDS]


cdef inline uint64_t scrambled(uint64_t x) noexcept nogil:
    """Each step can be undone, so different numbers stay different."""
    x = (x ^ x >> 32) * 0x9E3779B97F4A7C15ULL
    x = (x ^ x >> 29) * 0x9E3779B97F4A7C15ULL
    return x ^ x >> 32


cdef size_t place
for place in range(WORDS):
    keys[place] = scrambled(place + 1) >> 33 | 1


def keys_as_int64() -> bytes:
    cdef int64_t wide[WORDS]
    cdef size_t index
    for index in range(WORDS):
        wide[index] = keys[index]
    return (<char*>wide)[:sizeof(wide)]


cdef inline uint64_t sum_of_row(const char* start, size_t size) noexcept nogil:
    cdef uint64_t total = 0
    cdef uint32_t word, last = 0
    cdef size_t index, whole = size // 4
    for index in range(whole):
        memcpy(&word, start + 4 * index, 4)  # an array of short elements need not be aligned
        total += <uint64_t>word * keys[index]
    if size % 4:
        memcpy(&last, start + 4 * whole, size % 4)
        total += <uint64_t>last * keys[whole]
    return total


cdef uint64_t checksum_at(const char* start, size_t size) noexcept nogil:
    cdef uint64_t checksum = 0
    cdef size_t done = 0
    while done < size:
        checksum = scrambled(checksum + sum_of_row(start + done, min(size - done, <size_t>ROW)))
        done += ROW
    return checksum


def sums_of_rows(const unsigned char[::1] memory, size_t rows) -> list[int]:
    cdef size_t row
    return [sum_of_row(<const char*>&memory[row * ROW], ROW) for row in range(rows)]


def continued(uint64_t checksum, sums: list[int]) -> int:
    """The checksum after more rows. An array library gives their sums with a sign."""
    for each in sums:
        checksum = scrambled(checksum + <uint64_t>(each & 0xFFFFFFFFFFFFFFFF))
    return checksum


def checksums_in_place(views: Any, parts: list[Any], bint on_gpu) -> list[int | None]:
    """None for each part that the CPU cannot read as it lies."""
    cdef View view
    cdef size_t size
    cdef uint64_t checksum
    cdef const char* start
    cdef list found = []
    for part in parts:
        slot, dtype, size, _, _, offset = <tuple>part
        view = views[slot]
        if offset is None or not view.is_plain or view.dtype != dtype or (
            on_gpu and not view.on_host
        ):
            found.append(None)
            continue
        start = <const char*>view.pointer + <size_t>offset
        if size <= ROW:  # too little to be worth giving up the GIL
            checksum = checksum_at(start, size)
        else:
            with nogil:
                checksum = checksum_at(start, size)
            PyErr_CheckSignals()
        found.append(checksum)
    return found
