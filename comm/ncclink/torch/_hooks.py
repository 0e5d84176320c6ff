"""What the core asks about torch's objects."""

import contextlib
import datetime
from typing import Any

import torch
import torch.distributed as dist

from .._arrays._dlpack import TensorKind
from .._base._adapters import Loan, TorchHooks, hooks_for
from .._base._errors import UnsupportedError
from .._config._config import Config
from . import _modules, _shards
from ._compat import groups, loading, profiler, tensors

_LONGEST_STORE_TIMEOUT = 86400.0
_LEGACY_STREAM = 1
# torch assumes that a stream is never destroyed: it uses one again in backward, and when a tensor
# is freed. So we keep alive, by address, every stream of another library that we have given it.
_kept_streams: dict[int, object] = {}


class _Tensors(TensorKind):
    library, partner = "torch", "cupy"
    contiguous_cure = "{}.contiguous()"

    def strides(self, x: Any) -> Any:
        return x.stride()

    def empty(self, x: Any, shape: tuple[int, ...]) -> Any:
        return torch.empty(shape, dtype=x.dtype, device=x.device)

    def assign(self, target: Any, source: Any) -> None:
        with torch.inference_mode():  # the one mode in which any tensor can be written
            target.copy_(source)

    def note_overwritten(self, arrays: list[Any]) -> None:
        torch.autograd.graph.increment_version(arrays)

    def drop_caches(self) -> None:
        torch.clear_autocast_cache()
        tensors.drop_parametrized_values()

    def stream_object(self, device: int) -> object:
        return torch.cuda.current_stream(device)

    def recordable(self, stream: object, pointer: int, device: int) -> object:
        if pointer <= _LEGACY_STREAM:
            return torch.cuda.default_stream(device)
        # torch uses a recorded stream again when the tensor is freed, so it must exist by then.
        return stream if lasts_while_held(stream) else None


def _tensor_kind() -> TensorKind:
    tensors.require_exchange_api()
    return _Tensors(torch.Tensor, torch.is_grad_enabled, tensors.find_shortcuts(), _kept_streams)


def using_stream(stream: Any, address: int, device: int) -> contextlib.AbstractContextManager[Any]:
    if address <= _LEGACY_STREAM:
        stream = torch.cuda.default_stream(device)
    elif not isinstance(stream, torch.Stream):
        if hooks_for(stream).lasts_while_held(stream):
            _kept_streams.setdefault(address, stream)
        stream = torch.cuda.ExternalStream(address, device)
    return torch.cuda.stream(stream)


def lasts_while_held(stream: Any) -> bool:
    return tensors.is_pooled_stream(stream) or getattr(stream, "cuda_stream", 0) in _kept_streams


def allocate(shape: tuple[int, ...], dtype: str, device: int | None) -> Any:
    place = "cpu" if device is None else f"cuda:{device}"
    return torch.empty(shape, dtype=getattr(torch, dtype), device=place)


def stream_attributes(stream: object) -> tuple[str, str] | None:
    if isinstance(stream, torch.cuda.Stream):
        return "cuda_stream", "device_index"
    if isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        return "native_handle", "device_index"
    return None


def view_config(obj: object) -> Config | None:
    address = groups.config_address(obj)
    return None if address is None else Config.from_ptr(address, owner=obj)


def lend_handle(obj: object, device: int | None) -> Loan | None:
    from ._borrowing import lend_handle

    return lend_handle(obj, device)


def group_members(group: object) -> tuple[object, int, int] | None:
    if not isinstance(group, dist.ProcessGroup):
        return None
    store = group.get_group_store()
    if store is None:
        raise UnsupportedError(
            "from_process_group: this group has no store to meet in; for a second communicator "
            "over its ranks, use ncclink.borrow(pg).split(0)"
        )
    return store, group.size(), group.rank()


def master_store(master: tuple[str, int], serves: bool, seconds: float) -> object:
    """torch's store at this address. A server that this process already runs there is shared."""
    timeout = datetime.timedelta(seconds=min(max(seconds, 1.0), _LONGEST_STORE_TIMEOUT))
    return dist.TCPStore(  # type: ignore[attr-defined]
        *master, is_master=serves, timeout=timeout, wait_for_workers=False, multi_tenant=True
    )


def store_on(host: str, port: int, listener: int) -> object:
    """A store that takes over our listening socket, since its own would be on every interface."""
    return dist.TCPStore(  # type: ignore[attr-defined]
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )


HOOKS = TorchHooks(
    array_kind=lambda x: _tensor_kind() if isinstance(x, torch.Tensor) else None,
    kind_on_gpu=lambda: _tensor_kind() if torch.cuda.is_initialized() else None,
    dtype_named=lambda name: getattr(torch, name),
    allocate=allocate,
    current_stream=torch.cuda.current_stream,
    stream_in_use=lambda gpu: torch.cuda.current_stream(gpu) if torch.cuda.is_available() else None,
    using_stream=using_stream,
    stream_attributes=stream_attributes,
    lasts_while_held=lasts_while_held,
    view_config=view_config,
    lend_handle=lend_handle,
    group_members=group_members,
    master_store=master_store,
    store_on=store_on,
    rpc_workers=groups.rpc_workers,
    profiled=profiler.profiled,
    profiler_switch=profiler.switch,
    is_sharded=_shards.is_sharded,
    shard_of=_shards.shard_of,
    outdated_copies=_shards.outdated_copies,
    is_bookkeeping=loading.is_bookkeeping,
    after_loading=_modules.after_loading,
    module_state=_modules.module_state,
    module_tensors=_modules.module_tensors,
    extra_states=_modules.extra_states,
    bare_names=_modules.bare_names,
    held_at=tensors.held_at,
    modules_along=tensors.modules_along,
)
