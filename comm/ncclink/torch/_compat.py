"""Every use of a part of torch that is private or may change."""

from typing import Any

import torch
import torch.distributed as dist

from .._errors import LibraryError


def require_exchange_api() -> None:
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise LibraryError(
            f"ncclink needs torch 2.11 or newer, not {torch.__version__}; upgrade it"
        )


def config_address(obj: Any) -> int | None:
    """The struct inside an `NCCLConfig` or `Options`. It is valid while `obj` lives."""
    backend = getattr(dist, "ProcessGroupNCCL", None)
    if backend is None:
        return None
    if isinstance(obj, backend.Options):
        obj = obj.config  # a reference into the options, not a copy
    return int(obj.unsafe_get_ptr()) if isinstance(obj, backend.NCCLConfig) else None


def group_store(group: Any) -> Any:
    """The store whose keys belong to this group alone."""
    return group.get_group_store()


def allocator_owns(tensor: torch.Tensor) -> bool:
    """Memory that torch only wraps, as after `from_dlpack`, cannot be resized."""
    return bool(tensor.untyped_storage().resizable())
