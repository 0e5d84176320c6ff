"""NCCLINK_CHECK=1: the ranks compare each call before any of its data moves.

For a collective they all-gather a description, and for a transfer its two ends swap one. A group's
descriptions travel in one group too, so they wait for each other no more than its calls would.
"""

import array
import contextlib
import hashlib
import os
import struct
from collections.abc import Callable, Sequence
from functools import partial

from .._base._errors import Error, MismatchError
from .._bindings._tables import BY_CODE, COLLECTIVES, REDUCTIONS, TYPE_NAMES, Collective
from .._calls._channel import HEADER_BYTES, Channel
from .._calls._group import group_for
from .._calls._launch import PendingCall
from .._handle._handle import Handle

_MAGIC = b"nclkchk2"
_SHAPE_BYTES = HEADER_BYTES - 40
_RECORD = struct.Struct(f"<8siQiiiii{_SHAPE_BYTES}s")
_UNEVEN = 256  # added to the code of a call with sizes
_SEND, _RECV = COLLECTIVES["send"], COLLECTIVES["recv"]


def _digest(shape: Sequence[int]) -> bytes:
    """Equal for shapes that lay values out alike, and empty for a flat one, which fits any."""
    axes = [length for length in shape if length != 1]
    if len(axes) < 2 or 0 in axes:
        return b""
    return b"#" + hashlib.sha256(repr(axes).encode()).hexdigest()[:12].encode()


def _write_shape(shape: Sequence[int] | None) -> bytes:
    digest = _digest(shape or ())
    text = ",".join(map(str, shape or ())).encode()
    return text if digest and len(text) <= _SHAPE_BYTES else digest


def _read_shape(record: bytes) -> bytes:
    return record[-_SHAPE_BYTES:].rstrip(b"\0")


def _disagree(records: Sequence[bytes]) -> bool:
    if len({record[:-_SHAPE_BYTES] for record in records}) > 1:
        return True
    shapes = set(map(_read_shape, records)) - {b""}
    return len({_digest([*map(int, s.split(b","))]) if b"," in s else s for s in shapes}) > 1


class _Comparison:
    """One call, or half of a sendrecv. In the bucket it has its own record, then the others'."""

    def __init__(self, call: PendingCall, operation: Collective, root: int) -> None:
        _, self._count, self._type, self._op, _, _ = call.facts()
        self.call, self.operation, self.root = call, operation, root
        self.is_transfer = operation in (_SEND, _RECV)
        self.size = HEADER_BYTES * (1 + (1 if self.is_transfer else call.handle.size))
        self.together = 1  # the collectives in its group, on its communicator
        self.ranks_differ_in_number = False

    @property
    def own(self) -> bytes:
        return self._record(self.operation, self.root).ljust(self.size, b"\0")

    def _record(self, operation: Collective, root: int) -> bytes:
        op, root = self._op * operation.reduces, root if operation.ranks else 0
        code = operation.code + _UNEVEN * (self.call.sizes is not None)
        facts = code, self._count, self._type, op, root, self.together, self.call.tag
        return _RECORD.pack(_MAGIC, *facts, _write_shape(self.call.shape))

    def issue(self, channel: Channel, own: int) -> None:
        others = own + HEADER_BYTES
        if self.is_transfer:
            channel.issue(_SEND.code, own, own, HEADER_BYTES, self.root, None)
            channel.issue(_RECV.code, others, others, HEADER_BYTES, self.root, None)
        else:
            channel.issue(COLLECTIVES["all_gather"].code, own, others, HEADER_BYTES, 0, None)

    def differences(self, area: bytes) -> list[str]:
        rank = self.call.handle.rank
        own, *others = (area[at : at + HEADER_BYTES] for at in range(0, self.size, HEADER_BYTES))
        if not any(map(any, others)):
            raise Error(
                f"{self.call.caller}: NCCLINK_CHECK got no answer, as happens inside another "
                "library's groupStart(); use `with ncclink.group()`"
            )
        if not self.is_transfer:
            self.ranks_differ_in_number = len({_RECORD.unpack(each)[-3] for each in others}) > 1
            return _describe_all(dict(enumerate(others))) if _disagree(others) else []
        if not _disagree([others[0], self._record(COLLECTIVES[self.operation.transpose], rank)]):
            return []
        return _describe_all(dict(sorted({rank: own, self.root: others[0]}.items())))


