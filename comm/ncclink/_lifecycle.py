"""Creating, borrowing, splitting and ending handles."""

import math
import threading
from collections.abc import Callable

from . import _arguments, _cuda, _linker, _nccl
from ._adapters import Loan
from ._config_use import prepare
from ._effective import Setting, effective_settings
from ._errors import ClosedError, Error, NcclError, warn
from ._group import refuse_inside_group
from ._handle import Handle, find_handle
from ._nccl import IN_PROGRESS
from ._waiting import DEFAULT_TIMEOUT, Deadline, Timeout, run_on_helper, start_thread

_NO_COLOR = -1
_COMPARES_NET_NAMES = 22807
_ABORT_GRACE = 1.0


def gpu_count() -> int:
    """The host library needs no GPU, so it only sees those of a program that uses CUDA."""
    return _cuda.device_count(load=not _nccl.is_host())


def choose_device(caller: str, device: object) -> int:
    index = _arguments.device_index(caller, device)
    count = gpu_count()
    if index is None:
        return _cuda.current_device()
    if 0 < count <= index:
        raise ValueError(
            f"{caller}: device={index} does not exist; pass 0 to {count - 1}, or check "
            "CUDA_VISIBLE_DEVICES"
        )
    return index


def _make_current(device: int) -> None:
    gpu = _cuda.open_device(device)
    if gpu is not None:
        gpu.make_current()


def _poll(pointer: int, caller: str, give_up: Callable[[], bool]) -> bool:
    """Waits on a helper thread until NCCL's call ends. Returns whether it had to wait."""
    endless = Deadline(caller, math.inf)
    waited = False
    while (state := _nccl.async_state(pointer)) == IN_PROGRESS:
        if give_up():
            raise ClosedError(f"{caller}: the communicator was aborted")
        endless.pause("NCCL")
        waited = True
    _nccl.check(state, caller)
    return waited


def _discard(pointer: int) -> None:
    if pointer:
        _nccl.abort(pointer)


def create(
    caller: str,
    size: int,
    rank: int,
    get_id: Callable[[Deadline], bytes],
    config: object,
    device: object,
    timeout: Timeout,
) -> Handle:
    """`get_id` runs after every argument has been checked, since it may wait for peers."""
    deadline = Deadline(caller, timeout)
    refuse_inside_group(caller)
    copy, settings = prepare(caller, config, _nccl.version())
    index = choose_device(caller, device)
    uid = get_id(deadline)

    def initialise(abandoned: threading.Event) -> Handle:
        _make_current(index)
        slot = _nccl.Slot()
        result = _nccl.init_rank(slot, size, uid, rank, copy.unsafe_get_ptr())
        pointer = slot.take()
        try:
            _nccl.check(result, caller)
            if not pointer:
                raise Error(f"{caller}: NCCL returned no communicator")
            waited = _poll(pointer, caller, abandoned.is_set)
        except BaseException as error:
            _nccl.close_stray_group()
            _discard(pointer)
            if isinstance(error, NcclError) and not _nccl.is_host() and not gpu_count():
                error.add_note("No GPU is visible. `ncclink host COMMAND` runs without one.")
            raise
        handle = Handle(pointer, size, rank, index, True, deadline.seconds)
        _apply(handle, settings, waited or result == IN_PROGRESS)
        return handle

    awaited = f"all {size} ranks to join; check that each calls with this size and the same id"
    return run_on_helper(initialise, deadline, awaited, _abort_unseen)


def _apply(handle: Handle, settings: dict[str, Setting], seen_in_progress: bool) -> None:
    handle.settings = settings
    handle.nonblocking = seen_in_progress or not settings["blocking"].value


def _abort_unseen(handle: Handle | None) -> None:
    if handle is not None and handle.mark_aborted():
        _discard(handle.pointer)


def adopt(caller: str, loan: Loan, wanted: int | None = None) -> Handle:
    """The handle for a communicator that something else owns."""
    handle = find_handle(loan.address)
    if handle is None or not (handle.owned or handle.is_alive):
        handle = _adopt_afresh(caller, loan.address, handle)
        handle.is_alive = loan.is_alive
        handle.nonblocking |= loan.nonblocking
    if wanted is not None and wanted != handle.device:
        raise ValueError(
            f"{caller}: device={wanted}, but the communicator is on device {handle.device}; leave "
            "device= out"
        )
    return handle


def _adopt_afresh(caller: str, pointer: int, earlier: Handle | None) -> Handle:
    if not _nccl.is_host() and not _linker.is_readable(pointer):
        raise ValueError(f"{caller}: address {pointer:#x} is not readable; pass an ncclComm_t")
    deadline = Deadline(caller, None)
    waited = False
    while _nccl.async_state(pointer) == IN_PROGRESS:
        deadline.pause("the owner's call on the communicator to end")
        waited = True
    identity = _nccl.identity(pointer, caller)
    # Nothing tells us when an earlier from_ptr's communicator ended and its address was reused.
    if earlier and not earlier.refusal and identity == (earlier.size, earlier.rank, earlier.device):
        return earlier
    gpu_count()  # loads the driver, which the handle needs to follow streams
    handle = Handle(pointer, *identity, False, DEFAULT_TIMEOUT)
    handle.nonblocking = waited or not effective_settings({}, _nccl.version())["blocking"].value
    return handle


