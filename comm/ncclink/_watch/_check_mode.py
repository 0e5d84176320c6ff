"""NCCLINK_CHECK=1: the ranks compare each call before any of its data moves.

For a collective they all-gather a description, and for a transfer its two ends swap one. A group's
descriptions travel in one group too, so they wait for each other no more than its calls would.
"""

import array
import contextlib
import os
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

from .._base._errors import Error, MismatchError
from .._bindings._tables import BY_CODE, COLLECTIVES, Collective
from .._calls._channel import HEADER_BYTES, Channel
from .._calls._group import group_for
from .._calls._launch import PendingCall
from .._handle._handle import Handle
from ._differences import FACTS_BYTES, by_ranks, describe, differ

_MAGIC = b"nck3"
_RECORD = struct.Struct(f"<4si{FACTS_BYTES}s")  # with the number of collectives in its group
assert _RECORD.size == HEADER_BYTES
_PLACE_BYTES = 256
_SEND, _RECV = COLLECTIVES["send"], COLLECTIVES["recv"]
_Differing = list[tuple["_Comparison", list[str]]]


class _Comparison:
    """One call, or half of a sendrecv. In the bucket it has its own record, then the others'."""

    length = HEADER_BYTES  # of a record

    def __init__(self, call: PendingCall, operation: Collective, root: int) -> None:
        self.call, self.operation, self.root = call, operation, root
        self.is_transfer = operation in (_SEND, _RECV)
        self.ranks = [root] if self.is_transfer else range(call.handle.size)
        self.together = 1  # the collectives in its group, on its communicator
        self.ranks_differ_in_number = self.met_a_stranger = False

    @property
    def size(self) -> int:
        return self.length * (1 + len(self.ranks))

    def record(self) -> bytes:
        return _RECORD.pack(_MAGIC, self.together, self.call.facts(self.operation.code, self.root))

    def issue(self, channel: Channel, own: int) -> None:
        others = own + self.length
        if self.is_transfer:
            channel.issue(_SEND.code, own, own, self.length, self.root, None)
            channel.issue(_RECV.code, others, others, self.length, self.root, None)
        else:
            channel.issue(COLLECTIVES["all_gather"].code, own, others, self.length, 0, None)

    def by_rank(self, area: bytes) -> dict[int, bytes]:
        records = (area[at : at + self.length] for at in range(0, self.size, self.length))
        return dict(zip((self.call.handle.rank, *self.ranks), records, strict=True))

    def differences(self, area: bytes) -> list[str]:
        if not any(area[self.length :]):
            raise Error(
                f"{self.call.caller}: NCCLINK_CHECK got no answer, as happens inside another "
                "library's groupStart(); use `with ncclink.group()`"
            )
        records = self.by_rank(area)
        # A send and its recv never have the same record, so two equal ones both count.
        distinct = records.values() if self.is_transfer else set(records.values())
        magics, numbers, calls = zip(*map(_RECORD.unpack, distinct), strict=True)
        self.met_a_stranger = set(magics) != {_MAGIC}
        self.ranks_differ_in_number = len(set(numbers)) > 1
        if self.met_a_stranger:  # whose own ledger has this exchange
            self.call.handle.history.ledger.note_gap()
        elif len(set(numbers)) == 1 and not any(differ(*each) for each in combinations(calls, 2)):
            return []
        return by_ranks({rank: _describe(record) for rank, record in records.items()})


class _Places(_Comparison):
    """For a call on which the ranks disagree. They tell each other where each has made it."""

    length = _PLACE_BYTES

    def record(self) -> bytes:
        return self.call.place.encode(errors="replace")[-self.length :]

    def differences(self, area: bytes) -> list[str]:
        places = {rank: each.rstrip(b"\0") for rank, each in self.by_rank(area).items()}
        return by_ranks({r: each.decode(errors="replace") for r, each in places.items()}, "at")


class _SizesComparison(_Comparison):
    """For an uneven call on which all else agrees. Every rank sees all the lists, and so raises."""

    def __init__(self, call: PendingCall, operation: Collective) -> None:
        super().__init__(call, operation, 0)
        self.length = len(self.record())

    def record(self) -> bytes:
        return self.call.sizes or b""

    def differences(self, area: bytes) -> list[str]:
        values, size = array.array("q", area).tolist(), self.call.handle.size
        lists = [values[at : at + size] for at in range(2 * size, len(values), size)]
        sent, received = lists[::2], lists[1::2]
        if self.operation.cuts and self.operation.joins:
            pairs = ((a, b) for a in range(size) for b in range(size))
            return [
                f"rank {a} has send_sizes[{b}]={sent[a][b]}, but rank {b} has "
                f"recv_sizes[{a}]={received[b][a]}"
                for a, b in pairs
                if sent[a][b] != received[b][a]
            ][:size]
        texts = {rank: f"{self.operation.name}(sizes={each})" for rank, each in enumerate(sent)}
        return by_ranks(texts) if len(set(texts.values())) > 1 else []


def _describe(record: bytes) -> str:
    magic, together, facts = _RECORD.unpack(record)
    if magic != _MAGIC:
        return "something else, or has no NCCLINK_CHECK"
    return describe(facts) + (f", in a group of {together} collectives" if together > 1 else "")


