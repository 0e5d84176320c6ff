"""torch's process groups, and its own NCCL backend."""

import datetime
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._base._errors import UnsupportedError
from ..._bindings._tables import REDUCTIONS
from . import changed, needed_for

_C: Any = torch._C
_GROUPS, _BORROWING = "using a torch process group", "borrowing torch's communicator"
_NCCL_BACKENDS = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
}
REDUCE_OPS = {name: "PRODUCT" if name == "prod" else name.upper() for name in REDUCTIONS}


def world() -> Any:
    return dist.distributed_c10d._world


@needed_for(_GROUPS)
def backend_on(group: Any, device: torch.device) -> Any:
    """What runs a group's calls on this device, or None."""
    if torch.device(device.type) not in group._device_types:
        return None
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds one


@needed_for(_GROUPS)
def describe_backends(group: Any) -> str:
    return str(world().pg_backend_config.get(group) or group.name())


@needed_for(_GROUPS)
def was_destroyed(group: object) -> bool:
    """For a group with no communicator yet. One that torch's registry never named is not."""
    if not isinstance(group, dist.ProcessGroup) or group in world().pg_map:
        return False
    try:
        return bool(group.group_name)
    except RuntimeError:
        return False


def count_calls(backend: Any) -> int | None:
    """How many collectives torch has run on it, or None if that cannot be told."""
    try:
        return int(backend._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def real_group(group: Any) -> Any:
    """Tracing can wrap a process group in a `FakeScriptObject`."""
    return getattr(group, "real_obj", group)


@needed_for(_GROUPS)
def on_flat_tensors(group: Any, name: str) -> Any:
    """A method in `OLDER_NAMES`, under either name."""
    return getattr(group, name, None) or getattr(group, OLDER_NAMES[name])


@needed_for("ops.sendrecv on a torch process group")
def start_together(group: Any, device: torch.device, calls: Sequence[Callable[[], Any]]) -> Any:
    """Returns the works to wait for. On NCCL, transfers made one by one would wait in turn."""
    if not group._get_backend(device).supports_coalescing:
        return [call() for call in calls]
    start, end = group._start_coalescing, group._end_coalescing
    start(device)
    try:
        for call in calls:
            call()
    finally:
        work = end(device)
    return [work]


@needed_for("unboxing what torch has boxed")
def boxed_type(obj: Any) -> str | None:
    """The class of what torch's `.boxed()` returned."""
    return obj._type().name() if isinstance(obj, torch.ScriptObject) else None  # type: ignore[attr-defined]


@needed_for("sending references through torch's RPC")
def rpc_workers() -> list[Any]:
    return list(_C._distributed_rpc._get_current_rpc_agent().get_worker_infos())


# ---- torch's own NCCL backend ----


def nccl_backend_type(caller: str) -> Any:
    backend = getattr(dist, "ProcessGroupNCCL", None)
    if backend is None:
        raise UnsupportedError(
            f"{caller}: torch {torch.__version__} was built without NCCL; install a CUDA build"
        )
    return backend


@needed_for("sharing a config with torch")
def config_address(obj: Any) -> int | None:
    """The struct inside an `NCCLConfig` or `Options`. It is valid while `obj` lives."""
    backend = getattr(dist, "ProcessGroupNCCL", None)
    if backend is None:
        return None
    if isinstance(obj, backend.Options):
        obj = obj.config  # a reference into the options, not a copy
    return int(obj.unsafe_get_ptr()) if isinstance(obj, backend.NCCLConfig) else None


def cuda_library_path() -> str:
    return os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda.so")


def handle_reader(backend: Any) -> Callable[[], int] | None:
    """Reads a backend's `ncclComm_t`. None for a backend that shows none.

    torch's first NCCL backend answers for the current device, and raises once it has ended. "nccl2"
    has one device, and then answers 0.
    """
    kinds = tuple(getattr(dist.distributed_c10d, name, ()) for name in _NCCL_BACKENDS)
    if not isinstance(backend, kinds):
        return None
    reader: Callable[[], int] | None = getattr(backend, "_comm_ptr", None)  # the cheaper of the two
    if reader is None and hasattr(type(backend), "comm_ptr"):
        return lambda: int(backend.comm_ptr)
    if reader is None and isinstance(backend, kinds[0]):
        raise changed(_BORROWING, "ProcessGroupNCCL shows no pointer")
    return reader


def runs_on_nccl4py(backend: Any) -> bool:
    return type(backend).__name__ == "NCCL4PyBackend"


@needed_for(_BORROWING)
def nccl4py_communicator(backend: Any) -> Any:
    """None once the backend has ended."""
    return backend._comm


def has_ended(backend: Any) -> bool:
    """For a backend with a null handle. "nccl2" splits unless it is still waiting to connect."""
    return backend.name() != "nccl" and bool(backend.supports_splitting)


@needed_for(_BORROWING)
def connect(backend: Any, device: torch.device) -> None:
    """Creates the communicator. The peers see no call on it."""
    if backend.name() == "nccl":
        backend.eager_connect_single_device(device)
    else:  # a lazy "nccl2" ignores that call. NCCL drops an empty collective
        with torch.cuda.device(device):
            backend.allreduce([torch.empty(0, device=device)])


@needed_for(_BORROWING)
def backend_timeout(backend: Any) -> datetime.timedelta:
    timeout: datetime.timedelta = backend.options._timeout
    return timeout
