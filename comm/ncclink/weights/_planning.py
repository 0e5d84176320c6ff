"""Decides who sends which bytes to whom. Every rank decides alike, and keeps only its own part."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._arrays._views import item_size
from .._calls._channel import DEFAULT_BUCKET
from .._transfer._moving import Transfer
from .._transfer._schedule import EVERYONE, Part, Schedule
from .._transfer._spec import Spec
from ._boxes import Box, common, count, whole, within, without
from ._descriptions import Held, Offer, Wish

STEP_BYTES = DEFAULT_BUCKET // 4  # of small tensors, that an iterator gets or gives at once
_LEAST_SHARE = 1 << 20  # of one piece, for each replica that sends some of it
Holders = dict[int, Held]


class Step(NamedTuple):
    transfer: Transfer
    new: dict[str, Spec]  # arrays to make before it, which take the place of a destination
    complete: list[str]  # which of those are whole after it


class Batch(NamedTuple):
    """One rank's part in moving what the senders have offered at once."""

    steps: list[Step]
    data: dict[str, Any]
    must_equal: list[tuple[str, str]]  # this rank's sources that go to the same memory
    is_last: bool


class _Piece(NamedTuple):
    box: Box
    held: Box
    wanted: Box


class Planner:
    def __init__(self, rank: int, size: int, wishes: Mapping[int, Wish]) -> None:
        self._rank, self._size, self._wishes = rank, size, wishes
        self._iterators = [rank for rank, wish in wishes.items() if wish.tensors is None]
        self._specs: dict[str, Spec | None] = {}  # None for plain data
        self._missing: dict[str, tuple[Box, ...]] = {}
        self._writers: dict[tuple[int, str], str] = {}  # for a tie, the name that fills it
        self._spared: set[tuple[int, str]] = set()  # its other names, which need not move
        self._cuts: dict[object, tuple[list[_Piece], tuple[Box, ...]]] = {}  # layers repeat
        self.twins: dict[str, str] = {}  # names that arrive apart, to be compared with their tie
        self.sent_bytes = [0] * size
        self.problems: list[str] = []

    def add(self, offers: Mapping[int, Offer]) -> Batch:
        holders, data = defaultdict[str, Holders](dict), dict[str, Any]()
        for rank, offer in offers.items():
            for name, held in offer.tensors.items():
                holders[name][rank] = held
            data |= {name: value for name, value in offer.data.items() if name not in self._specs}
            for name in offer.data:
                self._admit(name, None, rank)
        is_new = {name: name not in self._specs for name in holders}
        for name, each in holders.items():
            for rank, held in each.items():
                self._admit(name, held.spec, rank)
        must_equal = [
            pair for name in holders if is_new[name] for pair in self._settle_ties(name, holders)
        ]
        steps = []
        for names in () if self.problems else self._steps(holders):
            schedule, new, complete = Schedule(DEFAULT_BUCKET), dict[str, Spec](), []
            for name in names:
                was_open = is_new[name] or bool(self._missing[name])
                self._route(name, holders[name], schedule)
                if was_open and (spec := self._stand_in(name)):
                    new |= {name: spec} if is_new[name] else {}
                    complete += [] if self._missing[name] else [name]
            steps.append(Step(Transfer(schedule, self._rank, self._size), new, complete))
        is_last = not any(offer.has_more for offer in offers.values())
        if is_last:
            if self._iterators and not self._specs:
                self.problems.append("the source has no tensors; a generator serves only once")
            self._check_complete(covered=not self.problems)
        return Batch(steps, data, list(dict.fromkeys(must_equal)), is_last)

    def _admit(self, name: str, spec: Spec | None, sender: int) -> None:
        if name in self._specs:
            known = self._specs[name]
            if (known and known[:2]) != (spec and spec[:2]):
                self.problems.append(
                    f"{name!r} is {spec or 'plain data'} on rank {sender}, but "
                    f"{known or 'plain data'} on another sender"
                )
            return
        self._specs[name] = spec
        self._missing[name] = (whole(spec.shape),) if spec and 0 not in spec.shape else ()
        for rank, wish in self._wishes.items():
            if wish.tensors is None or name in wish.extra_states:
                continue
            if (wanted := wish.tensors.get(name)) is None:
                self.problems.append(f"on rank {rank}: the source has {name!r}, but into does not")
            elif spec is None or wanted.spec[:2] != spec[:2]:
                found = f"{name!r} is {spec or 'plain data'}, but into has {wanted.spec}"
                self.problems.append(f"on rank {rank}: {found}")

    def _settle_ties(self, name: str, holders: Mapping[str, Holders]) -> Iterator[tuple[str, str]]:
        """Two names for one destination must have equal values. The senders compare if they can."""
        for rank, wish in self._wishes.items():
            wanted = wish.tensors and wish.tensors.get(name)
            if not wanted or wanted.tied_to is None:
                continue
            first = self._writers.setdefault((rank, wanted.tied_to), name)
            if first == name:
                continue
            boxes = [{r: held.box for r, held in holders.get(n, {}).items()} for n in (first, name)]
            if boxes[0] == boxes[1]:
                self._spared.add((rank, name))
                yield from [(first, name)] * (self._rank in boxes[0])
            elif rank == self._rank and wanted.box is not None:
                self.twins[name] = first

    def _steps(self, holders: Mapping[str, Holders]) -> Iterator[list[str]]:
        """An iterator must not get much more than one tensor at a time."""
        names: list[str] = []
        size = 0
        for name, each in holders.items():
            spec = next(iter(each.values())).spec
            added = math.prod(spec.shape) * item_size(spec.dtype)
            if self._iterators and names and size + added > STEP_BYTES:
                yield names
                names, size = [], 0
            names.append(name)
            size += added
        if names:
            yield names

    def _stand_in(self, name: str) -> Spec | None:
        """The array that this rank must make for `name`, if any."""
        wish = self._wishes.get(self._rank)
        if wish is None or wish.tensors is None or name in wish.extra_states:
            return wish and self._specs[name]
        if name not in self.twins:
            return None
        spec, box, _, _ = wish.tensors[name]
        return spec._replace(shape=tuple(stop - start for start, stop in box or ()))

    def _route(self, name: str, holders: Holders, schedule: Schedule) -> None:
        spec = next(iter(holders.values())).spec
        senders, receivers = defaultdict[Box, list[int]](list), defaultdict[Box, list[int]](list)
        for rank, held in holders.items():
            if held.box is not None and not (held.is_buffer and held.box in senders):
                senders[held.box].append(rank)
        for rank, wish in self._wishes.items():
            wanted = wish.tensors and wish.tensors.get(name)
            box = wanted.box if wanted else whole(spec.shape)
            if box is not None and (rank, name) not in self._spared:
                receivers[box].append(rank)
        key = self._missing[name], tuple(senders), tuple(receivers)
        if key not in self._cuts:
            self._cuts[key] = _cut(*key)
        pieces, self._missing[name] = self._cuts[key]
        for piece in pieces:
            replicas, ranks = senders[piece.held], receivers[piece.wanted]
            if len(ranks) == self._size - 1 and len(replicas) == 1 and replicas[0] not in ranks:
                ranks = [EVERYONE]
            self._share_out(name, spec.dtype, piece, replicas, ranks, schedule)

    def _share_out(
        self,
        name: str,
        dtype: str,
        piece: _Piece,
        replicas: list[int],
        receivers: list[int],
        schedule: Schedule,
    ) -> None:
        """Gives the sending of a piece to the replicas that have sent least."""
        own, item, elements, sent = self._rank, item_size(dtype), count(piece.box), self.sent_bytes
        if len(replicas) == 1 and own != replicas[0] and {own, EVERYONE}.isdisjoint(receivers):
            sent[replicas[0]] += elements * item * (len(receivers) - (replicas[0] in receivers))
            return

        def part(outer: Box, first: int, last: int) -> Part:
            index, offset = within(piece.box, outer)
            size, start = (last - first) * item, first * item
            return Part(name, dtype, size, start, index, None if offset is None else offset * item)

        shares = max(1, min(len(replicas) // len(receivers), elements * item // _LEAST_SHARE))
        for receiver in receivers:
            if receiver in replicas:
                if receiver == own:
                    ends = part(piece.held, 0, elements), part(piece.wanted, 0, elements)
                    schedule.copies.append(ends)
                continue
            for share, sender in enumerate(sorted(replicas, key=sent.__getitem__)[:shares]):
                first, last = elements * share // shares, elements * (share + 1) // shares
                sent[sender] += (last - first) * item
                if own == sender or receiver in (own, EVERYONE):
                    outer = piece.held if own == sender else piece.wanted
                    schedule.routes[sender, receiver].append(part(outer, first, last))

    def _check_complete(self, covered: bool) -> None:
        for rank, wish in self._wishes.items():
            tensors = wish.tensors or {}
            for name in (*tensors, *wish.extra_states):
                tie = tensors[name].tied_to if name in tensors else None
                if name not in self._specs and (rank, tie) not in self._writers:
                    self.problems.append(f"on rank {rank}: into has {name!r}, but no source does")
        for name, missing in self._missing.items():
            if missing and covered:
                where = ", ".join(f"{start}:{stop}" for start, stop in missing[0])
                self.problems.append(
                    f"no sender has {name!r}[{where}]; every rank that holds a shard must take part"
                )


def _cut(
    missing: tuple[Box, ...], held: tuple[Box, ...], wanted: tuple[Box, ...]
) -> tuple[list[_Piece], tuple[Box, ...]]:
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
            pieces += [_Piece(box, source, target) for box, target in shared if box is not None]
        missing = tuple(left)
    return pieces, missing
