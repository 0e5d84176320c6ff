"""Every use of a part of torch that is private or may change."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._errors import LibraryError


class Shortcuts(NamedTuple):
    """Addresses of C++ functions in torch, and where a Python tensor keeps their argument."""

    member_offset: int
    is_neg: int
    is_conj: int
    requires_grad: int
    current_cuda_stream: int  # 0 in a build without CUDA


@functools.cache
def find_shortcuts() -> Shortcuts | None:
    """None if this torch differs from what they rely on; its Python methods then serve.

    A mangled name fixes its function's arguments, and the offset is checked on a live tensor.
    """
    library = ctypes.CDLL(torch._C.__file__)  # a look-up here also searches its dependencies

    def address(symbol: str) -> int:
        function = getattr(library, symbol, None)
        return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0

    found = Shortcuts(
        object.__basicsize__,
        address("_ZN2at6native6is_negERKNS_6TensorE"),
        address("_ZN2at6native7is_conjERKNS_6TensorE"),
        address("_ZNK3c1010TensorImpl13requires_gradEv"),
        address("aoti_torch_get_current_cuda_stream"),
    )
    probe = torch.empty(0, device="cpu")
    member = ctypes.c_size_t.from_address(id(probe) + found.member_offset).value
    complete = found.is_neg and found.is_conj and found.requires_grad
    return found if complete and member == getattr(probe, "_cdata", None) else None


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
