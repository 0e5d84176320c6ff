"""What torch expects of a backend that is written in Python."""

import contextlib
import datetime
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist

from ..._base._errors import UnsupportedError
from . import changed, if_present, needed_for
from .dispatcher import hide_from_dynamo
from .groups import OLDER_NAMES, world

_C: Any = torch._C
NAME = "ncclink"
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))  # so a nightly counts as its release
_BACKEND, _LENDING = 'the "ncclink" backend', "as_process_group"
_LONGEST_TIMEOUT = 1e9
# Before 2.14 a `Backend` cannot be written in Python, and up to 2.15 torch wraps its `Work` in an
# object that never completes. There the backend poses as a whole `ProcessGroup`.
TAKES_BACKENDS = _RELEASE >= (2, 16)


@functools.cache
def _code_of(function: Any, *variables: str) -> CodeType:
    code: CodeType = inspect.unwrap(function).__code__
    if missing := set(variables) - {*code.co_varnames, *code.co_cellvars}:
        raise changed(_BACKEND, f"{code.co_name} has no {', '.join(missing)}")
    return code


def _frame_of(code: CodeType) -> FrameType | None:
    """A caller's frame, for what torch does not pass on."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def _creating_frame() -> FrameType:
    code = _code_of(dist.distributed_c10d._new_process_group_helper, "backend", "device_id")
    if (frame := _frame_of(code)) is None:
        raise changed(_BACKEND, f"{code.co_name} no longer creates it")
    return frame


@needed_for(_BACKEND)
def group_being_created(request: Any) -> tuple[str, torch.device | None]:
    """torch's `backend` argument, or "" if a newer torch hides it, and its `device_id`."""
    if not TAKES_BACKENDS:
        return str((values := _creating_frame().f_locals)["backend"]), values["device_id"]
    named = ""
    with contextlib.suppress(AttributeError, UnsupportedError):
        named = str(_creating_frame().f_locals["backend"])
    return named, request.process_group.bound_device_id


class _OurGroup(getattr(dist, "ProcessGroup", object)):  # type: ignore[misc]
    """torch's own class calls every backend that it does not know "custom"."""

    def getBackendName(self) -> str:
        return NAME


def _run_on(group: Any, backend: Any, devices: Sequence[str]) -> Any:
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in devices:
        group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)
    return group


@needed_for(_BACKEND)
def as_whole_group(request: Any, backend: Any, named: str) -> Any:
    """What to give torch for a group that has no other backend."""
    c10d = _C._distributed_c10d
    if not TAKES_BACKENDS or c10d.get_debug_level() == c10d.DebugLevel.DETAIL:  # which wraps it
        return backend
    theirs = request.process_group
    group = _OurGroup(theirs.get_group_store(), request.group_rank, request.group_size)
    group.bound_device_id = theirs.bound_device_id
    devices = [part.partition(":")[0] for part in named.split(",") if ":" in part]
    return _run_on(group, backend, devices or backend.device_types())


class Exchange:
    """One call of `batch_isend_irecv`, which makes its transfers one by one, unannounced."""

    caller = "batch_isend_irecv"

    def __init__(self, frame: FrameType) -> None:
        self._frame, self.length = frame, len(frame.f_locals["p2p_op_list"])

    def is_running(self) -> bool:
        return _frame_of(self._frame.f_code) is self._frame


def running_exchange() -> Exchange | None:
    frame = _frame_of(_code_of(dist.batch_isend_irecv, "p2p_op_list"))
    return None if frame is None else Exchange(frame)


def is_called_by_all_reduce() -> bool:
    """Whether `dist.all_reduce` has called the function that asks."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code is _code_of(dist.all_reduce)


@needed_for(_BACKEND)
def options_with(config: Any, seconds: float) -> Any:
    """torch's options if the group was made with some, or else plain ones."""
    plain = _C._distributed_c10d.Backend.Options
    options = config if isinstance(config, plain) else plain(NAME)
    options._timeout = datetime.timedelta(seconds=min(seconds, _LONGEST_TIMEOUT))
    return options


@needed_for(_BACKEND)
def timeout_in(options: Any) -> Any:
    return options._timeout


@needed_for(_BACKEND)
def work_result(name: str) -> int:
    return int(getattr(_C._distributed_c10d.WorkResult, name))


@needed_for(_BACKEND)
def groups_being_coalesced() -> Any:
    """After an exception torch would go on collecting their calls, and never make them."""
    return world().pg_coalesce_state


class _LateDevices(Sequence[str]):
    """Asks for the device types only when a group is made, since that loads NCCL."""

    def __init__(self, find: Callable[[], list[str]]) -> None:
        self._find = find

    def __getitem__(self, index: Any) -> Any:
        return self._find()[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._find())

    def __len__(self) -> int:
        return len(self._find())


def register_backend(create: Any, find_device_types: Any) -> None:
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
    if TAKES_BACKENDS:  # torch pickles objects into CPU tensors for any backend that lists the CPU
        dist.Backend.backend_capability[NAME] = _LateDevices(find_device_types)  # type: ignore[assignment]


class _OwnNumbering(dict[int, int]):
    """Maps "global" ranks to group ranks for a group that is no part of the default one.

    `src` and `dst` then mean the group's own ranks. But torch also looks this process's rank in the
    default group up here, which would silently give another rank's number.
    """

    def __init__(self, size: int, rank: int) -> None:
        super().__init__({each: each for each in range(size)})
        self._rank, self._get_rank = rank, _code_of(dist.get_rank)

    def __contains__(self, key: object) -> bool:
        return _frame_of(self._get_rank) is not None or super().__contains__(key)

    def __getitem__(self, key: int) -> int:
        return self._rank if _frame_of(self._get_rank) else super().__getitem__(key)


