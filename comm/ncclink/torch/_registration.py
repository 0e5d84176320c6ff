"""Makes our groups known to torch: as the "ncclink" backend, and one by one."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._base._arguments import INT_MAX, integer
from .._base._errors import UnsupportedError
from .._bindings._devices import gpu_count
from .._communicator import Communicator, open_handle
from ._backend import NcclinkBackend, ours_behind
from ._compat import backends, tensors
from ._lifetime import device_types, timing_out_as_torch

_serial_numbers = itertools.count()


def register_backend() -> None:
    backends.register_backend(_create, device_types)


def _create(request: Any, config: object) -> Any:
    """torch calls this for `init_process_group` and `new_group`, with their `pg_options`."""
    named, device_id = backends.group_being_created(request)
    is_alone = all(part.rpartition(":")[2] == backends.NAME for part in named.split(","))
    if not is_alone and not backends.TAKES_BACKENDS:
        raise UnsupportedError(
            f"before torch 2.16, the ncclink backend cannot share a group with another "
            f"({named!r}); use backend='ncclink', and new_group(backend='gloo') for CPU tensors"
        )
    with timing_out_as_torch():
        comm = Communicator.from_store(
            request.store,
            request.group_size,
            request.group_rank,
            config=config,
            device=_choose_device(request.group_rank) if device_id is None else device_id,
            timeout=request.timeout,
        )
    backend = NcclinkBackend(comm, request.store, owns=True, config=config)
    return backends.as_whole_group(request, backend, named) if is_alone else backend


def _choose_device(rank: int) -> int:
    """Programs often set their device only after `init_process_group`, so 0 is a poor guess."""
    world = dist.group.WORLD
    if (ours := ours_behind(world)) is not None:
        return ours.communicator("new_group").device
    if world is not None and world.bound_device_id is not None:
        return int(world.bound_device_id.index)
    count = gpu_count()
    if count <= 1:
        return 0
    if torch.cuda.is_initialized() and torch.cuda.current_device() in tensors.devices_in_use():
        return torch.cuda.current_device()
    return int(os.environ.get("LOCAL_RANK") or (rank if world is None else world.rank())) % count


def lend(comm: Communicator, ranks: Sequence[int] | None) -> Any:
    caller = "as_process_group"
    open_handle(comm, caller)
    if ranks is not None:
        ranks = [integer(caller, "ranks", rank, 0, INT_MAX) for rank in ranks]
        own = dist.get_rank() if dist.is_initialized() else None
        if len(ranks) != comm.size or len(set(ranks)) != comm.size or ranks[comm.rank] != own:
            raise ValueError(
                f"{caller}: ranks={ranks} must list {comm.size} different ranks of the default "
                f"group, with this process's ({own}) at position {comm.rank}"
            )
    backend = NcclinkBackend(comm, None, owns=False)
    return backends.lend(backend, f"ncclink_{next(_serial_numbers)}", ranks)
