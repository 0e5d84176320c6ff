"""Every use of a part of torch that is private or may change."""

import ctypes
import datetime
import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch._subclasses.functional_tensor as _functional
import torch.autograd.forward_ad as _forward_ad
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor as _FakeTensor
from torch.utils.checkpoint import CheckpointPolicy

from .._errors import LibraryError, UnsupportedError

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])
_NEARBY_FRAMES = 6

# ---- Tensors and configs ----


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
    library = ctypes.CDLL(_C.__file__)  # a look-up here also searches its dependencies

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


def is_pooled_stream(stream: object) -> bool:
    """A foreign stream can come in torch's class too, but then its id is its address."""
    if not isinstance(stream, torch.cuda.Stream):
        return False
    return stream.stream_id == 0 or stream.stream_id != stream.cuda_stream


def allocator_owns(tensor: torch.Tensor) -> bool:
    """Memory that torch only wraps, as after `from_dlpack`, cannot be resized."""
    return bool(tensor.untyped_storage().resizable())


def tensor_tables(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where a module keeps its own parameters, and its own buffers."""
    return module._parameters, module._buffers


def submodule(module: Any, name: str) -> Any:
    """Far cheaper than `getattr`. A scripted module's table has no `get`."""
    return module._modules[name] if name in module._modules else None  # noqa: SIM401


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


def cuda_library_path() -> str:
    return os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda.so")


def sharing_backend(group: Any) -> Any:
    """The `ProcessGroupNCCL` behind a group, or None."""
    backend = group
    if isinstance(group, dist.ProcessGroup):
        if torch.device("cuda") not in group._device_types:
            return None
        backend = group._get_backend(torch.device("cuda"))
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds one
    return backend if isinstance(backend, getattr(dist, "ProcessGroupNCCL", ())) else None


def describe_backends(group: Any) -> str:
    return str(_world().pg_backend_config.get(group) or group.name())


def handle_reader(backend: Any) -> Callable[[], int]:
    """Gives the current device's `ncclComm_t` or 0, and raises after a destroy or an abort."""
    reader: Callable[[], int] = backend._comm_ptr
    return reader


def backend_timeout(backend: Any) -> datetime.timedelta:
    timeout: datetime.timedelta = backend.options._timeout
    return timeout


def devices_in_use() -> list[int]:
    """Making any other device current would create a context on it, and take its memory."""
    return [i for i in range(torch.cuda.device_count()) if _C._cuda_hasPrimaryContext(i)]


def was_destroyed(group: object) -> bool:
    """For a group with no communicator yet. One that torch's registry never named is not."""
    if not isinstance(group, dist.ProcessGroup) or group in _world().pg_map:
        return False
    try:
        return bool(group.group_name)
    except RuntimeError:
        return False


# ---- Groups written in Python ----


def _world() -> Any:
    return dist.distributed_c10d._world


def _torch_frame(function_name: str) -> FrameType | None:
    """The nearby caller of this name in torch.distributed, for what torch does not pass on."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_NEARBY_FRAMES):
        if frame is None:
            break
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function_name and module.startswith("torch.distributed"):
            return frame
        frame = frame.f_back
    return None


def group_being_created() -> tuple[str, torch.device | None]:
    """The `backend` and `device_id` arguments of the call that is creating a backend now."""
    frame = _torch_frame("_new_process_group_helper")
    if frame is None:
        return "ncclink", None
    return str(frame.f_locals["backend"]), frame.f_locals["device_id"]


def length_of_unannounced_batch() -> int:
    """Before 2.14, `batch_isend_irecv` makes a Python group's calls one by one, unannounced."""
    frame = _torch_frame("batch_isend_irecv")
    return 0 if frame is None else len(frame.f_locals["p2p_op_list"])


def abandon_coalescing(group: object) -> None:
    """After an exception torch would go on collecting this group's calls, and never make them."""
    _world().pg_coalesce_state.pop(group, None)


class _OwnNumbering(dict[int, int]):
    """Maps "global" ranks to group ranks for a group that is no part of the default one.

    `src` and `dst` then mean the group's own ranks. But torch also looks this process's rank in the
    default group up here, which would silently give another rank's number.
    """

    def __init__(self, size: int, rank: int) -> None:
        super().__init__({each: each for each in range(size)})
        self._rank = rank

    def __contains__(self, key: object) -> bool:
        return _torch_frame("get_rank") is not None or super().__contains__(key)

    def __getitem__(self, key: int) -> int:
        return self._rank if _torch_frame("get_rank") else super().__getitem__(key)


def register_group(group: Any, name: str, ranks: Sequence[int] | None) -> None:
    """Enters a group in torch's tables, as `new_group` does, but not in `pg_names`: torch names
    some later groups by that table's length, which must stay the same on all of its ranks.
    """
    world = _world()
    group._set_group_name(name)
    group._has_own_numbering = ranks is None
    world.pg_map[group] = (dist.Backend(group.name()), _C._distributed_c10d.HashStore())
    world.pg_backend_config[group] = f"cpu:{group.name()},cuda:{group.name()}"
    world.pg_group_ranks[group] = (
        _OwnNumbering(group.size(), group.rank())
        if ranks is None
        else {rank: position for position, rank in enumerate(ranks)}
    )
    world.pg_to_tag[group] = f"ptd:{name}"
    world.tags_to_pg.setdefault(f"ptd:{name}", []).append(group)
    _C._distributed_c10d._register_process_group(name, group)


class PythonGroup(getattr(dist, "ProcessGroup", object)):  # type: ignore[misc]
    """The private members that torch expects of a group, which keeps them in C++ backends."""

    supports_coalescing = True
    supports_splitting = supports_shrinking = supports_time_estimate = False

    def __init__(self, store: object, rank: int, size: int, backend_name: str) -> None:
        super().__init__(rank, size)  # before 2.14, the form with a store cannot be subclassed
        self._store, self._has_own_numbering = store, False
        self._backend_name, self._name, self._description = backend_name, "", "undefined"

    def getBackendName(self) -> str:
        return self._backend_name

    def get_group_store(self) -> object:
        return self._store

    def getGroupName(self) -> str:
        # Every form of DeviceMesh.from_group asks for the name, so the refusal lives here.
        if (
            self._has_own_numbering
            and _torch_frame("from_group")
            and dist.get_rank() != self.rank()
        ):
            raise UnsupportedError(
                "a DeviceMesh places a process by its rank in the default group, which differs "
                "from its rank in this communicator; pass ranks= to as_process_group"
            )
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def prepare_for_removal(self) -> None:
        """`destroy_process_group` deletes the entry that `register_group` left out."""
        if self in _world().pg_map:
            _world().pg_names.setdefault(self, self._name)

    def supports_tensor_alloc(self, _device: object) -> bool:
        return False

    @property
    def _device_types(self) -> Any:
        return self.device_types()

    def _get_backend(self, _device: object) -> Any:
        return self

    def _has_hooks(self) -> bool:
        return False

    def _set_sequence_number_for_group(self) -> None:
        pass

    def _start_coalescing(self, device: object) -> None:
        self.start_coalescing(device)

    def _end_coalescing(self, device: object) -> Any:
        return self.end_coalescing(device)

    def _allgather_base(self, *arguments: Any) -> Any:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self, *arguments: Any) -> Any:
        return self.reduce_scatter_single(*arguments)


