"""Tensors, streams and modules."""

import ctypes
import functools
import warnings
from typing import Any, NamedTuple

import torch

from ..._base._adapters import EXTRA_STATE
from ..._base._errors import LibraryError
from . import changed, needed_for

_C: Any = torch._C
_GETTERS = (
    *("get_layout", "get_device_type", "get_device_index", "get_dtype", "get_numel", "get_dim"),
    *("get_sizes", "is_contiguous", "get_data_ptr"),
)
# Where a `TensorImpl` has its `StorageImpl`, and where that has the flag behind `resizable()`.
# Calling that from Python would add a quarter to the cost of a collective.
_RESIZABLE_FLAG = 16, 57
_MODULES = "referring to a module's tensors"
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Shortcuts(NamedTuple):
    """Addresses of C++ functions in torch, and where a Python tensor keeps their argument."""

    member_offset: int
    is_neg: int
    is_conj: int
    requires_grad: int
    version_counter: int
    bump_version: int  # 0 unless a null counter marks the tensors for which it would throw
    current_torch_stream: int  # 0 in a build without CUDA
    record_stream: int  # 0 without the one above
    resizable_flag: tuple[int, int]  # as `_RESIZABLE_FLAG`, or zeros
    getters: tuple[int, ...]


def address(symbol: str) -> int:
    """Of a function in any of torch's libraries, or 0."""
    function = getattr(ctypes.CDLL(_C.__file__), symbol, None)  # this searches its dependencies too
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def find_shortcuts() -> Shortcuts | None:
    """None if this torch differs from what they rely on; its Python methods then serve.

    A mangled name fixes its function's arguments, and the offset is checked on a live tensor.
    """
    current_stream = address("_ZN3c104cuda20getCurrentCUDAStreamEa")
    found = Shortcuts(
        object.__basicsize__,
        address("_ZN2at6native6is_negERKNS_6TensorE"),
        address("_ZN2at6native7is_conjERKNS_6TensorE"),
        address("_ZNK3c1010TensorImpl13requires_gradEv"),
        address("_ZN5torch8autograd4impl15version_counterERKN2at6TensorE"),
        address("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"),
        current_stream,
        current_stream and address("_ZN2at6native18record_stream_cudaERNS_6TensorEN3c106StreamE"),
        (0, 0),
        tuple(address(f"aoti_torch_{name}") for name in _GETTERS),
    )
    probe = torch.empty(0, device="cpu")
    member = ctypes.c_size_t.from_address(id(probe) + found.member_offset).value
    complete = found.is_neg and found.is_conj and found.requires_grad and all(found.getters)
    if not complete or member != getattr(probe, "_cdata", None):
        return None
    if _shows_resizable_flag():
        found = found._replace(resizable_flag=_RESIZABLE_FLAG)
    return found if _shows_missing_counters(found) else found._replace(bump_version=0)


def _shows_resizable_flag() -> bool:
    """Tries it on a tensor with memory of its own, and on one without."""
    flags = []
    for probe in (torch.empty(1, device="cpu"), torch.frombuffer(bytearray(8), dtype=torch.uint8)):
        storage = ctypes.c_size_t.from_address(probe._cdata + _RESIZABLE_FLAG[0]).value
        if storage != getattr(probe.untyped_storage(), "_cdata", None):
            return False
        flags.append(ctypes.c_uint8.from_address(storage + _RESIZABLE_FLAG[1]).value)
    return flags == [1, 0]


def _shows_missing_counters(found: Shortcuts) -> bool:
    if not found.version_counter:
        return False
    counter_of = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.c_size_t)(
        found.version_counter
    )
    has_counter = []
    for for_inference in (False, True):
        with torch.inference_mode(for_inference):
            probe = torch.empty(0, device="cpu")
        has_counter.append(bool(counter_of(id(probe) + found.member_offset)[0]))
    return has_counter == [True, False]


def require_exchange_api() -> None:
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise LibraryError(
            f"ncclink needs torch 2.11 or newer, not {torch.__version__}; upgrade it"
        )


def is_pooled_stream(stream: Any) -> bool:
    """torch never destroys those. A foreign stream in torch's class has its address for an id."""
    if not isinstance(stream, torch.Stream):
        return False
    address = getattr(stream, "cuda_stream" if hasattr(stream, "cuda_stream") else "native_handle")
    return stream.stream_id == 0 or stream.stream_id != address


def earlier_parts(placement: Any) -> int | None:
    """Into how many parts a DTensor's axis was cut before this placement cuts it.

    None for any placement that is not known to be a cut, which the caller then refuses by name.
    """
    is_cut = type(placement).__name__ in ("Shard", "_StridedShard")
    return getattr(placement, "split_factor", 1) if is_cut else None


@needed_for("moving a DTensor")
def has_own_shard_order(x: Any) -> bool:
    """Whether the mesh's axes cut one axis of a DTensor in another order than their own."""
    spec = x._spec
    if any(type(each).__name__ == "_StridedShard" for each in spec.placements):
        return False  # those say the order themselves
    return any([*axes] != sorted(axes) for _, axes in spec.shard_order or ())


@needed_for("choosing a torch group's device")
def devices_in_use() -> list[int]:
    """Making any other device current would create a context on it, and take its memory."""
    return [i for i in range(torch.cuda.device_count()) if _C._cuda_hasPrimaryContext(i)]


@needed_for(_MODULES)
def tensor_tables(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where a module keeps its own parameters, and its own buffers."""
    return module._parameters, module._buffers


@needed_for(_MODULES)
def modules_along(module: Any, name: str) -> list[Any]:
    """The modules that a dotted name leads through, as far as they exist."""
    found = [module]
    for step in name.split(".")[:-1]:  # a scripted module's tables have no `get`
        if step not in module._modules or (module := module._modules[step]) is None:
            break
        found.append(module)
    return found


@needed_for(_MODULES)
def held_at(module: Any, name: str) -> Any:
    """The parameter or buffer with this dotted name, or None. Far cheaper than `getattr`.

    For extra state, it is the module that has it.
    """
    *path, key = name.split(".")
    for step in path:
        if step not in module._modules or (module := module._modules[step]) is None:
            return None
    for table in (module._parameters, module._buffers):
        if key in table:
            return table[key]
    return module if key == EXTRA_STATE else None


@needed_for(_MODULES)
def children_of(module: Any) -> Any:
    return module._modules


def wrapped_name(module: Any) -> str | None:
    """The name under which a wrapper holds its model, or None for any other module."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return "module"
    children = children_of(module)
    return next((name for name in _WRAPPED if name in children), None)


def drop_parametrized_values() -> None:
    """What `parametrize.cached()` has computed. An error here would leave the peers mid-call."""
    try:
        torch.nn.utils.parametrize._cache.clear()
    except AttributeError as error:
        problem = changed("updating weights inside parametrize.cached()", error)
        warnings.warn(str(problem), RuntimeWarning, stacklevel=1)
