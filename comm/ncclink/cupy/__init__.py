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
    """
    from ._lent import lend

    return lend(comm, "as_communicator")


def as_backend(comm: _Communicator) -> _Any:
    """Lends `comm` as a `cupyx.distributed.NCCLBackend`, which can never free it."""
    from ._backend import LentBackend

    return LentBackend(comm)


def as_config(cfg: object) -> _Any:
    """A new CuPy `NcclConfig` with `cfg`'s fields. One that its struct lacks is an error."""
    from ._configs import make_config

    return make_config(cfg)
