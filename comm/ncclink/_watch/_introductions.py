"""Directories for ranks that have been to no meeting of ours.

Each leaves its card at one agreed place, reads the cards that are there already, and asks those
ranks once, which tells them its own. Of any two ranks, the later one thus finds the earlier one.
"""

import atexit
import contextlib
import os
import struct
import threading
import time
from typing import Any

from .._base._waiting import SLICE, start_thread
from .._handle._history import History
from ._cards import BLANK, own_card
from ._directory import Directory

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
    cards[rank] = own_card(size)
    return None if cards[rank] == BLANK else Directory(history, rank, cards)


def through_store(
    store: Any, name: str, history: History, size: int, rank: int
) -> Directory | None:
    """Waits for no rank, since the others may never come. None if this process cannot listen.

    `store` is torch's, and is held only for a moment.
    """
    directory = _alone(history, size, rank)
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
            for their_size, other, card in reversed(list(_RECORD.iter_unpack(read_records()))):
                if their_size == size:
                    directory.served.place(other, card)
            directory.ask()

    _using_a_store.add(done)
    if (thread := start_thread(introduce)) is not None:
        thread.join(_MOMENT)  # so that, as a rule, a rank that dies next is known to the others
    return directory
