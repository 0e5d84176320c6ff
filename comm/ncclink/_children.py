"""Handles that are made from another: split, shrink and grow."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from . import _arguments, _nccl, _newer
from ._closing import abort_unseen, discard
from ._config import Config
from ._config_use import prepare
from ._effective import Setting
from ._errors import Error, NcclError, UnsupportedError
from ._handle import Handle
from ._managing import finish, manage, was_ended
from ._opening import apply_settings, await_handles
from ._pausing import revoke_now, stop_work
from ._waiting import Deadline, Timeout

_NO_COLOR = -1
_COMPARES_NET_NAMES = 22807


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

    def divide(self, call: Callable[[_nccl.Slot], int]) -> Handle | None:
        """For split and shrink, which store the child only when the parent's call ends."""
        unfinished = self._parent.unfinished_slots
        unfinished.append(slot := _nccl.Slot())
        try:
            finish(self._parent, self._caller, call(slot))
        except (NcclError, TimeoutError):
            unfinished.remove(slot)
            failed_child = slot.take()
            discard(failed_child)
            if failed_child and self.shares:
                self._parent.stall_family()
            raise
        unfinished.remove(slot)
        pointer = slot.take()
        return self.adopt(pointer) if pointer else None

    def adopt(self, pointer: int) -> Handle:
        parent = self._parent
        try:
            size, rank, _ = _nccl.identity(pointer, self._caller)
        except NcclError:
            discard(pointer)
            if self.shares:
                parent.stall_family()
            raise
        child = Handle(pointer, size, rank, parent.device, True, self._deadline.seconds)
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
    chosen = (
        _NO_COLOR if color is None else _arguments.integer("split", "color", color, 0, limit, cure)
    )
    order = parent.rank if key is None else _arguments.integer("split", "key", key, -limit, limit)
    if parent.grow_id is not None:
        raise Error("split: it would spoil the id that grow_id() gave; call grow() first")
    child = _Child(parent, deadline, config, "split_share")

    def work() -> Handle | None:
        return child.divide(
            lambda slot: _nccl.split(parent.pointer, chosen, order, slot, child.config)
        )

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

    def work() -> Handle | None:
        # NCCL shrinks no parent that has an error or a call in progress, and a revoke ends both.
        if _nccl.async_state(parent.pointer) != _nccl.SUCCESS:
            if not _newer.has("ncclCommRevoke") or parent.revoked:
                raise UnsupportedError(
                    "shrink: NCCL has an error or a call in progress, and can only recover from "
                    "that once, from version 2.28.7; call abort(), and create a new communicator"
                )
            revoke_now(parent, "shrink")
            child.shares = False
        return child.divide(
            lambda slot: _newer.shrink(parent.pointer, ranks, abort, slot, child.config)
        )

    awaited = f"every rank but {ranks} to call shrink with that list"
    first = partial(stop_work, parent, "shrink") if abort or parent.refusal is not None else None
    made = manage(
        parent, deadline, awaited, work, any_state=True, discard=abort_unseen, first=first
    )
    if made is None:
        raise Error("shrink: NCCL returned no communicator")
    return made


def grow_id(parent: Handle) -> bytes:
    _newer.require("grow_id", "ncclCommGetUniqueId")

    def work() -> bytes:
        # NCCL allows one at a time, until a grow has used it.
        parent.grow_id = parent.grow_id or _newer.grow_id("grow_id", parent.pointer)
        return parent.grow_id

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
        result = _newer.grow(parent.pointer, total, uid, -1, slot, child.config)
        (pointer,), _ = await_handles("grow", result, [slot], was_ended(parent))
        return child.adopt(pointer)

    awaited = f"every rank to call grow, and the new ones Communicator.join, with size {total}"
    return manage(parent, deadline, awaited, work, discard=abort_unseen)
