"""`init`: one communicator over the ranks that a launcher started."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import _arguments, _devices, _nccl, _opening, _tcp
from ._communicator import Communicator, wrap
from ._store import StoreExchange
from ._waiting import Deadline, Timeout


class _Launcher(NamedTuple):
    rank: str
    size: str
    local_rank: str


# Innermost first: torchrun runs under mpirun or srun, and mpirun under Slurm.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
LAUNCHER_VARIABLES = frozenset(name for launcher in _LAUNCHERS for name in launcher)


def init(
    *, store: object = None, config: object = None, device: object = None, timeout: Timeout = None
) -> Communicator:
    """Joins the ranks of torchrun, mpirun or srun, and makes this rank's device current."""
    size, rank, local_rank = read_launcher()
    get_id: Callable[[Deadline], bytes]
    if store is not None:
        get_id = StoreExchange("init", store, size, rank, "init")
    elif size == 1:
        get_id = lambda _deadline: _nccl.unique_id()  # noqa: E731
    else:
        get_id = partial(_meet_at_master, [], _read_master(size), size, rank)
    if device is None:
        device = _device_for(local_rank, size)
    handle = _opening.create("init", size, rank, get_id, config, device, timeout)
    if handle.gpu is not None:
        handle.gpu.make_current()
    return wrap(handle, True)


def _read_int(variable: str, low: int, high: int) -> int:
    text = os.environ[variable]
    try:
        number = int(text)
    except ValueError:
        raise ValueError(f"init: {variable}={text!r} is not a number; correct it") from None
    return _arguments.integer("init", variable, number, low, high)


def read_launcher() -> tuple[int, int, int | None]:
    """The size, the rank and the local rank."""
    for launcher in _LAUNCHERS:
        present = [name for name in launcher if os.environ.get(name)]
        if not present:
            continue
        missing = [name for name in (launcher.rank, launcher.size) if name not in present]
        if missing:
            raise ValueError(
                f"init: {' and '.join(present)} is set, but not {' and '.join(missing)}; start "
                "the program with a launcher, or set both, or neither for one rank"
            )
        size = _read_int(launcher.size, 1, _arguments.INT_MAX)
        # srun gives PMI's rank and size, but only its own local rank.
        names = [launcher.local_rank] + ["SLURM_LOCALID"] * (launcher.rank == "PMI_RANK")
        local = next(
            (_read_int(n, 0, _arguments.INT_MAX) for n in names if os.environ.get(n)), None
        )
        return size, _read_int(launcher.rank, 0, size - 1), local
    return 1, 0, None


def _read_master(size: int) -> tuple[str, int]:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise ValueError(
            f"init: {size} ranks need a place to meet, but {' and '.join(missing)} is not set; "
            "set MASTER_ADDR and MASTER_PORT to rank 0's address and a free port, or pass store="
        )
    return os.environ["MASTER_ADDR"], _read_int("MASTER_PORT", 1, 65535)


def _device_for(local_rank: int | None, size: int) -> int | None:
    count = _devices.gpu_count()
    if count <= 1:
        return 0
    if local_rank is not None:
        return local_rank % count if _nccl.is_host() else local_rank
    if size > 1:
        raise ValueError(
            f"init: {count} GPUs are visible, and the launcher gave no local rank; pass device=, "
            "or set LOCAL_RANK"
        )
    return None


def _torch_holds_the_port() -> bool:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return True
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def _meet_at_master(
    keep: list[object], master: tuple[str, int], size: int, rank: int, deadline: Deadline
) -> bytes:
    """A store goes into `keep`: rank 0's must last until all ranks have joined."""
    if not _torch_holds_the_port():
        return (
            _tcp.serve(master, size, deadline)
            if rank == 0
            else _tcp.fetch(master, size, rank, deadline)
        )

    from .torch._hooks import master_store

    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves:
        _tcp.await_listener(master, deadline)  # torch's own wait would ignore Ctrl-C
    store = master_store(master, serves, deadline.remaining())
    keep.append(store)
    return StoreExchange("init", store, size, rank, "init")(deadline)
