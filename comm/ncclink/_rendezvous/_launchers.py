"""What torchrun, mpirun or srun has told this process."""

import os
from typing import NamedTuple

from .._base import _arguments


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


def read_master(size: int) -> tuple[str, int]:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise ValueError(
            f"init: {size} ranks need a place to meet, but {' and '.join(missing)} is not set; "
            "set MASTER_ADDR and MASTER_PORT to rank 0's address and a free port, or pass store="
        )
    return os.environ["MASTER_ADDR"], _read_int("MASTER_PORT", 1, 65535)
