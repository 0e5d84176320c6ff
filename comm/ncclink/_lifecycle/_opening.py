"""Getting a handle: creating and borrowing."""

import threading
from collections.abc import Callable, Iterable

from .._base import _arguments
from .._base._adapters import Loan
from .._base._errors import Error, MismatchError, NcclError
from .._base._waiting import Deadline, Timeout, run_on_helper
from .._bindings import _linker, _nccl
from .._bindings._devices import choose_device, gpu_count, make_current
from .._bindings._nccl import IN_PROGRESS
from .._calls._group import refuse_inside_group
from .._config._effective import Setting, effective_settings
from .._config._use import prepare
from .._handle._handle import Handle, find_handle
from .._rendezvous._outcome import Meeting, Outcome
from .._rendezvous._setups import describe
from .._watch import _stalls, _watchdog
from .._watch._cards import own_card
from .._watch._check_mode import checker
from .._watch._directory import Directory, show_waits, waiting_in
from .._watch._referee import appoint_referee
from . import _owners
from ._blocked_calls import aborting_when
from ._closing import abort_unseen, discard, poll
from ._first_calls import Guard, needs_guard
from ._garbage_collection import free_dropped

Start = Callable[[_nccl.Slot, int, bytes, int, int], int]  # as `_nccl.init_rank`


def new_handle(
    pointer: int, size: int, rank: int, device: int, owned: bool, deadline: Deadline
) -> Handle:
    handle = Handle(
        pointer, size, rank, device, owned, deadline.seconds, checker(), _stalls.explain
    )
    handle.on_drop = free_dropped
    handle.guard = Guard if needs_guard(handle) else None
    show_waits(handle)
    _watchdog.watch(handle)
    return handle


def create(
    caller: str,
    size: int,
    rank: int,
    id_or_meeting: bytes | Meeting,
    config: object,
    device: object,
    timeout: Timeout | Deadline,
    start: Start = _nccl.init_rank,
) -> Handle:
    """A meeting comes after every argument has been checked, since it waits for peers."""
    deadline = timeout if isinstance(timeout, Deadline) else Deadline(caller, timeout)
    refuse_inside_group(caller)
    copy, settings = prepare(caller, config, _nccl.version())
    index = choose_device(caller, device)
    if isinstance(id_or_meeting, bytes):
        outcome = Outcome(id_or_meeting, b"", "", ())
    else:
        setup = describe(settings, checker() is not None)
        with waiting_in(caller):
            outcome = id_or_meeting(deadline, own_card(size) + setup)
    uid, cards, conflict, differences = outcome
    if conflict:
        raise MismatchError(f"{caller}: {conflict}")

    def initialise(abandoned: threading.Event) -> Handle:
        make_current(index)
        slot = _nccl.Slot()
        blocks = bool(settings["blocking"].value)
        with aborting_when(lambda: blocks and abandoned.is_set(), slot, index):
            result = start(slot, size, uid, rank, copy.unsafe_get_ptr())
        (pointer,), waited = await_handles(caller, result, [slot], abandoned.is_set)
        handle = new_handle(pointer, size, rank, index, True, deadline)
        handle.origin = uid
        handle.directory = Directory.from_meeting(handle, cards, differences) if cards else None
        appoint_referee(handle)
        apply_settings(handle, settings, waited)
        return handle

    awaited = f"all {size} ranks to join; check that each calls with this size and the same id"
    with waiting_in(caller):
        return run_on_helper(initialise, deadline, awaited, abort_unseen)


def create_all(devices: object, config: object, timeout: Timeout) -> list[Handle]:
    """ncclCommInitAll takes no config, so this is the group of calls that it would make."""
    caller, deadline = "create_all", Deadline("create_all", timeout)
    refuse_inside_group(caller)
    if devices is None:
        devices = range(gpu_count() or 1)
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{caller}: devices must be a list, not {_arguments.show(devices)}")
    indices = [choose_device(caller, device) for device in devices]
    if not indices or len(set(indices)) != len(indices):
        raise ValueError(f"{caller}: devices={indices} must list different devices, at least one")
    copy, settings = prepare(caller, config, _nccl.version())
    uid, size = _nccl.unique_id(), len(indices)

    def initialise(abandoned: threading.Event) -> list[Handle]:
        slots, result = [_nccl.Slot() for _ in indices], _nccl.SUCCESS
        for index in indices:
            make_current(index)  # so that a failure to open one comes before the group
        _nccl.check(_nccl.open_group(), caller)
        for rank, (index, slot) in enumerate(zip(indices, slots, strict=True)):
            if result in (_nccl.SUCCESS, IN_PROGRESS):
                make_current(index)
                result = _nccl.init_rank(slot, size, uid, rank, copy.unsafe_get_ptr())
        ended = _nccl.close_group()
        result = ended if result in (_nccl.SUCCESS, IN_PROGRESS) else result
        pointers, waited = await_handles(caller, result, slots, abandoned.is_set)
        handles = [
            new_handle(pointer, size, rank, indices[rank], True, deadline)
            for rank, pointer in enumerate(pointers)
        ]
        for handle in handles:
            handle.origin, handle.is_all_local = uid, True
            apply_settings(handle, settings, waited)
        return handles

    return run_on_helper(initialise, deadline, "NCCL", lambda late: list(map(abort_unseen, late)))


def await_handles(
    caller: str, result: int, slots: list[_nccl.Slot], give_up: Callable[[], bool]
) -> tuple[list[int], bool]:
    """Finishes a call that has stored new handles. Returns them, and whether NCCL made us wait."""
    pointers = [slot.take() for slot in slots]
    try:
        _nccl.check(result, caller)
        if not all(pointers):
            raise Error(f"{caller}: NCCL returned no communicator")
        waits = [poll(pointer, caller, give_up) for pointer in pointers]
    except BaseException as error:
        _nccl.close_group()  # a failed init can leave NCCL's open; an abort would only queue
        for pointer in pointers:
            discard(pointer)
        if isinstance(error, NcclError) and not _nccl.is_host() and not gpu_count():
            error.add_note("No GPU is visible. `ncclink host COMMAND` runs without one.")
        raise
    return pointers, any(waits) or result == IN_PROGRESS


def apply_settings(handle: Handle, settings: dict[str, Setting], seen_in_progress: bool) -> None:
    handle.settings = settings
    handle.nonblocking = seen_in_progress or not settings["blocking"].value


def adopt(caller: str, loan: Loan, wanted: int | None = None) -> Handle:
    """The handle for a communicator that something else owns."""
    handle = find_handle(loan.address)
    if handle is None or not (handle.owned or handle.is_alive):
        handle = _adopt_afresh(Deadline(caller, loan.timeout), loan.address, handle)
        handle.is_alive = loan.is_alive
        handle.nonblocking |= loan.nonblocking
        if loan.pausing is not None:
            _owners.note(handle, loan.pausing)
        if loan.introduce is not None and handle.directory is None:
            loan.introduce(handle)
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
    handle = new_handle(pointer, *identity, False, deadline)
    handle.nonblocking = waited or not effective_settings({}, _nccl.version())["blocking"].value
    return handle
