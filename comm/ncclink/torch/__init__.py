"""Gives torch a config or a communicator. Importing this registers the "ncclink" backend."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from .._base._errors import missing_package as _missing_package
from .._bindings import _nccl
from .._communicator import Communicator as _Communicator
from .._config._use import write_into as _write_into

try:
    import torch.distributed as _dist
except ImportError as _error:
    raise _missing_package("torch", "PyTorch", "it with `pip install torch`") from _error

__all__ = ["as_options", "as_process_group"]

if _dist.is_available():
    from ._registration import register_backend as _register_backend

    _register_backend()


def as_options(cfg: object) -> _Any:
    """New `ProcessGroupNCCL.Options` with `cfg`'s fields. One that its struct lacks is an error."""
    from ._compat import groups

    options = groups.nccl_backend_type("as_options").Options()
    _write_into("as_options", options, cfg, _nccl.version())
    return options


def as_process_group(comm: _Communicator, *, ranks: _Sequence[int] | None = None) -> _Any:
    """Lends `comm` as a `ProcessGroup`, which can never free it. This needs no peer.

    In that group, torch's `src`, `dst` and `get_rank` mean ranks of `comm`. To use the default
    group's numbers instead, as `DeviceMesh` does, list each rank's number in `ranks`.
    """
    from ._registration import lend

    return lend(comm, ranks)