class _SizesComparison(_Comparison):
    """For an uneven call on which all else agrees. Every rank sees all the lists, and so raises."""

    def __init__(self, call: PendingCall, operation: Collective) -> None:
        super().__init__(call, operation, 0)
        self._sizes = call.sizes or b""
        self.size = len(self._sizes) * (1 + call.handle.size)

    @property
    def own(self) -> bytes:
        return self._sizes.ljust(self.size, b"\0")

    def issue(self, channel: Channel, own: int) -> None:
        length = len(self._sizes)
        channel.issue(COLLECTIVES["all_gather"].code, own, own + length, length, 0, None)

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
        return _by_ranks(texts) if len(set(texts.values())) > 1 else []


def _describe(record: bytes) -> str:
    magic, code, count, nccl_type, op, root, together, tag, _ = _RECORD.unpack(record)
    if magic != _MAGIC:
        return "something else, or has no NCCLINK_CHECK"
    operation = BY_CODE[code % _UNEVEN]
    amount = f"sizes=…, count={count} in a row" if code >= _UNEVEN else f"count={count}"
    facts = [amount, f"type={TYPE_NAMES[nccl_type]}"] * (operation.name != "barrier")
    facts += [f"op={REDUCTIONS[op]}"] * operation.reduces
    facts += [f"{name}={root}" for name in operation.ranks]
    facts += [f"tag={tag}"] * bool(tag)
    if shape := _read_shape(record).decode(errors="replace"):
        facts.append(f"shape=({shape.replace(',', ', ')})")
    company = f", in a group of {together} collectives" * (together > 1)
    return f"{operation.name}({', '.join(facts)}){company}"


def _describe_all(records: dict[int, bytes]) -> list[str]:
    return _by_ranks({rank: _describe(record) for rank, record in records.items()})


def _by_ranks(calls: dict[int, str]) -> list[str]:
    ranks: dict[str, list[str]] = {}
    for rank, text in calls.items():
        ranks.setdefault(text, []).append(str(rank))
    return [
        f"{'ranks' if len(who) > 1 else 'rank'} {', '.join(who)} called {text}"
        for text, who in ranks.items()
    ]


def _comparisons(call: PendingCall) -> list[_Comparison]:
    code, _, _, _, root, source = call.facts()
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


def _compare(
    channels: dict[Handle, Channel], plans: dict[Handle, list[_Comparison]]
) -> list[tuple[PendingCall, list[str]]]:
    plans = {handle: plan for handle, plan in plans.items() if plan}
    for handle, plan in plans.items():
        channels[handle].reserve(sum(each.size for each in plan))
        channels[handle].upload(b"".join(each.own for each in plan))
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
            found.append((each.call, each.differences(areas[place : place + each.size])))
            place += each.size
    return [(call, lines) for call, lines in found if lines]


def _compare_in_rounds(
    channels: dict[Handle, Channel], plans: dict[Handle, list[_Comparison]]
) -> list[tuple[PendingCall, list[str]]]:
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
            differing += [(each.call, []) for each in later.pop(handle)]
    differing += _compare(channels, later)
    refused = {call for call, _ in differing}
    uneven: dict[Handle, list[_Comparison]] = {handle: [] for handle in plans}
    for handle, plan in plans.items():
        for each in plan:
            if each.call.sizes is not None and each.call not in refused:
                uneven[handle].append(_SizesComparison(each.call, each.operation))
    return differing + _compare(channels, uneven)


def checker() -> Callable[[Sequence[PendingCall], bool], None] | None:
    """What a new handle passes its calls through, or None."""
    is_off = os.environ.get("NCCLINK_CHECK", "").lower() in ("", "0", "false", "no", "off")
    return None if is_off else _compare_and_launch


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
            handle.history.is_muted = True
        differing = _compare_in_rounds(channels, plans)
        for handle in channels:
            handle.history.is_muted = False
        for call in calls:
            call.withdraw()
    except BaseException as error:
        for handle, channel in channels.items():
            handle.work.hold(channel.host_memory)  # another library's group may use it at its end
            handle.mark_cut_short("NCCLINK_CHECK", error)
        error.add_note("NCCLINK_CHECK was comparing this call with the other ranks'.")
        raise
    refused = {call for call, _ in differing}
    with group_for(calls[0].caller) if grouped else contextlib.nullcontext():
        for call in calls:
            if call not in refused:
                call.launch()
    if differing:
        listed = "".join(f"\n  {line}" for _, lines in differing for line in lines)
        raise MismatchError(
            f"{differing[0][0].caller}: the ranks disagree, so this moved no data:{listed}"
        )
