"""Getting a handle: creating, borrowing and splitting."""

import threading
from collections.abc import Callable

from . import _arguments, _linker, _nccl
from ._adapters import Loan
from ._closing import abort_unseen, discard, poll
from ._config_use import prepare
from ._devices import choose_device, gpu_count, make_current
from ._effective import Setting, effective_settings
from ._errors import Error, NcclError
from ._group import refuse_inside_group
from ._handle import Handle, find_handle
from ._nccl import IN_PROGRESS
from ._waiting import Deadline, Timeout, run_on_helper

_NO_COLOR = -1
_COMPARES_NET_NAMES = 22807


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
        make_current(index)
        slot = _nccl.Slot()
        result = _nccl.init_rank(slot, size, uid, rank, copy.unsafe_get_ptr())
        pointer = slot.take()
        try:
            _nccl.check(result, caller)
            if not pointer:
                raise Error(f"{caller}: NCCL returned no communicator")
            waited = poll(pointer, caller, abandoned.is_set)
        except BaseException as error:
            _nccl.close_stray_group()
            discard(pointer)
            if isinstance(error, NcclError) and not _nccl.is_host() and not gpu_count():
                error.add_note("No GPU is visible. `ncclink host COMMAND` runs without one.")
            raise
        handle = Handle(pointer, size, rank, index, True, deadline.seconds)
        _apply(handle, settings, waited or result == IN_PROGRESS)
        return handle

    awaited = f"all {size} ranks to join; check that each calls with this size and the same id"
    return run_on_helper(initialise, deadline, awaited, abort_unseen)


def _apply(handle: Handle, settings: dict[str, Setting], seen_in_progress: bool) -> None:
    handle.settings = settings
    handle.nonblocking = seen_in_progress or not settings["blocking"].value


def adopt(caller: str, loan: Loan, wanted: int | None = None) -> Handle:
    """The handle for a communicator that something else owns."""
    handle = find_handle(loan.address)
    if handle is None or not (handle.owned or handle.is_alive):
        handle = _adopt_afresh(Deadline(caller, loan.timeout), loan.address, handle)
        handle.is_alive = loan.is_alive
        handle.nonblocking |= loan.nonblocking
    if wanted is not None and wanted != handle.device:
        raise ValueError(
            f"{caller}: device={wanted}, but the communicator is on device {handle.device}; leave "
            "device= out"
        )
    return handle


def _adopt_afresh(deadline: Deadline, pointer: int, earlier: Handle | None) -> Handle:
    caller = deadline.caller
    if not _nccl.is_host() and not _linker.is_readable(pointer):
        raise ValueError(f"{caller}: address {pointer:#x} is not readable; pass an ncclComm_t")
    waited = False
    while _nccl.async_state(pointer) == IN_PROGRESS:
        deadline.pause("the owner's call on the communicator to end")
        waited = True
    identity = _nccl.identity(pointer, caller)
    # Nothing tells us when an earlier from_ptr's communicator ended and its address was reused.
    if earlier and not earlier.refusal and identity == (earlier.size, earlier.rank, earlier.device):
        return earlier
    gpu_count()  # loads the driver, which the handle needs to follow streams
    handle = Handle(pointer, *identity, False, deadline.seconds)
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
            make_current(parent.device)
            address = 0 if copy is None else copy.unsafe_get_ptr()
            _nccl.check(_nccl.split(parent.pointer, chosen, order, slot, address), "split")
            poll(parent.pointer, "split", parent.is_closed)
        except (NcclError, TimeoutError) as error:
            failed_child = slot.take()
            discard(failed_child)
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
        return run_on_helper(divide, deadline, "every rank to call split", abort_unseen)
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
