"""Compares the senders that hold the same part of a tensor.

Each sender weighs its checksums so that, for equal replicas, they cancel in the sum over all ranks.
So the ranks exchange one number each, however many tensors there are, and list their checksums
only to name those that differ.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._arrays._views import View, item_size
from .._calls._channel import Channel
from .._transfer._agreement import Agreement, abridged
from .._transfer._checksums import checksums
from .._transfer._schedule import Part
from ._boxes import Box, common, count, cut, label_of, whole, within
from ._descriptions import Holders, Offer

_CURE = (
    "give different tensors different names; if they are buffers, pass the module, and if it does "
    "not matter whose values are sent, pass check_replicas=False"
)


class Comparison(NamedTuple):
    """One rank's part in comparing a batch. The keys name a part of a tensor, as in a message."""

    parts: dict[str, Part]  # to be summed now, for this batch or for a sender that comes later
    factors: dict[str, int]
    is_needed: bool  # whether any rank has a factor


class Replicas:
    """Finds what must be compared. Every rank finds the same, and keeps only its own part."""

    def __init__(self, rank: int, problems: list[str]) -> None:
        self._rank, self._problems = rank, problems
        self._earlier: dict[str, dict[Box, tuple[int, str]]] = {}  # who has summed it, as what
        self._data: dict[str, tuple[int, str]] = {}
        self._overlaps: dict[object, list[tuple[Box, Box, Box]]] = {}  # layers repeat

    def add(self, offers: Mapping[int, Offer], holders: Mapping[str, Holders]) -> Comparison:
        self._parts, self._factors = dict[str, Part](), defaultdict[str, int](int)
        self._is_needed = False
        if len(offers) > 1 and any(offer.checks_replicas for offer in offers.values()):
            unfinished = {rank for rank, offer in offers.items() if offer.has_more}
            for name, each in holders.items():
                if not any(held.is_buffer for held in each.values()):
                    self._add_tensor(name, each, may_recur=not unfinished <= each.keys())
            for rank, offer in offers.items():
                for name, value in offer.data.items():
                    first, text = self._data.setdefault(name, (rank, repr(value)))
                    if text != repr(value):
                        self._problems.append(_differs(repr(name), first, rank))
        return Comparison(self._parts, self._factors, self._is_needed)

    def _add_tensor(self, name: str, holders: Holders, may_recur: bool) -> None:
        spec, senders = next(iter(holders.values())).spec, defaultdict[Box, list[int]](list)
        for rank, held in holders.items():
            if held.box is not None:
                senders[held.box].append(rank)
        types = {held.own_type or spec.dtype for held in holders.values()}
        dtype = types.pop() if len(types) == 1 else spec.dtype

        def sums(box: Box, ranks: list[int]) -> list[int]:
            """Has these ranks sum that box now."""
            if self._rank in ranks:
                index, offset = within(box, holders[self._rank].box or ())
                item, label = item_size(dtype), label_of(name, box, spec.shape)
                start = None if offset is None else offset * item
                self._parts[label] = Part(name, dtype, count(box) * item, 0, index, start)
            return ranks

        for box, first, second in self._overlapping(spec.shape, tuple(senders)):
            self._compare(name, box, spec.shape, sums(box, [senders[first][0], senders[second][0]]))
        earlier = self._earlier.get(name, {})
        for box, ranks in senders.items():
            if len(ranks) > 1:
                self._compare(name, box, spec.shape, sums(box, ranks))
            if box in earlier and earlier[box][1] == dtype:
                self._compare(name, box, spec.shape, [earlier[box][0], *sums(box, ranks[:1])])
            elif any(common(box, each) is not None for each in earlier):
                self._problems.append(
                    f"rank {ranks[0]} has {name!r} later than another sender, and in another type "
                    "or shard, so they cannot be compared; yield the tensors in the same order"
                )
        for box, ranks in senders.items() if may_recur else ():
            self._earlier.setdefault(name, {}).setdefault(box, (sums(box, ranks[:1])[0], dtype))

    def _overlapping(
        self, shape: tuple[int, ...], boxes: tuple[Box, ...]
    ) -> list[tuple[Box, Box, Box]]:
        """Where two different boxes meet, as a whole tensor and a shard do, and those two."""
        if (shape, boxes) not in self._overlaps:
            everything = (whole(shape),)
            covered = count(everything[0]) - sum(map(count, cut(everything, boxes, ())[1]))
            pieces = cut(everything, boxes, boxes)[0] if sum(map(count, boxes)) > covered else []
            self._overlaps[shape, boxes] = [each for each in pieces if each.held != each.wanted]
        return self._overlaps[shape, boxes]

    def _compare(self, name: str, box: Box, shape: tuple[int, ...], ranks: list[int]) -> None:
        self._is_needed = True
        if self._rank in ranks:
            label = label_of(name, box, shape)
            # Without a key of its own, one difference could cancel another.
            digest = hashlib.blake2b(f"{label}{ranks[0]} {ranks[1]}".encode(), digest_size=8)
            key = int.from_bytes(digest.digest()) | 1
            self._factors[label] += key * (1 - len(ranks) if self._rank == ranks[0] else 1)


def _differs(label: str, first: int, second: int) -> str:
    return f"{label} differs between the senders {first} and {second}"


def _read_checksums(sent: Any) -> dict[str, int]:
    return {str(label): int(checksum) for label, checksum in dict(sent).items()}


def compare(
    agreement: Agreement,
    channel: Channel,
    comparison: Comparison,
    views: Mapping[str, View],
    known: dict[str, int],
) -> None:
    """Raises on every rank if replicas differ. `known` has this call's checksums so far."""
    parts, factors = comparison.parts, comparison.factors
    known.update(zip(parts, checksums(channel, views, [*parts.values()]), strict=True))
    if not comparison.is_needed:
        return
    if agreement.cancels(sum(known[label] * factor for label, factor in factors.items())):
        return
    messages = agreement.round(message={label: known[label] for label in factors}).messages
    first, lines = dict[str, tuple[int, int]](), dict[str, str]()
    for rank, sent in messages.items():
        for label, checksum in agreement.read(rank, _read_checksums, sent).items():
            if first.setdefault(label, (rank, checksum))[1] != checksum:
                lines.setdefault(label, _differs(label, first[label][0], rank))
    raise agreement.refusal([*abridged([*lines.values()]), _CURE])
