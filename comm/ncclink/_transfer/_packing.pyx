"""A transfer's loops over all its arrays. In Python they would cost more than small ones' bytes."""

from .._arrays._views cimport View
from .._calls._channel cimport Channel

from collections.abc import Callable
from typing import Any


def copy_parts(
    channel: Any, views: Any, parts: list[Any], size_t address, bint packs,
    rearrange: Callable[..., None],
) -> None:
    """To or from consecutive bytes at `address`. `rearrange` takes a strided or converted part."""
    cdef Channel through = channel
    cdef View view
    cdef size_t place, size
    # In a pass of their own, the look-ups wait for memory together.
    cdef list found = [views[(<tuple>part)[0]] for part in parts]
    for index in range(len(found)):
        part, view = parts[index], found[index]
        _, dtype, size, start, _, offset = <tuple>part
        if offset is None or not view.is_plain or view.dtype != dtype:
            rearrange(channel, view, part, address, packs)
        else:
            if through.on_gpu and view.on_host:
                channel.wait()
            place = view.pointer + <size_t>offset + <size_t>start
            through.stage(address if packs else place, place if packs else address, size)
        if not packs:  # a receiver has time to spare now, and none after the last message
            view.kind.note_written(view.array)
            view.is_noted = True
        address += size


def picked(places: dict[Any, int], items: list[Any]) -> dict[Any, Any]:
    """Each key of `places`, with the item at its place."""
    cdef dict found = places.copy()  # which is never resized
    for key, place in (<dict?>places).items():
        found[key] = items[place]
    return found
