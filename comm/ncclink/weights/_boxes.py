"""Rectangular parts of a tensor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._transfer._schedule import Index

Box = tuple[tuple[int, int], ...]  # start and stop on each axis


class Piece(NamedTuple):
    box: Box
    held: Box  # the sender's, which it lies in
    wanted: Box  # and the receiver's


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, length) for length in shape)


def count(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def common(first: Box, second: Box) -> Box | None:
    box = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return box if all(start < stop for start, stop in box) else None


def without(box: Box, inner: Box) -> Iterator[Box]:
    """What is left of `box` around `inner`, which lies inside it."""
    for axis, ((start, stop), (low, high)) in enumerate(zip(box, inner, strict=True)):
        for side in ((start, low), (high, stop)):
            if side[0] < side[1]:
                yield (*inner[:axis], side, *box[axis + 1 :])


def within(inner: Box, outer: Box) -> tuple[Index, int | None]:
    """How to index an array of `outer` for `inner`, and where it starts if it has no gaps."""
    if inner == outer:
        return (), 0
    index, offset, is_one_run, has_spread = [], 0, True, False
    for (low, high), (start, stop) in zip(inner, outer, strict=True):
        index.append(slice(low - start, high - start))
        offset = offset * (stop - start) + low - start
        is_one_run &= not has_spread or high - low == stop - start
        has_spread |= high - low > 1
    return tuple(index), offset if is_one_run else None


def cut(
    missing: tuple[Box, ...], held: tuple[Box, ...], wanted: tuple[Box, ...]
) -> tuple[list[Piece], tuple[Box, ...]]:
    """The pieces that can move, each from one box to one box, and what is missing after them."""
    pieces = []
    for source in held:
        left: list[Box] = []
        for gap in missing:
            if (found := common(gap, source)) is None:
                left.append(gap)
                continue
            left += without(gap, found)
            shared = ((common(found, target), target) for target in wanted)
            pieces += [Piece(box, source, target) for box, target in shared if box is not None]
        missing = tuple(left)
    return pieces, missing


def label_of(name: str, box: Box, shape: tuple[int, ...]) -> str:
    """For a message."""
    where = ", ".join(f"{start}:{stop}" for start, stop in box)
    return repr(name) if box == whole(shape) else f"{name!r}[{where}]"