# ---- Calls on any group ----


def real_group(group: Any) -> Any:
    """Tracing can wrap a process group in a `FakeScriptObject`."""
    wrapper = torch._library.fake_class_registry.FakeScriptObject
    return group.real_obj if isinstance(group, wrapper) else group


def all_gather_flat(group: Any, output: torch.Tensor, x: torch.Tensor) -> Any:
    return (getattr(group, "all_gather_single", None) or group._allgather_base)(output, x)


def reduce_scatter_flat(group: Any, output: torch.Tensor, x: torch.Tensor, options: Any) -> Any:
    method = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
    return method(output, x, options)


def backend_name(group: Any, device: torch.device) -> str:
    """Raises RuntimeError if the group cannot use this device."""
    if isinstance(group, PythonGroup):
        return str(group.name())
    return str(group._get_backend(device).name())


def start_together(group: Any, device: torch.device, calls: Sequence[Callable[[], Any]]) -> Any:
    """Returns the works to wait for. On NCCL, transfers made one by one would wait in turn."""
    if not group._get_backend(device).supports_coalescing:
        return [call() for call in calls]
    group._start_coalescing(device)
    try:
        for call in calls:
            call()
    finally:
        work = group._end_coalescing(device)
    return [work]


# ---- The dispatcher and the compiler ----

check_value: Callable[[Any, Callable[[], str]], None] = torch._check_value
_BelowAutograd = _C._AutoDispatchBelowAutograd
_is_inside_transform = _C._are_functorch_transforms_active


def call_operator(op: Any, arguments: Sequence[Any]) -> torch.Tensor:
    """`op(*arguments)`, where only the first can be a tensor.

    With no gradient to record it skips the autograd kernel, which is Python and triples the cost.
    """
    x = arguments[0]
    run: Callable[..., torch.Tensor] = op._op
    if (
        type(x) is not torch.Tensor
        or (x.requires_grad and torch.is_grad_enabled())
        or _forward_ad._current_level >= 0
        or _is_inside_transform()
    ):
        return run(*arguments)
    with _BelowAutograd():
        return run(*arguments)


