"""Handles that are made from another: split, shrink, grow and join."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from .._base import _arguments
from .._base._errors import ClosedError, Error, NcclError, UnsupportedError
from .._base._waiting import Deadline, Timeout
from .._bindings import _nccl, _newer
from .._bindings._tables import Defect, has_defect
from .._config._config import Config
from .._config._effective import Setting
from .._config._use import prepare
from .._handle._handle import Handle
from .._watch._directory import waiting_in
from .._watch._going_on import claim_to_go_on
from .._watch._introductions import through_sponsor, with_sponsor, without_sponsor
from .._watch._referee import appoint_referee
from ._blocked_calls import aborting_when, draining
from ._closing import abort_unseen, discard
from ._opening import apply_settings, await_handles, create, new_handle
from ._pausing import START_AGAIN, revoke_now, stop_work
from ._slow_calls import finish, manage, was_ended

_NO_COLOR = -1
_COMPARES_NET_NAMES = 22807


def _next_occasion(parent: Handle, *call: object) -> object:
    """Names a child. Every rank that takes part counts the same calls."""
    return call, parent.children[call]


class _Child:
    """The checked config of a child. NCCL must never see a bad one: that corrupts the parent."""

    def __init__(self, parent: Handle, deadline: Deadline, config: object, share: str = "") -> None:
        self._parent, self._deadline, self._caller = parent, deadline, deadline.caller
        self._copy: Config | None = None
        self._settings: dict[str, Setting] | None = None
        if config is not None:
            self._copy, self._settings = prepare(self._caller, config, _nccl.version())
        self.config = 0 if self._copy is None else self._copy.unsafe_get_ptr()
        inherited = parent.settings or {}
        self.shares = share in inherited and bool(inherited[share].value) and not parent.revoked
        if self.shares and self._settings is not None:
            self._check_network(inherited["net_name"].value, self._settings["net_name"].value)

    def _check_network(self, parents: object, own: object) -> None:
        """NCCL compares the two names without checking that the parent has one."""
        if own is None or _nccl.version() < _COMPARES_NET_NAMES:
            return
        if parents is None or str(parents).lower() != str(own).lower():
            raise ValueError(
                f"{self._caller}: config field net_name={own!r} differs from the parent's "
                f"({parents!r}), whose resources it shares; leave it unset, or create the parent "
                f"without {self._caller}_share"
            )

    def blocks(self) -> bool:
        if self._settings is None:
            return not self._parent.nonblocking
        return bool(self._settings["blocking"].value)

    def refuse_after(self, *calls: str) -> None:
        """NCCL would take what an unfinished call left in the parent's sockets for an answer."""
        for call in calls:
            if call in self._parent.unfinished_calls and not _nccl.is_host():
                raise UnsupportedError(
                    f"{self._caller}: an earlier {call} did not finish, so NCCL would wait for "
                    f"ever; {START_AGAIN}"
                )

    def divide(self, call: Callable[[_nccl.Slot], int]) -> int:
        """For split and shrink, which store the child only when the parent's call ends."""
        parent, slot = self._parent, _nccl.Slot()
        parent.has_shared |= self.shares
        parent.unfinished_slots.append(slot)  # after a failure, the child ends with the parent
        try:
            finish(parent, self._caller, call(slot))
        except (ClosedError, NcclError, TimeoutError) as error:
            failed = isinstance(error, NcclError) and not was_ended(parent)()
            if not failed or getattr(error, "code", None) == _nccl.REMOTE_ERROR:
                parent.unfinished_calls.add(self._caller)
            if self.shares and slot.peek():  # then the parent does not point into it
                self.discard(slot.take())
            raise
        parent.unfinished_slots.remove(slot)
        return slot.take()

    def discard(self, pointer: int) -> None:
        discard(pointer)
        if self.shares:
            self._parent.stall_family()

    def occasion(self, *call: object) -> object:
        occasion = _next_occasion(self._parent, *call)
        self._parent.children[call] += 1
        return occasion

    def adopt(self, pointer: int, occasion: object, without: list[int] | None) -> Handle:
        """`without` is the parent's ranks that the child lacks, or None if we cannot know."""
        parent = self._parent
        if not pointer:
            raise Error(f"{self._caller}: NCCL returned no communicator")
        try:
            size, rank, _ = _nccl.identity(pointer, self._caller)
        except NcclError:
            self.discard(pointer)
            raise
        child = new_handle(pointer, size, rank, parent.device, True, self._deadline)
        child.origin, child.has_shared = (parent.origin, occasion), self.shares
        if parent.directory is not None:
            child.directory = parent.directory.for_child(child, occasion, without)
            appoint_referee(child)
        child.is_all_local = parent.is_all_local and self._caller != "grow"
        if self._settings is None:
            child.settings, child.nonblocking = parent.settings, parent.nonblocking
        else:
            apply_settings(child, self._settings, False)
        if self.shares:  # NCCL allows one thread at a time among communicators that share resources
            child.lock = parent.lock
        return child


