"""What the core asks about CuPy's objects."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import cupy

from .._arrays._ndarrays import AttributeKind
from .._base._adapters import ArrayHooks, Loan, hooks_for, hooks_of
from .._base._errors import ClosedError
from .._config._config import Config
from . import _pool


class _Arrays(AttributeKind):
    library, partner = "cupy", "torch"
    contiguous_cure = "cupy.ascontiguousarray({})"
    find_chunk, arena_for = staticmethod(_pool.find_chunk), staticmethod(_pool.arena_for)

    def on_device_of(self, x: Any) -> Any:
        return cupy.cuda.Device(x.data.device_id)

    def empty(self, x: Any, shape: tuple[int, ...]) -> Any:
        try:
            with self.on_device_of(x):
                return cupy.empty(shape, x.dtype)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            error.add_note(f"CuPy could not allocate the result; pass out= of shape {shape}.")
            raise


def _is_instance(obj: object, module_name: str, class_name: str) -> bool:
    """`isinstance` without importing the class's module, which would load an NCCL."""
    return isinstance(obj, getattr(sys.modules.get(module_name), class_name, ()))


def kind_on_gpu() -> AttributeKind:
    return _Arrays(cupy.ndarray, cupy.cuda)


def stream_in_use(device: int) -> Any:
    """The current stream, or None where CuPy has no GPU."""
    try:
        return cupy.cuda.get_current_stream(device)
    except cupy.cuda.runtime.CUDARuntimeError:
        return None


@contextlib.contextmanager
def using_stream(stream: Any, address: int, device: int) -> Iterator[None]:
    if not isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        if not address:
            stream = cupy.cuda.Stream.null
        elif hasattr(cupy.cuda.Stream, "from_external") and hasattr(stream, "__cuda_stream__"):
            stream = cupy.cuda.Stream.from_external(stream)
        else:
            stream = cupy.cuda.ExternalStream(address, device)
    with cupy.cuda.Device(device):
        replaced = cupy.cuda.get_current_stream()
        try:
            with stream:
                yield
        finally:
            replaced.use()  # CuPy's own block forgets a stream that was chosen with `use()`


def allocate(shape: tuple[int, ...], dtype: str, device: int | None) -> Any:
    with cupy.cuda.Device(device):
        return cupy.empty(shape, HOOKS.dtype_named(dtype))


def stream_attributes(stream: object) -> tuple[str, str] | None:
    if isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return "ptr", "device_id"
    return None


def lasts_while_held(stream: Any) -> bool:
    """A `Stream` with no device is one of the default ones, or wraps another library's."""
    if not isinstance(stream, cupy.cuda.Stream):
        return False
    foreign = getattr(stream, "_foreign_stream_ref", None)
    return bool(stream.device_id >= 0 or hooks_for(foreign).lasts_while_held(foreign))


def view_config(obj: object) -> Config | None:
    if not _is_instance(obj, "cupy_backends.cuda.libs.nccl", "NcclConfig"):
        return None
    from ._configs import view

    return view(obj)


def lend_handle(obj: Any, _device: int | None) -> Loan | None:
    if _is_instance(obj, "cupyx.distributed", "NCCLBackend"):
        obj = obj._comm
    if not _is_instance(obj, "cupy_backends.cuda.libs.nccl", "NcclCommunicator"):
        return None
    from ._binding import require_shared_library
    from ._lent import LentCommunicator

    require_shared_library("borrow")
    address: int = obj.comm
    if not address:
        raise ClosedError("borrow: the CuPy communicator was destroyed, or never initialised")
    if isinstance(obj, LentCommunicator):
        return Loan(address, tuning=obj._tuning)
    return Loan(address, lambda: obj.comm == address)


HOOKS = ArrayHooks(
    array_kind=lambda x: kind_on_gpu() if issubclass(type(x), cupy.ndarray) else None,
    kind_on_gpu=kind_on_gpu,
    stream_in_use=stream_in_use,
    using_stream=using_stream,
    stream_attributes=stream_attributes,
    lasts_while_held=lasts_while_held,
    view_config=view_config,
    lend_handle=lend_handle,
    allocate=allocate,
    dtype_named=hooks_of("numpy").dtype_named,
)
