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
from ._boxes import Box, Piece, count, cut, label_of, whole, within
from ._descriptions import Held, Holders, Offer, Wish
from ._replicas import Comparison, Replicas

STEP_BYTES = DEFAULT_BUCKET // 4  # of small tensors, that an iterator gets or gives at once
_LEAST_SHARE = 1 << 20  # of one piece, for each replica that sends some of it


class Step(NamedTuple):
    transfer: Transfer
    new: dict[str, Spec]  # arrays to make before it, which take the place of a destination
    complete: list[str]  # which of those are whole after it


class Batch(NamedTuple):
    """One rank's part in moving what the senders have offered at once."""

    offered: dict[str, Held]  # as each name's first holder describes it
    steps: list[Step]
    data: dict[str, Any]
    must_equal: list[tuple[str, str]]  # this rank's sources that go to the same memory
    comparison: Comparison
    is_last: bool


class Planner:
    def __init__(self, rank: int, size: int, wishes: Mapping[int, Wish]) -> None:
        self._rank, self._size, self._wishes = rank, size, wishes
        self._iterators = [rank for rank, wish in wishes.items() if wish.tensors is None]
        self._specs: dict[str, Spec | None] = {}  # None for plain data
        self._other_types: dict[str, str | None] = {}  # the first sender's
        self._missing: dict[str, tuple[Box, ...]] = {}
        self._writers: dict[tuple[int, str], str] = {}  # for a tie, the name that fills it
        self._spared: set[tuple[int, str]] = set()  # its other names, which need not move
        self._cuts: dict[object, tuple[list[Piece], tuple[Box, ...]]] = {}  # layers repeat
        self.twins: dict[str, str] = {}  # names that arrive apart, to be compared with their tie
        self.sent_bytes = [0] * size
        self.problems: list[str] = []
        self._replicas = Replicas(rank, self.problems)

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
                self._admit(name, held, rank)
        must_equal = [
            pair for name in holders if is_new[name] for pair in self._settle_ties(name, holders)
        ]
        comparison = self._replicas.add(offers, {} if self.problems else holders)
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
        offered = {name: next(iter(each.values())) for name, each in holders.items()}
        return Batch(offered, steps, data, list(dict.fromkeys(must_equal)), comparison, is_last)

    def _admit(self, name: str, held: Held | None, sender: int) -> None:
        spec, other_type = (held.spec, held.other_type) if held else (None, None)
        if name not in self._specs:
            self._specs[name], self._other_types[name] = spec, other_type
            self._missing[name] = (whole(spec.shape),) if spec and 0 not in spec.shape else ()
        elif ((known := self._specs[name]) and known[:2]) != (spec and spec[:2]):
            self.problems.append(
                f"{name!r} is {spec or 'plain data'} on rank {sender}, but "
                f"{known or 'plain data'} on another sender"
            )
            return
        elif other_type == self._other_types[name]:
            return
        for rank, wish in self._wishes.items():
            if wish.tensors is None or name in wish.extra_states:
                continue
            if (wanted := wish.tensors.get(name)) is None:
                if not wish.is_partial:
                    self.problems.append(
                        f"on rank {rank}: the source has {name!r}, but into does not; pass "
                        "partial=True to take only its own names"
                    )
            elif spec is None or wanted.spec[:2] not in (spec[:2], (other_type, spec.shape)):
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
        spec, box = wish.tensors[name][:2]
        return spec._replace(shape=tuple(stop - start for start, stop in box or ()))

    def _route(self, name: str, holders: Holders, schedule: Schedule) -> None:
        spec = next(iter(holders.values())).spec
        is_buffer = any(held.is_buffer for held in holders.values())
        senders, receivers = defaultdict[Box, list[int]](list), dict[Box, dict[str, list[int]]]()
        for rank, held in holders.items():
            if held.box is not None and not (is_buffer and held.box in senders):
                senders[held.box].append(rank)
        for rank, wish in self._wishes.items():
            if wish.tensors is None or name in wish.extra_states:
                box, dtype = whole(spec.shape), spec.dtype
            elif (wanted := wish.tensors.get(name)) and wanted.box is not None:
                box, dtype = wanted.box, wanted.spec.dtype
            else:
                continue
            if (rank, name) not in self._spared:
                receivers.setdefault(box, {}).setdefault(dtype, []).append(rank)
        key = self._missing[name], tuple(senders), tuple(receivers)
        if key not in self._cuts:
            self._cuts[key] = cut(*key)
        pieces, self._missing[name] = self._cuts[key]
        for piece in pieces:
            replicas = senders[piece.held]
            for dtype, ranks in receivers[piece.wanted].items():
                if len(ranks) == self._size - 1 and len(replicas) == 1 and replicas[0] not in ranks:
                    ranks = [EVERYONE]
                self._share_out(name, dtype, piece, replicas, ranks, schedule)

    def _share_out(
        self,
        name: str,
        dtype: str,
        piece: Piece,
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
            if missing and covered and (spec := self._specs[name]):
                self.problems.append(
                    f"no sender has {label_of(name, missing[0], spec.shape)}; every rank that "
                    "holds a shard must take part"
                )
