"""Moves the arrays of a fetch, in an order that every rank works out alike.

Arrays travel as bytes, in C order. Small ones share a bucket. A large one goes directly, unless it
is strided or in the wrong kind of memory on some rank: then all large ones go in bucket-sized
pieces. So the extra memory is the bucket, and one piece of a strided array.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .._arrays._views import View
from .._bindings._tables import COLLECTIVES
from .._calls._channel import Channel
from .._calls._group import group
from .._communicator import Communicator
from ._sources import Values

LARGEST_PACKED = 256 << 10  # above this, the two copies cost more than a call of its own
Index = tuple[int | slice, ...]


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


class Transfer:
    def __init__(
        self, channel: Channel, comm: Communicator, receivers: Sequence[int], bucket_bytes: int
    ) -> None:
        self._channel, self._rank, self._size = channel, comm.rank, comm.size
        self._receivers, self._bucket_bytes = receivers, bucket_bytes
        self._largest_packed = min(bucket_bytes, LARGEST_PACKED)
        self._plans = defaultdict[int, list[View]](list)  # by owner: what it sends or receives
        self._local_copies: list[tuple[View, View]] = []

    def prepare(
        self, values: Values, views: Mapping[str, View], copies: Sequence[tuple[str, View]]
    ) -> bool:
        """Moves nothing. Returns whether this rank needs large arrays to come in pieces."""
        self._local_copies = [(views[identity], copy) for identity, copy in copies if copy.size]
        staged, needs_pieces = sum(copy.size for _, copy in copies), False
        for identity in sorted(views):
            view = views[identity]
            if not view.size or identity in values.same:
                continue
            self._plans[values.entries[identity].owner].append(view)
            if view.size <= self._largest_packed:
                staged += view.size
            elif not self._goes_directly(view):
                staged, needs_pieces = staged + view.size, True
        self._channel.reserve(min(staged, self._bucket_bytes))
        return needs_pieces

    def _goes_directly(self, view: View) -> bool:
        return view.is_plain and not (view.on_host and self._channel.on_gpu)

    def run(self, in_pieces: bool) -> None:
        streams = set()
        if self._channel.on_gpu:
            views = [view for plan in self._plans.values() for view in plan]
            views += [copy for _, copy in self._local_copies]
            streams = {view.own_stream() for view in views}
        for stream in streams:
            self._channel.follow(stream)
        for owner, plan in sorted(self._plans.items()):
            if any(rank != owner for rank in self._receivers):
                self._move_small(owner, [v for v in plan if v.size <= self._largest_packed])
                for view in plan:
                    if view.size > self._largest_packed:
                        piece = self._bucket_bytes if in_pieces else view.size
                        self._move_large(owner, view, piece)
        for source, target in self._local_copies:
            for start in range(0, source.size, self._bucket_bytes):
                size = min(self._bucket_bytes, source.size - start)
                self._copy(source, start, size, 0, packs=True)
                self._copy(target, start, size, 0, packs=False)
        for stream in streams:  # which wrote the strided arrays
            self._channel.follow(stream)
        self._channel.wait()

    def _move(self, owner: int, pointer: int, size: int, keeper: object) -> None:
        def move(name: str, rank: int) -> None:
            self._channel.issue(COLLECTIVES[name].code, pointer, pointer, size, rank, keeper)

        others = [rank for rank in self._receivers if rank != owner]
        if len(others) == self._size - 1:
            move("broadcast", owner)
        elif self._rank != owner:
            move("recv", owner)
        else:
            with group() if len(others) > 1 else contextlib.nullcontext():
                for rank in others:
                    move("send", rank)

    def _move_small(self, owner: int, views: list[View]) -> None:
        batch: list[View] = []
        used = 0
        for view in views:
            if used + view.size > self._bucket_bytes:
                self._move_batch(owner, batch, used)
                batch, used = [], 0
            batch.append(view)
            used += view.size
        if batch:
            self._move_batch(owner, batch, used)

    def _move_batch(self, owner: int, views: list[View], size: int) -> None:
        packs, offset = owner == self._rank, 0
        if not packs:
            self._move(owner, self._channel.bucket, size, views)
        for view in views:
            self._copy(view, 0, view.size, offset, packs)
            offset += view.size
        if packs:
            self._move(owner, self._channel.bucket, size, views)

    def _move_large(self, owner: int, view: View, piece: int) -> None:
        for start in range(0, view.size, piece):
            size = min(piece, view.size - start)
            if self._goes_directly(view):
                self._move(owner, view.pointer + start, size, view)
            elif owner == self._rank:
                self._copy(view, start, size, 0, packs=True)
                self._move(owner, self._channel.bucket, size, view)
            else:
                self._move(owner, self._channel.bucket, size, view)
                self._copy(view, start, size, 0, packs=False)

    def _copy(self, view: View, start: int, size: int, offset: int, packs: bool) -> None:
        """Copies `size` bytes of an array, from `start`, to or from the bucket at `offset`."""
        channel = self._channel
        if not view.is_plain:
            return self._copy_strided(view, start, size, offset, packs)
        if view.on_host and channel.on_gpu:
            channel.wait()
        if packs:
            channel.copy(channel.bucket + offset, view.pointer + start, size)
        else:
            channel.copy(view.pointer + start, channel.bucket + offset, size)
        return None

    def _copy_strided(self, view: View, start: int, size: int, offset: int, packs: bool) -> None:
        """Only its library can rearrange an array, so each part goes through a plain one."""
        channel, kind, stream = self._channel, view.kind, view.own_stream()
        first, last = start // view.item_size, (start + size) // view.item_size
        # That leaves the allocator room to waste, and the host's wastes several parts.
        step = -(-self._bucket_bytes // (16 if view.on_host else 4) // view.item_size)
        parts = (boxes(view.shape, at, min(at + step, last)) for at in range(first, last, step))
        for index in itertools.chain.from_iterable(parts) if view.shape else [()]:
            part = view.array[index]
            plain = View(kind.empty(part, tuple(part.shape)))
            if packs:
                kind.assign(plain.array, part)
            channel.follow(stream)
            self._copy(plain, 0, plain.size, offset, packs)
            channel.lead(stream)
            if view.on_host:
                channel.wait()
            if not packs:
                kind.assign(part, plain.array)
            offset += plain.size
            del plain
