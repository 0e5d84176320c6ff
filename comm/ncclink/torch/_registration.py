"""Makes our groups known to torch: as the "ncclink" backend, and one by one."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._base._arguments import INT_MAX, integer
from .._bindings._devices import gpu_count
from .._communicator import Communicator, open_handle
from ._backend._lifetime import timing_out_as_torch
from ._backend._versions import NcclinkBackend, ours_behind
from ._compat import backends, tensors


def register_backend() -> None:
    backends.register(_create, NcclinkBackend.listed_devices)


def _create(request: Any, config: object) -> Any:
    """torch calls this for `init_process_group` and `new_group`, with their `pg_options`."""
    device_id = NcclinkBackend.device_asked_for(request)
    with timing_out_as_torch():
        comm = Communicator.from_store(
            request.store,
            request.group_size,
            request.group_rank,
            config=config,
            device=_choose_device(request.group_rank) if device_id is None else device_id,
            timeout=request.timeout,
        )
    return NcclinkBackend(comm, request.store, config).as_new_group(request)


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
    return NcclinkBackend(comm).as_lent_group(ranks)