class NamedGroup(_OurGroup):
    """A group with no store, which can keep a `DeviceMesh` from being built on it."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # before 2.14, the form with a store cannot be subclassed
        self._name = ""
        self.refused_caller: CodeType | None = None

    def getGroupName(self) -> str:
        if (
            self.refused_caller
            and _frame_of(self.refused_caller)
            and dist.get_rank() != self.rank()
        ):
            raise UnsupportedError(
                "a DeviceMesh places a process by its rank in the default group, which differs "
                "from its rank in this communicator; pass ranks= to as_process_group"
            )
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name


class _GroupAsBackend(NamedGroup):
    """The private members that an older torch expects of a group, which has them from backends."""

    supports_time_estimate = False
    store: object = None
    _description = "undefined"

    def get_group_store(self) -> object:
        return self.store

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def supports_tensor_alloc(self, _device: object) -> bool:
        return False

    @property
    def _device_types(self) -> list[torch.device]:
        # torch 2.15 attaches its flight recorder, which needs a real backend, to a group with any.
        if sys._getframe(1).f_code.co_name == "_maybe_attach_flight_recorder":
            return []
        return list(map(torch.device, self.device_types()))

    def _get_backend(self, _device: object) -> Any:
        return self

    def _has_hooks(self) -> bool:
        return False

    def _start_coalescing(self, _device: object) -> None:
        self.start_coalescing()

    def _end_coalescing(self, _device: object) -> Any:
        return self.end_coalescing()


class _Unavailable:
    def __init__(self, *_arguments: object) -> None:
        raise changed(_BACKEND, "its Backend class is gone")


Base: Any = _GroupAsBackend
if TAKES_BACKENDS:
    Base = if_present(lambda: _C._distributed_c10d.Backend) or _Unavailable


class Backend(Base):  # type: ignore[misc]
    """A subclass gives `device_types` and `count_calls`, beside torch's public methods."""

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, hide_from_dynamo(method))
                setattr(cls, OLDER_NAMES.get(name, name), getattr(cls, name))

    def _set_sequence_number_for_group(self) -> None:
        pass

    def _get_sequence_number_for_group(self) -> int:
        return int(self.count_calls())


@functools.cache
@needed_for(_BACKEND)
def pass_lazy_views(is_ours: Callable[[Any, torch.device], object]) -> object:
    """The dispatcher hands a backend a copy of a conjugated or negated view, and drops the result.

    These kernels run only for such views, and leave other backends' calls as they were.
    """
    library = torch.library.Library("c10d", "IMPL")

    def add_kernel(op: Any, key: str) -> None:
        theirs = torch.library.get_kernel(op, key)
        below = _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key))
        place = [argument.name for argument in op._schema.arguments].index("process_group")

        def kernel(keys: Any, *arguments: Any) -> Any:
            if is_ours(dist.ProcessGroup.unbox(arguments[place]), _first_tensor(arguments).device):
                return op.redispatch(keys & below, *arguments)
            return theirs.call_boxed(keys, *arguments)

        library.impl(op, kernel, key, with_keyset=True)

    for name in _C._dispatch_get_all_op_names() if TAKES_BACKENDS else ():
        if name.startswith("c10d::") and name.endswith("_"):  # those that write
            for key in ("Conjugate", "Negative"):
                add_kernel(getattr(torch.ops.c10d, name.removeprefix("c10d::")).default, key)
    return library  # which the cache keeps


def _first_tensor(values: Any) -> Any:
    for value in values:
        found = _first_tensor(value) if isinstance(value, list) else value
        if isinstance(found, torch.Tensor):
            return found
    return None


@needed_for("DDP's join")
def readable_from_cpp(work: Any) -> Any:
    """DDP's `join` reads a result from C++, where an older torch has none for a Python `Work`."""
    if TAKES_BACKENDS or "torch.distributed.algorithms.join" not in sys.modules:
        return work
    join = sys.modules["torch.distributed.algorithms.join"].Join
    if _frame_of(join.notify_join_context.__code__) is None:
        return work
    return _C._distributed_c10d._create_work_from_future(work.get_future())


def prepare_for_removal(backend: Any) -> None:
    """`destroy_process_group` deletes the entry that `lend` leaves out on an older torch."""
    if not TAKES_BACKENDS and backend in world().pg_map:
        world().pg_names.setdefault(backend, backend.group_name)


@needed_for(_LENDING)
def lend(backend: Any, name: str, ranks: Sequence[int] | None) -> Any:
    """A group on `backend`, entered in torch's tables as one from `new_group` is."""
    devices, tables, group = backend.device_types(), world(), backend
    if TAKES_BACKENDS:
        group = _run_on(NamedGroup(backend.rank(), backend.size()), backend, devices)
    group._set_group_name(name)
    if ranks is None:  # every form of this call asks for the name
        group.refused_caller = _code_of(dist.device_mesh.DeviceMesh.from_group)
    entries = [
        (tables.pg_map, (dist.Backend(NAME), dist.HashStore())),  # type: ignore[attr-defined]
        (tables.pg_backend_config, ",".join(f"{device}:{NAME}" for device in devices)),
        (tables.pg_to_tag, f"ptd:{name}"),
        (
            tables.pg_group_ranks,
            _OwnNumbering(group.size(), group.rank())
            if ranks is None
            else {rank: position for position, rank in enumerate(ranks)},
        ),
    ]
    if TAKES_BACKENDS:  # an older torch names later groups by this table's length, on every rank
        entries.append((tables.pg_names, name))
    tags, register = tables.tags_to_pg, _C._distributed_c10d._register_process_group
    for table, value in entries:  # only now, so that a missing table leaves the others as they were
        table[group] = value
    tags.setdefault(f"ptd:{name}", []).append(group)
    register(name, group)
    return group