def split(
    parent: Handle, color: object, key: object, config: object, timeout: Timeout
) -> Handle | None:
    deadline = Deadline("split", timeout, parent.timeout)
    limit = _arguments.INT_MAX
    cure = "pass 0 or more, or None to join no group"
    if color is not None:
        chosen = _arguments.integer("split", "color", color, 0, limit, cure)
    elif has_defect(Defect.CRASHES_WITHOUT_COLOR):
        chosen = _NO_COLOR - 1 - parent.rank  # which no other rank has
    else:
        chosen = _NO_COLOR
    order = parent.rank if key is None else _arguments.integer("split", "key", key, -limit, limit)
    if parent.grow_id is not None:
        raise Error("split: it would spoil the id that grow_id() gave; call grow() first")
    child = _Child(parent, deadline, config, "split_share")

    def work() -> Handle | None:
        child.refuse_after("split", "shrink")
        occasion, given = (child.occasion("split"), chosen), 0 if color is None else child.config
        parent.history.begin_step("split")
        pointer = child.divide(lambda slot: _nccl.split(parent.pointer, chosen, order, slot, given))
        if color is not None:
            return child.adopt(pointer, occasion, None)
        if pointer and (result := _nccl.destroy(pointer)) != _nccl.SUCCESS:
            error = _nccl.error_for(result, "split")
            _nccl.close_group()  # a failed destroy can leave NCCL's own open
            child.discard(pointer)
            raise error
        return None

    awaited = "every rank to call split"
    return manage(parent, deadline, awaited, work, any_state=parent.revoked, discard=abort_unseen)


def _excluded_ranks(parent: Handle, exclude: Any) -> list[int]:
    """NCCL checks none of this, and would give the ranks different sizes."""
    listed = exclude if isinstance(exclude, Iterable) else [exclude]
    ranks = {_arguments.integer("shrink", "exclude", rank, 0, parent.size - 1) for rank in listed}
    if not ranks:
        raise ValueError("shrink: exclude is empty; for a copy of the communicator, use split(0)")
    if parent.rank in ranks:
        raise ValueError(f"shrink: exclude has this rank ({parent.rank}); only the others call it")
    return sorted(ranks)


