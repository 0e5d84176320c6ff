"""Moves one rank's messages.

Arrays travel as bytes, in C order. Small ones are packed into a bucket. A large one goes directly,
unless on some rank it is strided, converted or in the wrong kind of memory: then all large ones go
in pieces. The bucket's halves take turns, so one is packed or unpacked while the other travels.
The extra memory is the bucket, and one piece of an array that only its library can rearrange.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from .._arrays._views import View, item_size
from .._base import _adapters
from .._base._errors import Error
from .._bindings._tables import COLLECTIVES
from .._calls._channel import DEFAULT_BUCKET, Channel
from ._memory import boxes
from ._packing import copy_parts
from ._schedule import EVERYONE, Message, Part, Schedule

_BROADCAST, _SEND, _RECV = (COLLECTIVES[name].code for name in ("broadcast", "send", "recv"))
_MOST_AHEAD = 64  # CUDA's queue is finite, and a launch into a full one waits with no limit
Views = Mapping[Any, View] | list[View]  # by slot


class Transfer:
    """It holds no array, so it can be kept for as long as their shapes and types stay."""

    def __init__(self, schedule: Schedule, rank: int, ranks: int) -> None:
        self._rank, self._half = rank, schedule.half_bucket
        self._messages, self._copies = schedule.messages(ranks), schedule.copies
        self._large = [each for each in self._messages if not each.is_packed]
        sizes = [each.size for each in self._messages if each.is_packed]
        self._largest_staged = max([0, *sizes, *(part.size for part, _ in self._copies)])
        self.size = sum(each.size for each in self._messages)
        self.size += sum(part.size for part, _ in self._copies)

    def renumber(self, sources: Mapping[Any, int], targets: Mapping[Any, int]) -> None:
        """Gives each slot its place in a list, where it is found sooner than in a dict."""

        def placed(part: Part, is_source: bool) -> Part:
            return part._replace(slot=(sources if is_source else targets)[part.slot])

        for message in self._messages:
            message.parts[:] = [
                placed(each, message.sender == self._rank) for each in message.parts
            ]
        self._copies = [(placed(out, True), placed(back, False)) for out, back in self._copies]

    def prepare(self, channel: Channel, sources: Views, targets: Views) -> bool:
        """Moves nothing. Returns whether this rank needs large arrays to come in pieces."""
        staged = [
            size
            for sender, _, (part,), size, _ in self._large
            if not _address(channel, (sources if sender == self._rank else targets), part)
        ]
        self._stride = min(max([self._largest_staged, *staged]), self._half)
        channel.reserve(2 * self._stride)
        return bool(staged)

    def run(
        self,
        channel: Channel,
        sources: Views,
        targets: Views,
        in_pieces: bool,
        report: Callable[[int], object] | None = None,
    ) -> None:
        """`report` is told the size of each message, once it has left or arrived."""
        streams: set[int] = set()
        if channel.on_gpu:
            both = (
                each if isinstance(each, list) else each.values() for each in (sources, targets)
            )
            streams.update(*(view.streams() for view in itertools.chain(*both)))
        with in_order_with(channel, streams):
            self._move_all(channel, sources, targets, in_pieces, report)
            for source, target in self._copies:
                if address := _address(channel, targets, target):
                    self._copy(channel, sources, [source], address, True)
                else:
                    for out, back in zip(self._pieces(source), self._pieces(target), strict=True):
                        self._copy(channel, sources, [out], channel.bucket, True)
                        self._copy(channel, targets, [back], channel.bucket, False)
                if report:
                    report(source.size)
            channel.follow(streams)  # which wrote the strided arrays
            channel.wait()

    def _move_all(
        self,
        channel: Channel,
        sources: Views,
        targets: Views,
        in_pieces: bool,
        report: Callable[[int], object] | None,
    ) -> None:
        arrived: tuple[list[Part], int] | None = None  # in the bucket, and not yet unpacked
        # Only the staged message before this one can still be travelling.
        halves, latest = itertools.cycle((channel.bucket, channel.bucket + self._stride)), 0
        for number, message in enumerate(self._cut() if in_pieces else self._messages):
            sends = message.sender == self._rank
            views = sources if sends else targets
            address = 0 if message.is_packed else _address(channel, views, message.parts[0])
            is_staged = not address
            if is_staged:
                address = next(halves)
                if sends:
                    self._copy(channel, views, message.parts, address, True)
            # The first wait also puts the calls after the streams that the staging follows.
            if is_staged or arrived or report or number % _MOST_AHEAD == 0:
                channel.wait()
            if arrived and not channel.on_gpu:  # a call there would keep it waiting
                self._copy(channel, targets, *arrived, False)
                arrived = None
            self._move(channel, message, address, views)
            if arrived:
                self._copy(channel, targets, *arrived, False)
            arrived = (message.parts, address) if is_staged and not sends else None
            if report and latest:
                report(latest)
            latest = message.size
        channel.wait()
        if arrived:
            self._copy(channel, targets, *arrived, False)
        if report and latest:
            report(latest)

    def _pieces(self, part: Part) -> Iterator[Part]:
        for at in range(0, part.size, self._half):
            yield part._replace(start=part.start + at, size=min(self._half, part.size - at))

    def _cut(self) -> Iterator[Message]:
        for message in self._messages:
            if message.is_packed:
                yield message
            else:
                for piece in self._pieces(message.parts[0]):
                    yield message._replace(parts=[piece], size=piece.size)

    def _move(self, channel: Channel, message: Message, address: int, views: Views) -> None:
        sender, receiver, parts, size, _ = message
        if receiver == EVERYONE:
            operation, peer = _BROADCAST, sender
        else:
            operation, peer = (_SEND, receiver) if sender == self._rank else (_RECV, sender)
        channel.issue(operation, address, address, size, peer, views[parts[0].slot])

    def _copy(
        self, channel: Channel, views: Views, parts: list[Part], address: int, packs: bool
    ) -> None:
        stage(channel, views, parts, address, packs, self._half)


@contextlib.contextmanager
def in_order_with(channel: Channel, streams: Collection[int]) -> Iterator[None]:
    """The block's staging comes after what `streams` hold. It must end by waiting for the channel.

    If an error or Ctrl-C ends it sooner, copies are still queued. The streams then wait for those,
    or one could overwrite what the program writes next. No copy waits for a peer.
    """
    channel.follow(streams)
    try:
        yield
    except BaseException:
        with contextlib.suppress(Error):  # a broken GPU must not hide the first error
            channel.lead(streams)
        raise


def stage(
    channel: Channel,
    views: Views,
    parts: list[Part],
    address: int,
    packs: bool,
    spare_bytes: int = DEFAULT_BUCKET // 2,
) -> None:
    """Copies parts to or from consecutive bytes at `address`, with that much extra memory."""
    copy_parts(channel, views, parts, address, packs, functools.partial(_rearrange, spare_bytes))


def _rearrange(
    spare_bytes: int, channel: Channel, view: View, part: Part, address: int, packs: bool
) -> None:
    """Only its library can stride or convert an array, so it goes through a plain one."""
    kind, streams, item = view.kind, view.streams(), item_size(part.dtype)
    allocate = _adapters.hooks_of(str(kind.library)).allocate
    array = view.array[part.index] if part.index else view.array
    first, last = part.start // item, (part.start + part.size) // item
    # That leaves the allocator room to waste, and the host's wastes several steps.
    step = -(-spare_bytes // (8 if view.on_host else 2) // item)
    shape = tuple(array.shape)
    cut = (boxes(shape, at, min(at + step, last)) for at in range(first, last, step))
    for index in itertools.chain.from_iterable(cut) if shape else [()]:
        piece = array[index]
        device = None if view.on_host else view.device
        plain = View(allocate(tuple(piece.shape), part.dtype, device))
        if packs:
            kind.assign(plain.array, piece)
        channel.follow(streams)
        stage(channel, {0: plain}, [Part(0, part.dtype, plain.size)], address, packs)
        channel.lead(streams)
        if view.on_host:
            channel.wait()
        if not packs:
            kind.assign(piece, plain.array)
        address += plain.size
        del plain


def _address(channel: Channel, views: Views, part: Part) -> int:
    """Where NCCL can find the part as it is, or 0."""
    view = views[part.slot]
    if part.offset is None or not view.is_plain or view.dtype != part.dtype:
        return 0
    return 0 if view.on_host and channel.on_gpu else view.pointer + part.offset + part.start
