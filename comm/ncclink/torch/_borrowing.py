"""Finds the `ncclComm_t` of a torch process group."""

import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .._base._adapters import Loan, hooks_for
from .._base._errors import ClosedError, UnsupportedError
from .._base._waiting import Deadline, run_on_helper
from .._bindings._devices import choose_device
from .._bindings._library import nccl_called_by, require_same_nccl
from .._calls._group import refuse_inside_group
from .._communicator import tuning_of
from .._config._config import Config
from .._handle._handle import Handle
from .._watch._directory import Directory
from .._watch._introductions import for_loan
from ._backend._versions import ours_behind
from ._compat import groups, tensors
from ._pausing import GroupPausing
from ._referees import referee_of

# A program may borrow a group afresh at every step, and its ranks need only find each other once.
_directories: weakref.WeakKeyDictionary[dist.ProcessGroup, Directory] = weakref.WeakKeyDictionary()


def lend_handle(group: object, device: int | None) -> Loan | None:
    if (ours := ours_behind(group)) is not None:
        return Loan(ours.address("borrow"), tuning=tuning_of(ours.in_any_state("borrow")))
    is_group = isinstance(group, dist.ProcessGroup)
    backend: Any = groups.backend_on(group, torch.device("cuda")) if is_group else group
    introduce = partial(_introduce, group) if is_group else None
    if groups.runs_on_nccl4py(backend):
        theirs = groups.nccl4py_communicator(backend)
        if (loan := hooks_for(theirs).lend_handle(theirs, device)) is None:
            raise _destroyed()
        timeout = groups.backend_timeout(backend)
        return Loan(loan.address, loan.is_alive, timeout=timeout, introduce=introduce)
    read = groups.handle_reader(backend)
    if read is None:
        if not is_group:
            return None
        raise _unshared(f"({groups.describe_backends(group)}) has no NCCL handle to share")
    if getattr(backend.options, "enable_reconfigure", False):
        raise _unshared("can be reconfigured, which would replace its handle unnoticed")
    require_same_nccl("borrow", "torch", nccl_called_by(groups.cuda_library_path()))

    def read_on(index: int) -> int:
        with torch.cuda.device(index):
            return read()

    try:
        index = _choose_device(group, device, read_on)
        address = read_on(index)
    except dist.DistBackendError as error:
        raise _destroyed() from error
    if not address:
        _connect(group, backend, index)
        address = read_on(index)
    if not address:
        raise UnsupportedError(
            f"borrow: torch made no communicator on device {index}; run a collective on the group "
            "first, or use Communicator.from_process_group(pg)"
        )

    def is_alive() -> bool:
        try:
            return read() == address or read_on(index) == address
        except RuntimeError:
            return False

    config, timeout = Config.view(backend.options), groups.backend_timeout(backend)
    store = group.get_group_store() if isinstance(group, dist.ProcessGroup) else None
    pausing = None if store is None or config.split_share else GroupPausing(group, backend, store)
    nonblocking = config.blocking is False
    return Loan(address, is_alive, nonblocking, timeout, introduce=introduce, pausing=pausing)


def _introduce(group: Any, handle: Handle) -> None:
    """Lets the group's ranks that borrow it ask each other about a stall, and compare ops."""
    if (referee := referee_of(group, "cuda")) is not None:
        referee.take_on(handle)
    if (store := group.get_group_store()) is not None:
        handle.directory = for_loan(store, _directories.get(group), handle)
        if handle.directory is not None:
            _directories[group] = handle.directory


def _unshared(why: str) -> UnsupportedError:
    return UnsupportedError(
        f"borrow: this group {why}; use the backend 'nccl' as it comes, or create a new "
        "communicator over the same ranks with Communicator.from_process_group(pg)"
    )


def _destroyed() -> ClosedError:
    return ClosedError("borrow: torch has destroyed or aborted this process group")


def _choose_device(group: Any, wanted: int | None, read_on: Any) -> int:
    bound: torch.device | None = group.bound_device_id
    if bound is not None and bound.type == "cuda":
        if wanted not in (None, bound.index):
            raise ValueError(
                f"borrow: device={wanted}, but the group is bound to {bound}; leave device= out"
            )
        return bound.index
    if wanted is not None:
        return choose_device("borrow", wanted)
    initialised = [index for index in tensors.devices_in_use() if read_on(index)]
    return initialised[0] if len(initialised) == 1 else torch.cuda.current_device()


def _connect(group: object, backend: Any, index: int) -> None:
    """Makes torch create the communicator that its first collective would."""
    if groups.was_destroyed(group) or groups.has_ended(backend):
        raise _destroyed()
    refuse_inside_group("borrow")
    run_on_helper(
        lambda _abandoned: groups.connect(backend, torch.device("cuda", index)),
        Deadline("borrow", groups.backend_timeout(backend)),
        "the group's other ranks; the first borrow of an unused group is a collective call",
    )