def shrink(
    parent: Handle, exclude: object, abort: object, config: object, timeout: Timeout
) -> Handle:
    deadline = Deadline("shrink", timeout, parent.timeout)
    _newer.require("shrink", "ncclCommShrink")
    ranks = _excluded_ranks(parent, exclude)
    if not isinstance(abort, bool):
        raise TypeError(f"shrink: abort must be True or False, not {_arguments.show(abort)}")
    if parent.suspended:
        parent.require_open("shrink")
    child = _Child(parent, deadline, config, "" if abort else "shrink_share")
    # After a fault, work may be stuck on the GPU, and the child's would queue behind it.
    stops = abort or parent.refusal is not None
    if stops and child.shares:
        raise Error(
            "shrink: this rank's work must be stopped, and then it cannot share resources as "
            "shrink_share asks; pass abort=True on every rank"
        )

    def first() -> None:
        claim_to_go_on(parent.directory, ranks, stops, deadline)
        if stops:
            return stop_work(parent, deadline)
        with contextlib.suppress(NcclError):  # `work` deals with it
            parent.synchronize(deadline)

    def start(slot: _nccl.Slot) -> int:
        """The group keeps NCCL's wait for its kernels apart from its wait for the other ranks."""
        with draining(parent):
            parent.require_unclosed("shrink")
            _nccl.open_group()
            result = _newer.shrink(parent.pointer, ranks, stops, slot, child.config)
            if parent.nonblocking:
                return _end_group(result)
        return _end_group(result)

    def work() -> Handle:
        if len(ranks) < parent.size - 1:
            child.refuse_after("shrink")
        if _nccl.async_state(parent.pointer) != _nccl.SUCCESS:
            _revoke_for_shrink(parent)
            child.shares = False
        pointer = child.divide(start)
        return child.adopt(pointer, child.occasion("shrink", *ranks), ranks)

    awaited = f"every rank but {ranks} to call shrink with that list"
    with waiting_in("shrink"):
        return manage(
            parent, deadline, awaited, work, any_state=True, discard=abort_unseen, first=first
        )


def _end_group(result: int) -> int:
    ended = _nccl.close_group()
    return ended if result == _nccl.SUCCESS else result


def _revoke_for_shrink(parent: Handle) -> None:
    """NCCL shrinks no parent that has an error or a call in progress, and a revoke ends both."""
    if not _newer.has("ncclCommRevoke") or parent.revoked:
        raise UnsupportedError(
            "shrink: NCCL has an error or a call in progress, and can only recover from that "
            f"once, from version 2.28.7; {START_AGAIN}"
        )
    try:
        revoke_now(parent, "shrink")
    except NcclError as error:  # a network's error outlives the revoke
        raise NcclError(
            error.code, f"{error}; NCCL cannot shrink after that, so {START_AGAIN}"
        ) from None


def grow_id(parent: Handle) -> bytes:
    _newer.require("grow_id", "ncclCommGetUniqueId")

    def work() -> bytes:
        # NCCL allows one at a time, until a grow has used it.
        parent.grow_id = parent.grow_id or _newer.grow_id("grow_id", parent.pointer)
        return with_sponsor(parent.grow_id, parent, _next_occasion(parent, "grow"))

    return manage(parent, Deadline("grow_id", parent.timeout), "NCCL", work)


def grow(parent: Handle, size: object, config: object, timeout: Timeout) -> Handle:
    deadline = Deadline("grow", timeout, parent.timeout)
    _newer.require("grow", "ncclCommGrow")
    cure = f"pass the new total, which is more than {parent.size}"
    total = _arguments.integer("grow", "size", size, parent.size + 1, _arguments.INT_MAX, cure)
    if parent.size == 1 and parent.grow_id is None:
        raise ValueError("grow: call grow_id() first, and give its result to the new ranks")
    child = _Child(parent, deadline, config)

    def work() -> Handle:
        slot, uid, parent.grow_id = _nccl.Slot(), parent.grow_id, None
        ended = was_ended(parent)
        parent.history.begin_step("grow")
        with aborting_when(lambda: child.blocks() and ended(), slot, parent.device):
            result = _newer.grow(parent.pointer, total, uid, -1, slot, child.config)
        (pointer,), _ = await_handles("grow", result, [slot], ended)
        return child.adopt(pointer, child.occasion("grow"), [])

    awaited = f"every rank to call grow, and the new ones Communicator.join, with size {total}"
    return manage(parent, deadline, awaited, work, discard=abort_unseen)


def join(
    size: int, rank: int, uid: bytes, config: object, device: object, timeout: Timeout
) -> Handle:
    _newer.require("join", "ncclCommGrow")
    deadline = Deadline("join", timeout)
    handle = create("join", size, rank, without_sponsor(uid), config, device, deadline, _newer.join)
    try:
        handle.directory = through_sponsor(uid, handle, deadline)
        appoint_referee(handle)
    except BaseException:
        abort_unseen(handle)
        raise
    return handle
