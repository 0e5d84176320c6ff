"""Lends a communicator or a config to CuPy."""

from typing import Any as _Any

from .._base._errors import missing_package as _missing_package
from .._communicator import Communicator as _Communicator

try:
    import cupy as _cupy  # noqa: F401
except ImportError as _error:
    raise _missing_package(
        "cupy",
        "CuPy",
        "ncclink's cu12 or cu13 extra (`pip install cupy-cuda12x`, or cupy-cuda13x for CUDA 13)",
    ) from _error

__all__ = ["as_backend", "as_communicator", "as_config"]

# Each function imports its own module, because those load CuPy's NCCL binding and arrays must not.


def as_communicator(comm: _Communicator) -> _Any:
    """Lends `comm` as a `cupy.cuda.nccl.NcclCommunicator`, which keeps it alive.

    `destroy` and `abort` only end the loan. What `commSplit` returns is CuPy's own to destroy.

    Closing it inside CuPy's `groupStart()` launches all that the group has so far, and no other
    thread may close it meanwhile. CuPy's `groupEnd()` and its constructor both fail with
    `blocking=False`, so create such a communicator with ncclink, and use `ncclink.group()`.
    """
    from ._lent import lend

    return lend(comm, "as_communicator")


def as_backend(comm: _Communicator) -> _Any:
    """Lends `comm` as a `cupyx.distributed.NCCLBackend`, which can never free it.

    Its calls follow their arrays' stream, as those of `comm` do. CuPy cannot import that class
    beside an mpi4py that has no MPI library, so install one, or remove mpi4py.
    """
    from ._backend import LentBackend

    return LentBackend(comm)


def as_config(cfg: object) -> _Any:
    """A new CuPy `NcclConfig` with `cfg`'s fields. One that its struct lacks is an error."""
    from ._configs import make_config

    return make_config(cfg)