def _comparisons(call: PendingCall) -> list[_Comparison]:
    code, root, source = call.route()
    halves = [(BY_CODE[code], root)]
    if BY_CODE[code].name == "sendrecv":
        halves = [(_SEND, root), (_RECV, source)]
    to_self = (_SEND, call.handle.rank), (_RECV, call.handle.rank)
    return [_Comparison(call, *half) for half in halves if half not in to_self]


def _pair_up(comparisons: list[_Comparison]) -> list[_Comparison]:
    """Orders them so that each transfer's description is paired with its partner's.

    Two ranks may list a send and a recv in any order, so both take what the lower rank sends first.
    """

    def turn(each: _Comparison) -> int:
        if not each.is_transfer:
            return 0
        is_lower = each.call.handle.rank < each.root
        return 1 if is_lower == (each.operation == _SEND) else 2

    return sorted(comparisons, key=turn)


def _compare(channels: dict[Handle, Channel], plans: dict[Handle, list[_Comparison]]) -> _Differing:
    plans = {handle: plan for handle, plan in plans.items() if plan}
    for handle, plan in plans.items():
        channels[handle].reserve(sum(each.size for each in plan))
        channels[handle].upload(b"".join(each.record().ljust(each.size, b"\0") for each in plan))
    if not plans:
        return []
    with group_for(next(iter(plans.values()))[0].call.caller):
        for handle, plan in plans.items():
            place = channels[handle].bucket
            for each in plan:
                each.issue(channels[handle], place)
                place += each.size
    found = []
    for handle, plan in plans.items():
        areas = bytes(channels[handle].download(sum(each.size for each in plan)))
        place = 0
        for each in plan:
            found.append((each, each.differences(areas[place : place + each.size])))
            place += each.size
    return [(each, lines) for each, lines in found if lines]


def _compare_in_rounds(
    channels: dict[Handle, Channel], plans: dict[Handle, list[_Comparison]]
) -> _Differing:
    """A rank with one collective more would pair its description with the others' data. So the
    first collective's tells how many follow, and those are only compared if that agrees.
    """
    first, later = {}, {}
    for handle, plan in plans.items():
        collectives = [each for each in plan if not each.is_transfer]
        for each in collectives:
            each.together = len(collectives)
        later[handle] = collectives[1:]
        first[handle] = _pair_up([*collectives[:1], *(each for each in plan if each.is_transfer)])
    differing = _compare(channels, first)
    for handle, plan in first.items():
        if any(each.ranks_differ_in_number for each in plan):
            differing += [(each, []) for each in later.pop(handle)]
    differing += _compare(channels, later)
    refused = {each.call for each, _ in differing}
    uneven: dict[Handle, list[_Comparison]] = {handle: [] for handle in plans}
    for handle, plan in plans.items():
        for each in plan:
            if each.call.sizes is not None and each.call not in refused:
                uneven[handle].append(_SizesComparison(each.call, each.operation))
    differing += _compare(channels, uneven)
    places: dict[Handle, list[_Comparison]] = {handle: [] for handle in plans}
    for each, lines in differing:
        if lines and not each.met_a_stranger:
            places[each.call.handle].append(_Places(each.call, each.operation, each.root))
    return differing + _compare(channels, places)


def checker() -> Callable[[Sequence[PendingCall], bool], None] | None:
    """What a new handle passes its calls through, or None."""
    setting = os.environ.get("NCCLINK_CHECK", "").strip(" \t\r\n\"'").lower()
    return None if setting in ("", "0", "false", "no", "off") else _compare_and_launch


def _holding(
    handles: list[Handle], caller: str, body: Callable[[dict[Handle, Channel]], None]
) -> None:
    """An ExitStack could be interrupted between taking a lock and noting it."""
    if not handles:
        return body({})
    with Channel(handles[0], caller) as channel:
        _holding(handles[1:], caller, lambda others: body({handles[0]: channel} | others))


def _compare_and_launch(calls: Sequence[PendingCall], grouped: bool) -> None:
    handles = list(dict.fromkeys(call.handle for call in calls))
    _holding(handles, calls[0].caller, partial(_launch_agreed, calls, grouped))


def _launch_agreed(
    calls: Sequence[PendingCall], grouped: bool, channels: dict[Handle, Channel]
) -> None:
    """Other ranks may be waiting for the calls on which all agree."""
    plans: dict[Handle, list[_Comparison]] = {handle: [] for handle in channels}
    try:
        for call in calls:
            plans[call.handle] += _comparisons(call)
            call.announce()
        for handle in channels:
            handle.history.set_muted(True)
        differing = _compare_in_rounds(channels, plans)
        for handle in channels:
            handle.history.set_muted(False)
        for call in calls:
            call.withdraw()
    except BaseException as error:
        for handle, channel in channels.items():
            handle.work.hold(channel.host_memory)  # another library's group may use it at its end
            handle.mark_cut_short("NCCLINK_CHECK", error)
        error.add_note("NCCLINK_CHECK was comparing this call with the other ranks'.")
        raise
    refused = {each.call for each, _ in differing}
    with group_for(calls[0].caller) if grouped else contextlib.nullcontext():
        for call in calls:
            if call not in refused:
                call.launch()
    if differing:
        listed = "".join(f"\n  {line}" for _, lines in differing for line in lines)
        raise MismatchError(
            f"{differing[0][0].call.caller}: the ranks disagree, so this moved no data:{listed}"
        )