def split(
    parent: Handle, color: object, key: object, config: object, timeout: Timeout
) -> Handle | None:
    deadline = Deadline("split", timeout, parent.timeout)
    refuse_inside_group("split")
    limit = _arguments.INT_MAX
    cure = "pass 0 or more, or None to join no group"
    chosen = (
        _NO_COLOR if color is None else _arguments.integer("split", "color", color, 0, limit, cure)
    )
    order = parent.rank if key is None else _arguments.integer("split", "key", key, -limit, limit)
    # NCCL must never see a bad config here: rejecting one corrupts the parent.
    copy, settings = (None, None) if config is None else prepare("split", config, _nccl.version())
    shares = parent.settings is not None and bool(parent.settings["split_share"].value)
    if shares and settings is not None and parent.settings is not None:
        _check_same_network(parent.settings["net_name"].value, settings["net_name"].value)

    def divide(_abandoned: threading.Event) -> Handle | None:
        # It goes on when the caller gives up: only an abort of the parent ends NCCL's wait.
        slot = parent.unfinished_slot = _nccl.Slot()
        try:
            _make_current(parent.device)
            address = 0 if copy is None else copy.unsafe_get_ptr()
            _nccl.check(_nccl.split(parent.pointer, chosen, order, slot, address), "split")
            _poll(parent.pointer, "split", lambda: parent.closed)
        except (NcclError, TimeoutError) as error:
            failed_child = slot.take()
            _discard(failed_child)
            if failed_child and shares:
                parent.stall_family()
            if _nccl.async_state(parent.pointer) != _nccl.SUCCESS:
                parent.mark_failed(error)
            raise
        else:
            pointer = slot.take()
        finally:
            parent.lock.release()
        if not pointer:
            return None
        size, rank, _ = _nccl.identity(pointer, "split")
        child = Handle(pointer, size, rank, parent.device, True, deadline.seconds)
        if settings is None:
            child.settings, child.nonblocking = parent.settings, parent.nonblocking
        else:
            _apply(child, settings, False)
        if shares:  # NCCL allows one thread at a time among communicators that share resources
            child.lock = parent.lock
        return child

    parent.acquire("split", deadline)
    try:
        parent.settle("split")
    except BaseException:
        parent.lock.release()
        raise
    parent.lock.disown()
    try:
        return run_on_helper(divide, deadline, "every rank to call split", _abort_unseen)
    except BaseException as error:
        if not isinstance(error, Error):
            parent.mark_stalled(f"split was ended by {type(error).__name__}")
        raise


def _check_same_network(parents: object, own: object) -> None:
    """NCCL compares the two names without checking that the parent has one."""
    if own is None or _nccl.version() < _COMPARES_NET_NAMES:
        return
    if parents is None or str(parents).lower() != str(own).lower():
        raise ValueError(
            f"split: config field net_name={own!r} differs from the parent's ({parents!r}), whose "
            "resources it shares; leave it unset, or create the parent without split_share"
        )


def close(handle: Handle, timeout: Timeout) -> None:
    deadline = Deadline("close", timeout, handle.timeout)
    refuse_inside_group("close")
    if handle.failure is not None:  # destroying a failed communicator frees nothing
        return abort(handle)
    if handle.lock.is_mine():
        raise Error("close: this thread is inside a call on the communicator; use abort()")

    def destroy(abandoned: threading.Event) -> None:
        try:
            _make_current(handle.device)
            _nccl.limit_host_waits(handle.pointer, 0)
            _nccl.check(_nccl.finalize(handle.pointer), "close")
            _poll(handle.pointer, "close", abandoned.is_set)
            _nccl.check(_nccl.destroy(handle.pointer), "close")
        except BaseException:
            _nccl.close_stray_group()
            handle.stall_family()
            _discard(handle.pointer)
            raise
        finally:
            handle.work.forget()
            handle.lock.release()

    try:
        handle.acquire("close", deadline)
        try:
            handle.synchronize(deadline)
            if not handle.mark_closed("is closed"):
                handle.require_open("close")
        except BaseException:
            handle.lock.release()
            raise
    except ClosedError:
        if handle.aborted:  # by another thread, so the work that we waited for never finished
            raise
        return None
    except NcclError:
        abort(handle)
        raise
    handle.lock.disown()
    awaited = "the other ranks to close; all must close their communicators, in the same order"
    return run_on_helper(destroy, deadline, awaited)


def abort(handle: Handle) -> None:
    if not handle.mark_aborted():
        return
    _nccl.cancel_host_waits(handle.pointer)

    def free(_abandoned: object = None) -> None:
        try:
            _make_current(handle.device)
        finally:  # a broken CUDA context is a common reason to abort
            result = _nccl.abort(handle.pointer)
            if handle.unfinished_slot is not None:
                _discard(handle.unfinished_slot.take())
            handle.work.forget()
            handle.lock.release()
        _nccl.check(result, "abort")

    def free_later() -> None:
        handle.lock.acquire(lambda: None)
        free()

    # Threads that poll see the mark and leave. One that is inside NCCL must come out first.
    if handle.lock.is_mine():
        start_thread(free_later)
        return
    grace = Deadline("abort", _ABORT_GRACE)
    try:
        handle.lock.acquire(lambda: grace.check("another thread"))
    except BaseException as error:
        start_thread(free_later)
        if not isinstance(error, TimeoutError):
            raise
        warn(
            "abort: another thread is waiting inside NCCL, so the handle is freed only when it "
            "returns; a communicator with blocking=False can always be aborted",
            RuntimeWarning,
        )
        return
    handle.lock.disown()
    run_on_helper(free, Deadline("abort", None), "NCCL; a CUDA graph may hold the communicator")
