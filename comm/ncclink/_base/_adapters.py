"""What the core can ask an adapter. Each fills in `HOOKS`, and is imported when first needed."""

import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, cast, overload

from ._waiting import Deadline, Timeout

EXTRA_STATE = "_extra_state"  # the last part of its key in the state of a torch module
_VLLM = "PyNcclCommunicator"  # many projects have a copy of this class, so it goes by its name
_ADAPTERS = {  # by the top module of an object's class
    _VLLM: "ncclink._vllm",
    "cupy": "ncclink.cupy._hooks",
    "cupy_backends": "ncclink.cupy._hooks",
    "cupyx": "ncclink.cupy._hooks",
    "jaxlib": "ncclink._immutable",
    "nccl": "ncclink.nccl4py._hooks",
    "numba": "ncclink._numba",
    "numpy": "ncclink._numpy",
    "pyarrow": "ncclink._immutable",
    "raft_dask": "ncclink._raft",
    "tensorflow": "ncclink._immutable",
    "torch": "ncclink.torch._hooks",
}


class Pausing(Protocol):
    """How the library that owns a handle suspends and resumes it."""

    def await_peers(self, deadline: Deadline) -> None: ...

    def switch(self, suspends: bool) -> None: ...


class Loan(NamedTuple):
    """A handle that another library owns."""

    address: int
    # None where the handle knows its real owner. A str says why a live one cannot be used now.
    is_alive: Callable[[], bool | str] | None = None
    nonblocking: bool = False
    timeout: Timeout = None
    tuning: object = None  # the config of the view that the other library's object was lent by
    introduce: Callable[[Any], None] | None = None  # gives a new `Handle` its directory
    pausing: Pausing | None = None


class NumpyValue(NamedTuple):
    """Describes a NumPy array or scalar that can be rebuilt from its bytes."""

    dtype: str
    shape: tuple[int, ...] | None  # None for a scalar
    is_number: bool


class Kind(Protocol):  # `ArrayKind`, which lies on a higher floor
    def note_overwritten(self, arrays: list[Any]) -> None: ...


class ModuleState(Protocol):
    values: dict[str, Any]
    buffers: set[str]

    def stand_ins(self) -> dict[str, Any]: ...

    def load(self, replaced: Mapping[str, Any]) -> None: ...


Box = tuple[tuple[int, int], ...]  # start and stop on each axis


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """A hook that returns None, as most do by default, does not apply to its first argument."""

    array_kind: Callable[[object], Kind | None] = lambda x: None
    numpy_value: Callable[[object], NumpyValue | None] = lambda x: None
    kind_on_gpu: Callable[[], Kind | None] = lambda: None
    stream_in_use: Callable[[int], object] = lambda device: None
    using_stream: Callable[[Any, int, int], AbstractContextManager[Any]] = lambda *_: nullcontext()
    stream_attributes: Callable[[object], tuple[str, str] | None] = lambda stream: None
    lasts_while_held: Callable[[object], bool] = lambda stream: False
    view_config: Callable[[object], object] = lambda config: None
    lend_handle: Callable[[object, int | None], Loan | None] = lambda owner, device: None
    group_members: Callable[[object], tuple[object, int, int] | None] = lambda group: None
    is_sharded: Callable[[object], bool] = lambda x: False
    is_bookkeeping: Callable[[str], bool] = lambda attribute: False
    after_loading: Callable[[object], None] = lambda module: None
    module_state: Callable[[object], ModuleState | None] = lambda module: None
    module_tensors: Callable[[object, bool], dict[str, Any] | None] = lambda module, buffers: None
    extra_states: Callable[[object], dict[str, Any] | None] = lambda module: None


@dataclass(frozen=True, kw_only=True)
class ArrayHooks(Hooks):
    """For a library whose arrays ncclink can allocate."""

    dtype_named: Callable[[str], object]
    allocate: Callable[[tuple[int, ...], str, int | None], Any]  # shape, type and GPU


@dataclass(frozen=True, kw_only=True)
class NumpyHooks(ArrayHooks):
    rebuild: Callable[[str, Sequence[int] | None, bytes], Any]  # from a `NumpyValue` and its bytes


@dataclass(frozen=True, kw_only=True)
class TorchHooks(ArrayHooks):
    current_stream: Callable[[int], object]
    profiled: Callable[[str, Sequence[object]], AbstractContextManager[None]]
    profiler_switch: Callable[[], tuple[dict[str, Any], str]]
    master_store: Callable[[tuple[str, int], bool, float], object]
    store_on: Callable[[str, int, int], object]
    rpc_workers: Callable[[], list[Any]]
    shard_of: Callable[[object], tuple[object, tuple[int, ...], Box | None]]
    outdated_copies: Callable[[Collection[Any], list[Any]], list[Callable[[], None]]]
    bare_names: Callable[[Any, Iterable[str]], dict[str, str]]
    held_at: Callable[[object, str], object]
    modules_along: Callable[[object, str], list[object]]


_NO_HOOKS = Hooks()


@functools.cache
def _load(library: str) -> Hooks:
    return cast(Hooks, importlib.import_module(_ADAPTERS[library]).HOOKS)


def hooks_for(subject: object) -> Hooks:
    """The hooks of the library that `subject`'s class, or a base of that, comes from."""
    for cls in type(subject).__mro__:
        library = _VLLM if cls.__name__ == _VLLM else str(cls.__module__).partition(".")[0]
        if library in _ADAPTERS:
            return _load(library)
    return _NO_HOOKS


def hooks_if_imported(library: str) -> Hooks:
    return _NO_HOOKS if sys.modules.get(library) is None else _load(library)


@overload
def hooks_of(library: Literal["torch"]) -> TorchHooks: ...
@overload
def hooks_of(library: Literal["numpy"]) -> NumpyHooks: ...
@overload
def hooks_of(library: str) -> ArrayHooks: ...
def hooks_of(library: str) -> Hooks:
    """The hooks of "torch", "cupy" or "numpy". This imports that library."""
    return _load(library)


def is_extra_state(name: object) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] == EXTRA_STATE
