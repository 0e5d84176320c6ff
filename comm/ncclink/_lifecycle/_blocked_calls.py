"""Ends a call that waits inside NCCL, with no help from the peers.

In a group, an abort or a revoke raises NCCL's abort flag at once, but frees nothing until the
group ends. In between, a thread that waits on the communicator sees the flag and returns.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .._base._errors import NcclError
from .._base._waiting import SLICE, start_thread
from .._bindings import _nccl, _newer
from .._bindings._devices import make_current
from .._bindings._tables import Defect, has_defect
from .._handle._handle import Handle
from .._watch._cards import BLANK, address_of

GRACE = 1.0  # after this many seconds, a thread that still has the lock must be blocked in NCCL
_GROUPS_ABORTS = 22203
_IS_SUSPENDED = 1


def is_possible() -> bool:
    return _nccl.version() >= _GROUPS_ABORTS


def evict(handle: Handle, stop: Callable[[], object]) -> int:
    """Takes the lock from a thread that is inside NCCL. `stop` aborts or revokes the handle."""
    stops = [stop]

    def stop_once() -> None:
        if stops and not handle.is_draining:  # or NCCL would lower the flag that `stop` raises
            stops.pop()()

    _nccl.open_group()
    handle.lock.acquire(stop_once)  # we queue first, so that nobody frees the handle before us
    stop_once()
    return _nccl.close_group()


@contextlib.contextmanager
def draining(handle: Handle) -> Iterator[None]:
    """For a call in which NCCL raises the abort flag, waits for its kernels, and lowers the flag.

    That wait can be long, since another communicator's kernel may be stuck ahead on the stream.
    """
    handle.is_draining = True
    try:
        yield
    finally:
        handle.is_draining = False


@contextlib.contextmanager
def aborting_when(give_up: Callable[[], bool], slot: _nccl.Slot, device: int) -> Iterator[None]:
    """For a blocking call that stores a new handle, and then waits. An abort empties the slot."""
    returned, turn = threading.Event(), threading.Lock()

    def watch() -> None:
        while not returned.wait(SLICE):
            with turn:
                if not returned.is_set() and give_up() and slot.peek():
                    make_current(device)
                    _nccl.open_group()
                    _nccl.abort(slot.peek())
                    returned.wait()
                    slot.take()
                    _nccl.close_group()

    if is_possible():
        start_thread(watch)
    try:
        yield
    finally:
        returned.set()
        with turn:  # waits for an abort that has begun
            pass


def _has_peer_on_this_machine(handle: Handle) -> bool:
    if (directory := handle.directory) is None:
        return handle.is_all_local and handle.size > 1
    hosts = [address_of(card)[0] for card in directory.cards() if card != BLANK]
    return hosts.count(address_of(directory.card)[0]) > 1


def is_suspended(handle: Handle) -> bool:
    return bool(_newer.memory_statistic("memory_stats", handle.pointer, _IS_SUSPENDED))


def resume_alone(handle: Handle) -> None:
    """Before an abort. A resume maps this rank's memory again first, and only then waits.

    It cannot map that of a neighbouring GPU without that rank's help. The abort then stops freeing
    all the same, and would leak what the resume had brought back as well.
    """
    if not handle.has_suspended or not has_defect(Defect.LEAKS_IF_SUSPENDED):
        return
    if _has_peer_on_this_machine(handle) or _nccl.async_state(handle.pointer) != _nccl.SUCCESS:
        return

    def resume() -> None:
        make_current(handle.device)
        _newer.call_with_flags("ncclCommResume", handle.pointer, 0)

    with contextlib.suppress(NcclError):
        if not is_suspended(handle):
            return
        if handle.nonblocking:
            return resume()  # the abort ends its wait
        _nccl.open_group()
        stopped = _newer.call_with_flags("ncclCommRevoke", handle.pointer, 0) == _nccl.SUCCESS
        if stopped and (outside_the_group := start_thread(resume)):
            outside_the_group.join()
        _nccl.close_group()
