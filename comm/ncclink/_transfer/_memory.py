"""Questions about arrays' memory: whether it can be moved, and what it shares with others."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._arrays._kind import Unreadable
from .._arrays._views import View, usable_view
from .._base import _adapters
from ._schedule import Index
from ._spec import Spec

_MOST_TRIES = 100_000  # the layouts that programs make take a few


def new_view(spec: Spec, device: int) -> View:
    """An array like the sender's."""
    if spec.library is None:
        raise Unreadable("is no torch, CuPy or NumPy array; pass into=")
    try:
        allocate = _adapters.hooks_of(spec.library).allocate
        array = allocate(spec.shape, spec.dtype, None if spec.on_host else device)
    except ImportError as error:
        raise Unreadable(
            f"is a {spec.library} array, which cannot be made here ({error}); pass into="
        ) from error
    return usable_view(array, device)


def place_of(view: View) -> object:
    """Equal for two arrays that are the same values in the same memory, as tied weights are."""
    if view.is_plain and view.size:
        return view.pointer, view.dtype, view.shape
    x = view.array
    if not view.size:
        return id(x)
    lazy_flags = view.kind.library == "torch" and (x.is_conj(), x.is_neg())
    return view.pointer, view.dtype, view.shape, view.kind.strides(x), lazy_flags


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Index]:
    """Cuts the elements from `start` to `stop`, in C order, into rectangular slices."""
    row = math.prod(shape[1:])
    while start < stop:
        position, offset = divmod(start, row)
        if offset == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield (slice(position, position + rows),)
            start += rows * row
        else:
            end = min(row, offset + stop - start)
            yield from ((position, *inner) for inner in boxes(shape[1:], offset, end))
            start += end - offset


def are_equal(first: View, second: View) -> bool:
    """Whether two arrays of one library have the same values, where NaN is equal to itself."""
    if not (first.size or second.size) or place_of(first) == place_of(second):
        return True
    a, b, count, step = first.array, second.array, math.prod(first.shape), 1 << 20
    facts = {(each.kind.library, each.dtype, each.shape, each.device) for each in (first, second)}
    if len(facts) > 1 or first.kind.library is None:
        return False
    cut = (boxes(first.shape, at, min(at + step, count)) for at in range(0, count, step))
    pairs = ((a[at], b[at]) for at in (itertools.chain(*cut) if first.shape else [()]))
    with first.kind.on_device_of(a):
        return all(((x == y) | ((x != x) & (y != y))).all() for x, y in pairs)


def _axes(view: View) -> list[tuple[int, int]]:
    """Each stride in bytes, with the highest index. An element's bytes are the last axis."""
    if view.is_plain:
        return [(1, view.size - 1)]
    unit = view.item_size if view.kind.library == "torch" else 1
    pairs = zip(view.kind.strides(view.array), view.shape, strict=True)
    return [*((unit * stride, length - 1) for stride, length in pairs), (1, view.item_size - 1)]


def _can_sum(terms: Iterable[tuple[int, int, int]], total: int) -> bool:
    """Whether each (stride, low, high) has an index such that the offsets add up to `total`."""
    merged: dict[int, tuple[int, int]] = {}
    for stride, low, high in terms:
        if stride < 0:
            stride, low, high = -stride, -high, -low
        least, most = merged.get(stride, (0, 0))
        merged[stride] = least + low, most + high
    axes = sorted((item for item in merged.items() if item[0]), reverse=True)
    tries = itertools.count()

    def search(depth: int, left: int) -> bool:
        if depth == len(axes):
            return left == 0
        (stride, (low, high)), rest = axes[depth], axes[depth + 1 :]
        least, most = (sum(each * ends[side] for each, ends in rest) for side in (0, 1))
        indices = range(
            max(low, -((most - left) // stride)), min(high, (left - least) // stride) + 1
        )
        return any(
            next(tries) > _MOST_TRIES or search(depth + 1, left - index * stride)
            for index in indices
        )

    return search(0, total)


def why_unwritable(view: View) -> str | None:
    if view.read_only:
        return "is read-only"
    axes = [] if view.is_plain or not view.size else _axes(view)
    for at, (stride, high) in enumerate(axes):  # two indices that first differ on this axis
        later = ((each, -most, most) for each, most in axes[at + 1 :])
        if high and _can_sum([(stride, 1, high), *later], 0):
            return "is an expanded view, whose elements share memory"
    return None


def overlaps(written: Mapping[Any, View], read: Mapping[Any, View]) -> Iterator[tuple[Any, Any]]:
    """The keys of written arrays that share a byte with another array, and that one's key."""
    spans = []
    for is_written, views in ((True, written), (False, read)):
        for key, view in views.items():
            if view.size:
                axes = _axes(view)
                low = view.pointer + sum(min(0, stride * high) for stride, high in axes)
                end = view.pointer + sum(max(0, stride * high) for stride, high in axes)
                spans.append((low, end, is_written, key, view.pointer, axes))
    reaching: list[Any] = []
    for span in sorted(spans, key=lambda span: span[0]):
        low, _, is_written, key, pointer, axes = span
        reaching = [earlier for earlier in reaching if earlier[1] >= low]
        for _, _, other_is_written, other, other_pointer, other_axes in reaching:
            terms = [(s, 0, n) for s, n in axes] + [(s, -n, 0) for s, n in other_axes]
            if (is_written or other_is_written) and _can_sum(terms, other_pointer - pointer):
                yield (key, other) if is_written else (other, key)
                break
        reaching.append(span)