def has_forward_gradient(values: Sequence[object]) -> bool:
    return _forward_ad._current_level >= 0 and any(
        isinstance(x, torch.Tensor) and _forward_ad.unpack_dual(x).tangent is not None
        for x in values
    )


def boxed_type(obj: object) -> str | None:
    """The class of what torch's `.boxed()` returned."""
    return obj._type().name() if isinstance(obj, torch.ScriptObject) else None  # type: ignore[attr-defined]


def example_size(length: Any) -> Any:
    """The value that a symbolic size has in the example input, where there is one."""
    return length if isinstance(length, int) or length.node.hint is None else length.node.hint


def schema_of(op: Any) -> Any:
    return op._schema


def constant_under_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Before 2.13 such a function cannot take a user's object, but `id` of one is a guarded constant.
CONSTANTS_NEED_IDS = bool(torch.__version__ < "2.13")


def object_with_id(identity: int) -> object:
    """Safe only while Dynamo, which took the id, is tracing: it holds the object."""
    return ctypes.cast(identity, ctypes.py_object).value


def hide_from_dynamo(function: _Function) -> _Function:
    """For a kernel: Dynamo would otherwise compile it when uncompiled code calls its op."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def autograd_kernel(op: Any, backward: Any, setup_context: Any) -> Callable[..., Any]:
    """What `torch.library.register_autograd` would register. It takes the key set first."""
    autograd = torch._library.autograd
    return autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))


def kernel_below_backend_select(op: Any) -> Callable[..., Any]:
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    return lambda keys, *arguments: op.redispatch(keys & below, *arguments)


def mark_as_communicating(op: Any) -> None:
    """No pass may then drop the op, run it on constants while tracing, or capture it in a graph.

    torch spares only random ops from running on constants. Its C interface has no tags before 2.12.
    """
    torch.fx.node.has_side_effect(op)
    tags = [torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe]
    op._tags = list({*op.tags, *tags, torch.Tag.pt2_compliant_tag})
    op._ncclink_communicates = True


def is_communicating(op: object) -> bool:
    return getattr(op, "_ncclink_communicates", False)


def on_functionalization(op: Any, rule: Callable[..., Any], library: Any) -> None:
    """Calls `rule(proceed, args, kwargs)` when a graph is traced for a compiler.

    `proceed(op, *args, **kwargs)` traces an op in the ordinary way.
    """

    def dispatch(mode: Any, _op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not set(types) <= {torch.Tensor, _functional.FunctionalTensor, _FakeTensor}:
            return NotImplemented  # a tensor subclass goes first

        def proceed(target: Any, *arguments: Any, **keywords: Any) -> Any:
            return mode.__torch_dispatch__(target, types, arguments, keywords)

        return rule(proceed, args, kwargs)

    torch.library.register_torch_dispatch(
        op, _functional.FunctionalTensorMode, dispatch, lib=library
    )


def current_tracer() -> Any:
    """What is recording the graph, or None. It lives as long as one trace."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return None if mode is None else mode.tracer


def is_tracing_subgraph() -> bool:
    """True inside `torch.cond`, a loop or a nested compile region."""
    trace = sys.modules["torch.fx.experimental.proxy_tensor"]._CURRENT_MAKE_FX_TRACER
    return trace is not None and trace.is_hop_subgraph_tracer()


class _AlwaysSaved(dict[str, Any]):
    """A node's notes for the partitioner. torch overwrites them after the node is made."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, CheckpointPolicy.MUST_SAVE if key == "recompute" else value)


class _Pinned(_AlwaysSaved):
    def __setitem__(self, key: str, value: Any) -> None:
        if key == "partitioner_tag" and value in ("is_forward", "is_backward"):
            value = value.replace("is_", "must_be_in_")
            if sys.modules["torch._functorch.config"].activation_memory_budget == 0:
                raise UnsupportedError(
                    "activation_memory_budget=0 saves no result, so backward would communicate "
                    "again; set a small budget instead, such as 0.001"
                )
        super().__setitem__(key, value)


def pin_latest_call(tracer: Any, op: Any) -> None:
    """Keeps the call of `op` just traced in its own half of a forward-and-backward graph.

    The partitioner would copy a node with side effects into each half that has its arguments, and
    under a memory budget would plan to recompute one that is not marked as saved.
    """

    def pin(node: Any, notes: dict[str, Any]) -> None:
        for key, value in [*node.meta.items(), ("recompute", None)]:
            notes[key] = value
        node.meta = notes

    call = next(node for node in reversed(tracer.graph.nodes) if node.target is op)
    if _C._current_graph_task_id() != -1:  # torch leaves a traced Function's backward untagged
        call.meta["partitioner_tag"] = "is_backward"
    pin(call, _Pinned())
    parts = list(call.users)
    while parts:
        pin(part := parts.pop(), _AlwaysSaved())
        parts += part.users
