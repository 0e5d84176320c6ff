"""What torchrun, mpirun or srun has told this process."""

import os
from typing import NamedTuple

from .._base import _arguments
from .._base._errors import warn


class _Launcher(NamedTuple):
    rank: str
    size: str
    local_rank: str


_SLURM = _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
_MPIS = (
    _OPEN_MPI,
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)
# Innermost first: torchrun runs under mpirun or srun, and mpirun under Slurm.
_LAUNCHERS = (_Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK"), *_MPIS, _SLURM)
_STEP_SIZE = "SLURM_STEP_NUM_TASKS"  # `srun --preserve-env` leaves SLURM_NTASKS at the job's
LAUNCHER_VARIABLES = frozenset({_STEP_SIZE, *(name for each in _LAUNCHERS for name in each)})
RUN_ID, SLURM_JOB = "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"
_NAMESPACE, _STEP = "PMIX_NAMESPACE", "SLURM_STEP_ID"
_LONGEST_ID = 200


def _read_int(variable: str, low: int, high: int) -> int:
    text = os.environ[variable]
    try:
        number = int(text)
    except ValueError:
        raise ValueError(f"init: {variable}={text!r} is not a number; correct it") from None
    return _arguments.integer("init", variable, number, low, high)


def _is_outside_srun() -> bool:
    """sbatch and salloc set some of srun's variables for the one process that they start."""
    if SLURM_JOB not in os.environ or os.environ.get(_SLURM.rank, "0") != "0":
        return False
    return not os.environ.keys() & {_STEP, "SLURM_STEPID", _STEP_SIZE}


def read_launcher() -> tuple[int, int, int | None] | None:
    """The size, the rank and the local rank, or None with no launcher."""
    for launcher in _LAUNCHERS:
        if launcher is _SLURM and os.environ.get(_STEP_SIZE):
            launcher = launcher._replace(size=_STEP_SIZE)
        present = [name for name in launcher if os.environ.get(name)]
        if not present:
            continue
        missing = [name for name in (launcher.rank, launcher.size) if name not in present]
        if launcher is _SLURM and _is_outside_srun():
            if missing:
                continue
            if (tasks := os.environ[launcher.size]) != "1":
                warn(
                    f"init: SLURM_NTASKS={tasks}, but srun did not start this process, so no other "
                    "rank may come; use srun, or set RANK=0 and WORLD_SIZE=1 to run alone"
                )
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
    return None


def _read_id(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    return "" if value == "none" else value[:_LONGEST_ID]  # "none" is torchrun's default


def _has_started(launcher: _Launcher, size: int, rank: int) -> bool:
    """Whether this launcher started all the ranks, and not only those of one machine."""
    return (_read_id(launcher.size), _read_id(launcher.rank)) == (str(size), str(rank))


def read_job(launched: tuple[int, int] | None = None) -> dict[str, str]:
    """The ids that launchers have given this job, by variable, the innermost first.

    With the size and rank of `init`, they also tell apart the runs within one Slurm job.
    """
    job = {variable: _read_id(variable) for variable in (RUN_ID, _NAMESPACE, _STEP, SLURM_JOB)}
    if not (launched and _has_started(_OPEN_MPI, *launched)):
        del job[_NAMESPACE]
    is_step = launched and _has_started(_SLURM._replace(size=_STEP_SIZE), *launched)
    if is_step and job[_STEP]:
        job[_STEP] = f"{job[SLURM_JOB]}.{job[_STEP]}"  # each job counts its steps from 0
    else:
        del job[_STEP]
    return {variable: value for variable, value in job.items() if value}


def read_port(size: int) -> int:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        is_under_mpi = any(os.environ.get(launcher.rank) for launcher in _MPIS)
        raise ValueError(
            f"init: {size} ranks need a place to meet, but {' and '.join(missing)} is not set; "
            + "with mpi4py, call Communicator.from_mpi(MPI.COMM_WORLD) instead, or " * is_under_mpi
            + "set MASTER_ADDR and MASTER_PORT to rank 0's address and a free port, or pass store="
        )
    return _read_int("MASTER_PORT", 1, 65535)
