"""What torch expects of a backend that is written in Python."""

import datetime
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import changed, if_present, needed_for
from .dispatcher import hide_from_dynamo
from .frames import BACKEND
from .groups import OLDER_NAMES

_C: Any = torch._C
NAME = "ncclink"
_LONGEST_TIMEOUT = 1e9


class _Gone:
    def __init__(self, *_arguments: object) -> None:
        raise changed(BACKEND, "its Backend class is gone")


TorchBackend: Any = if_present(lambda: _C._distributed_c10d.Backend) or _Gone
# The public class only adds checks in Python, which cost an asynchronous call a tenth more.
bare_future: Any = if_present(lambda: functools.partial(_C.Future, [])) or torch.futures.Future
# As `Any`, since torch's stubs lack much of what these classes override or pass on.
_TorchGroup: Any = dist.ProcessGroup
_Untyped: Any = object


class Overrides(_Untyped):  # type: ignore[misc]
    """Comes before torch's class. A subclass gives `count_calls` and torch's public members."""

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, hide_from_dynamo(method))
                setattr(cls, OLDER_NAMES.get(name, name), getattr(cls, name))

    def _set_sequence_number_for_group(self) -> None:
        pass

    def _get_sequence_number_for_group(self) -> int:
        return int(self.count_calls())

    def _comm_ptr(self) -> int:
        return int(self.comm_ptr)


class OurGroup(_TorchGroup):  # type: ignore[misc]
    """torch's own class calls every backend that it does not know "custom"."""

    # torch looks for these overrides at every call, and only remembers the answer if it finds its
    # own function. A look-up that fails is slow.
    getRank, getSize = _TorchGroup.rank, _TorchGroup.size
    getGroupName, getGroupDesc = _TorchGroup.group_name.fget, _TorchGroup.group_desc.fget

    def getBackendName(self) -> str:
        return NAME


class LateList(Sequence[str]):
    """Asks for the device types only when a group is made, since that loads NCCL."""

    def __init__(self, find: Callable[[], list[str]]) -> None:
        self._find = find

    def __getitem__(self, index: Any) -> Any:
        return self._find()[index]

    def __len__(self) -> int:
        return len(self._find())


def register(create: Any, devices: Any) -> None:
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
    dist.Backend.backend_capability[NAME] = devices


def is_only_ours(named: str) -> bool:
    """`named` is torch's `backend` argument, such as "cpu:gloo,cuda:ncclink"."""
    return all(part.rpartition(":")[2] == NAME for part in named.split(","))


@needed_for(BACKEND)
def run_on(group: Any, backend: Any, devices: Sequence[str] = ()) -> Any:
    group._set_default_backend(group.BackendType.CUSTOM)
    for device in devices or backend.device_types():
        group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)
    return group


@needed_for(BACKEND)
def as_whole_group(request: Any, backend: Any, named: str) -> Any:
    """A group with our name, unless torch has to add other backends or its debugging wrapper."""
    c10d, theirs = _C._distributed_c10d, request.process_group
    if not is_only_ours(named) or c10d.get_debug_level() == c10d.DebugLevel.DETAIL:
        return backend
    group = OurGroup(theirs.get_group_store(), request.group_rank, request.group_size)
    group.bound_device_id = theirs.bound_device_id
    return run_on(group, backend, [part.split(":")[0] for part in named.split(",") if ":" in part])


@needed_for(BACKEND)
def options_with(config: Any, seconds: float) -> Any:
    """torch's options if the group was made with some, or else plain ones."""
    options = config if isinstance(config, TorchBackend.Options) else TorchBackend.Options(NAME)
    options._timeout = datetime.timedelta(seconds=min(seconds, _LONGEST_TIMEOUT))
    return options


@needed_for(BACKEND)
def timeout_in(options: Any) -> Any:
    return options._timeout


@needed_for("NCCL's allocator for torch")
def allocator_from(allocate: int, free: int) -> Any:
    """What a `MemPool` takes. The public way only finds its C functions by name, in a file."""
    return _C._cuda_customAllocator(allocate, free)


@functools.cache
@needed_for(BACKEND)
def work_result(name: str) -> int:
    return int(getattr(_C._distributed_c10d.WorkResult, name))
