"""Directories for ranks that have been to no meeting of ours.

Each leaves its card at one agreed place, reads the cards that are there already, and asks those
ranks once, which tells them its own. Of any two ranks, the later one thus finds the earlier one.
That place is a torch group's store, or after `join` the sponsor: the rank that made the id.
"""

import atexit
import contextlib
import os
import struct
import threading
import time
from typing import Any

from .._base._waiting import SLICE, Deadline, start_thread
from .._handle._handle import Handle
from .._handle._history import History
from ._cards import BLANK, address_of, derive, own_card
from ._directory import Directory, directories
from ._history_client import PATIENCE
from ._statements import Asker, Statement

BORROWED = "borrowed"  # a remark: the owner's own calls are in no history
_SPONSOR, _SPONSORED = struct.Struct(f"!4sI{len(BLANK)}s"), b"card"
_RECORD = struct.Struct(f"!II{len(BLANK)}s")  # size, rank and card
_MOMENT = 4 * SLICE
_using_a_store: set[threading.Event] = set()
os.register_at_fork(after_in_child=_using_a_store.clear)


@atexit.register
def _let_stores_answer() -> None:
    """A thread that returns from torch's C++ while Python ends would abort the process."""
    end = time.monotonic() + 1
    for done in list(_using_a_store):
        done.wait(max(end - time.monotonic(), 0))


def _alone(history: History, size: int, rank: int) -> Directory | None:
    cards = [BLANK] * size
    cards[rank] = own_card(max(size, 2))
    return None if cards[rank] == BLANK else Directory(history, rank, cards)


def _copy_cards(source: Directory, target: Directory) -> None:
    for rank, card in enumerate(source.cards()):
        target.served.place(rank, card)


def through_store(
    store: Any, name: str, history: History, size: int, rank: int
) -> Directory | None:
    """Waits for no rank, since the others may never come. None if this process cannot listen.

    `store` is torch's, and is held only for a moment.
    """
    directory = _alone(history, size, rank) if size > 1 else None
    if directory is None:
        return None
    # torchrun's store outlives a restart, and with it the cards of processes that have ended.
    key = f"ncclink/cards/{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    stores, done = [store], threading.Event()

    def read_records() -> bytes:
        try:
            stores[0].append(key, _RECORD.pack(size, rank, directory.card))
            return bytes(stores[0].get(key))
        finally:
            stores.clear()
            done.set()
            _using_a_store.discard(done)

    def introduce() -> None:
        with contextlib.suppress(Exception):  # a store that fails costs only the diagnosis
            records = [each for each in _RECORD.iter_unpack(read_records()) if each[0] == size]
            for _, other, card in reversed(records):
                directory.served.place(other, card)
            for each in directories[:]:
                if each.card == directory.card:  # a later loan has taken it over
                    _copy_cards(directory, each)
            directory.ask()

    _using_a_store.add(done)
    if (thread := start_thread(introduce)) is not None:
        thread.join(_MOMENT)  # so that, as a rule, a rank that dies next is known to the others
    return directory


def for_loan(store: Any, earlier: Directory | None, handle: Handle) -> Directory | None:
    """For a borrowed torch group. `earlier` is from its last loan, whose handle has gone."""
    directory: Directory | None
    if earlier is not None:
        directory = Directory(handle.history, handle.rank, earlier.cards())
        _copy_cards(earlier, directory)  # any that came meanwhile
        handle.children.update(earlier.children)  # or two children would get the same cards
    else:
        directory = through_store(store, "borrow", handle.history, handle.size, handle.rank)
    if directory is not None:
        directory.publish(BORROWED, True)
        directory.children = handle.children
    return directory


def with_sponsor(uid: bytes, handle: Handle, occasion: object) -> bytes:
    """Puts this rank's card for the coming `grow` at the end of its id, which NCCL leaves zero."""
    if handle.directory is None or any(uid[-_SPONSOR.size :]):
        return uid
    if not address_of(handle.directory.card)[1]:  # a single rank has not listened so far
        handle.directory = _alone(handle.history, 1, 0)
    if handle.directory is None:
        return uid
    card = derive(handle.directory.card, occasion)
    return uid[: -_SPONSOR.size] + _SPONSOR.pack(_SPONSORED, handle.rank, card)


def without_sponsor(uid: bytes) -> bytes:
    """The id as NCCL made it."""
    is_sponsored = uid[-_SPONSOR.size :].startswith(_SPONSORED)
    return uid[: -_SPONSOR.size] + bytes(_SPONSOR.size) if is_sponsored else uid


def through_sponsor(uid: bytes, handle: Handle, deadline: Deadline) -> Directory | None:
    """For a rank that has just joined. The others serve the new communicator a moment later."""
    mark, rank, card = _SPONSOR.unpack(uid[-_SPONSOR.size :])
    if mark != _SPONSORED or rank >= handle.size:
        return None
    if (directory := _alone(handle.history, handle.size, handle.rank)) is None:
        return None
    directory.served.place(rank, card)
    limit = Deadline(deadline.caller, max(min(PATIENCE, deadline.remaining() / 2), 0))
    asker, own = Asker(limit.seconds), directory.served.statement()
    with contextlib.suppress(OSError):  # which a timeout is too
        while (answer := asker.ask_cards([card], own, wants_cards=True).get(card)) is None:
            limit.pause("the rank that made the id")
        if isinstance(answer, Statement):
            placed, unplaced = answer.cards()
            for other, theirs in zip(range(handle.size), placed, strict=False):
                directory.served.place(other, theirs)
            directory.set_unplaced(unplaced)
        untold = set(range(handle.size)) - {handle.rank}
        while untold := {
            other
            for other in untold - directory.ask_with(asker, untold).keys()
            if directory.served.card(other) != BLANK
        }:
            limit.pause("the other ranks")
    return directory
