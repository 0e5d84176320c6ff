"""A checksum of an array's bytes in C order, which is the same in every library and on any device.

The bytes are cut into rows, and the last is filled up with zeros. A row's sum is that of its 32-bit
words, each times the key for its place, modulo 2**64. The keys are odd and all differ, so changing
a word or swapping two always changes the sum. The rows' sums are then scrambled into one number,
one after the other. This finds accidents, and is no defence against someone who knows the keys.

The CPU reads contiguous host memory where it lies. All else is packed into a workspace, many small
arrays at a time. On a GPU the arrays' library sums it there, and only the rows' sums come back.
"""

import ctypes
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from .._arrays._views import View
from .._base import _adapters
from .._calls._channel import DEFAULT_BUCKET, Channel
from ._moving import in_order_with, stage
from ._schedule import Part
from ._summing import ROW_BYTES, checksums_in_place, continued, keys_as_int64, sums_of_rows

_MOST_ROWS = DEFAULT_BUCKET // ROW_BYTES


def _rows_in(size: int) -> int:
    return int(-(-size // ROW_BYTES))


class _HostWorkspace:
    def __init__(self, rows: int) -> None:
        self._memory = (ctypes.c_ubyte * (rows * ROW_BYTES))()
        self.address, self.streams = ctypes.addressof(self._memory), list[int]()

    def clear(self) -> None:
        ctypes.memset(self.address, 0, len(self._memory))

    def sums(self, rows: int) -> list[int]:
        return sums_of_rows(self._memory, rows)


class _DeviceWorkspace:
    """It uses only operations that torch and CuPy spell alike."""

    def __init__(self, rows: int, channel: Channel, like: View) -> None:
        allocate, width = _adapters.hooks_of(str(like.kind.library)).allocate, ROW_BYTES // 4
        self._words = View(allocate((rows, width), "int32", like.device))
        self._wide = allocate((rows, width), "int64", like.device)
        constants = View(allocate((width + 1,), "int64", like.device))
        self._keys, self._low_half = constants.array[:width], constants.array[width:]
        self.address, self.streams = self._words.pointer, self._words.streams()
        with in_order_with(channel, self.streams):
            channel.wait()  # the allocator may have given us memory that is still in use
        channel.reserve(constants.size)
        channel.upload(keys_as_int64() + struct.pack("q", 0xFFFFFFFF))
        channel.copy(constants.pointer, channel.bucket, constants.size)

    def clear(self) -> None:
        with self._words.kind.on_device_of(self._words.array):
            self._words.array[...] = 0

    def sums(self, rows: int) -> list[int]:
        kind, words, wide = self._words.kind, self._words.array[:rows], self._wide[:rows]
        with kind.on_device_of(words):
            wide[...] = words
            wide &= self._low_half  # which drops the signs; torch has little for unsigned types
            wide *= self._keys
            found: list[int] = wide.sum(1).tolist()
        return found


def _loads(parts: Mapping[int, Part]) -> Iterator[list[tuple[int, int, Part]]]:
    """What fills the workspace each time: for each piece, its part's number and its first row."""
    load: list[tuple[int, int, Part]] = []
    used = 0
    for number, part in parts.items():
        done = 0
        while done < part.size:
            size = min(part.size - done, (_MOST_ROWS - used) * ROW_BYTES)
            load.append((number, used, part._replace(start=done, size=size)))
            done, used = done + size, used + _rows_in(size)
            if used == _MOST_ROWS:
                yield load
                load, used = [], 0
    if load:
        yield load


def checksums(channel: Channel, views: Mapping[Any, View], parts: list[Part]) -> list[int]:
    """One for each part, whose `start` must be 0."""
    found: list[Any] = checksums_in_place(views, parts, channel.on_gpu)
    left = {number: parts[number] for number, each in enumerate(found) if each is None}
    if not left:
        return found
    read = [views[part.slot] for part in left.values()] if channel.on_gpu else []
    like = next((view for view in read if view.kind.library and not view.on_host), None)
    rows = min(sum(_rows_in(part.size) for part in left.values()), _MOST_ROWS)
    workspace = _HostWorkspace(rows) if like is None else _DeviceWorkspace(rows, channel, like)
    streams = {*workspace.streams, *(stream for view in read for stream in view.streams())}
    for load in _loads(left):
        workspace.clear()
        with in_order_with(channel, streams):
            for _, row, piece in load:
                stage(channel, views, [piece], workspace.address + row * ROW_BYTES, True)
            channel.wait()
        sums = workspace.sums(load[-1][1] + _rows_in(load[-1][2].size))
        for number, row, piece in load:
            found[number] = continued(found[number] or 0, sums[row : row + _rows_in(piece.size)])
    return found
