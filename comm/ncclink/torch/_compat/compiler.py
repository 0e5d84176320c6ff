"""Tracing and compiling. Without one of these parts, tracing is refused: order could be lost."""

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from ..._base._errors import UnsupportedError
from . import ChangedError, Function, changed, needed_for, real_tracing

_TRACING, _COMPILING = "tracing an op", "compiling an op"
_HALF, _RECOMPUTE = "partitioner_tag", "recompute"  # keys of a node's notes for the partitioner
_PINNED = {"is_forward": "must_be_in_forward", "is_backward": "must_be_in_backward"}
_obstacles: list[str] = []  # met while the ops were prepared, and raised when one is traced

# ---- Dynamo ----

# Before 2.13 a constant function cannot take a user's object, but its `id` is a guarded constant.
CONSTANTS_NEED_IDS = bool(torch.__version__ < "2.13")


def constant_under_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its slow import of Dynamo.

    If Dynamo traces into `function` all the same, that must raise `NOT_CONSTANT`.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


NOT_CONSTANT = str(changed(_COMPILING, "Dynamo ignores the mark of a constant function"))


def object_with_id(identity: int) -> object:
    """Safe only while Dynamo, which took the id, is tracing: it holds the object."""
    return ctypes.cast(identity, ctypes.py_object).value


# ---- Symbolic sizes ----


@needed_for(_TRACING)
def assume(condition: Any) -> None:
    """Makes a condition on symbolic sizes a guard, or a check at run time."""
    torch._check_value(condition)


@needed_for(_TRACING)
def example_size(length: Any) -> Any:
    """The value that a symbolic size has in the example input, or None."""
    return length.node.hint if isinstance(length, torch.SymInt) else length


# ---- Tracing ----


def prepare_for_tracing(op: Any, rule: Callable[..., Any] | None, library: Any) -> None:
    """Marks `op` as communicating, and has `rule(proceed, args, kwargs)` trace it for a compiler.

    `proceed(op, *args, **kwargs)` traces an op in the ordinary way.
    """
    op.ncclink_communicates = True
    try:
        try:
            if rule is not None:
                real_tracing.keep_silent(op, library)
                _on_functionalization(op, rule, library)
        finally:
            _protect(op)
    except ChangedError as error:
        _obstacles.append(str(error))


def is_communicating(op: object) -> bool:
    return getattr(op, "ncclink_communicates", False)


def require_tracing() -> None:
    """For a fake kernel, which every way of compiling or exporting calls."""
    if _obstacles:
        raise ChangedError(_obstacles[0])


@needed_for(_TRACING)
def _protect(op: Any) -> None:
    """No pass may then drop the op, run it on constants while tracing, or capture it in a graph.

    torch spares only random ops from running on constants. Its C interface has no tags before 2.12.
    """
    torch.fx.node.has_side_effect(op)
    tags = {torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe}
    op._tags = list({*op.tags, *tags, torch.Tag.pt2_compliant_tag})
    if not tags <= set(op.tags):
        raise changed(_TRACING, "an operator's tags cannot be set")


@needed_for(_TRACING)
def _on_functionalization(op: Any, rule: Callable[..., Any], library: Any) -> None:
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

    def dispatch(mode: Any, _op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not set(types) <= {torch.Tensor, FunctionalTensor, FakeTensor}:
            return NotImplemented  # a tensor subclass goes first
        require_tracing()

        def proceed(target: Any, *arguments: Any, **keywords: Any) -> Any:
            return mode.__torch_dispatch__(target, types, arguments, keywords)

        return rule(proceed, args, kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, dispatch, lib=library)


def _proxies() -> Any:
    return importlib.import_module("torch.fx.experimental.proxy_tensor")


@needed_for(_COMPILING)
def current_tracer() -> Any:
    """What is recording the graph, or None. It lives as long as one trace."""
    mode = _proxies().get_proxy_mode()
    return None if mode is None else mode.tracer


@needed_for(_COMPILING)
def is_tracing_subgraph() -> bool:
    """True inside `torch.cond`, a loop or a nested compile region."""
    trace = _proxies()._CURRENT_MAKE_FX_TRACER
    return trace is not None and trace.is_hop_subgraph_tracer()


@needed_for(_COMPILING)
def token_device(tracer: Any) -> torch.device:
    """Inductor takes an op's device from its first tensor, the token, and knows the graph's streams
    only after a GPU's op. A saved program must not name a device, since every rank loads it.
    """
    inputs = [] if torch.compiler.is_exporting() else tracer.graph.find_nodes(op="placeholder")
    devices = [node.meta["val"].device for node in inputs if gives_a_tensor(node)]
    return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))


@needed_for(_COMPILING)
def keep_detach(tracer: Any) -> None:
    """`run_decompositions` turns `detach` into `alias`, so backward would go through more ops."""
    aten = torch.ops.aten
    if torch.compiler.is_exporting():
        table = getattr(_proxies().get_proxy_mode(), "decomposition_table", None)
        (table or _proxies().CURRENT_DECOMPOSITION_TABLE).pop(aten.detach.default, None)
        for node in tracer.graph.find_nodes(op="call_function", target=aten.alias.default):
            if str(node.meta["original_aten"]) == "aten.detach.default":
                node.target = aten.detach.default


# ---- The partitioner ----


class _AlwaysSaved(dict[str, Any]):
    """A node's notes for the partitioner. torch overwrites them after the node is made."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, CheckpointPolicy.MUST_SAVE if key == _RECOMPUTE else value)


class _Pinned(_AlwaysSaved):
    def __setitem__(self, key: str, value: Any) -> None:
        if key == _HALF and value in _PINNED:
            value = _PINNED[value]
            _refuse_to_save_nothing()
        super().__setitem__(key, value)


@needed_for(_COMPILING)
def _refuse_to_save_nothing() -> None:
    from torch._functorch import config

    if config.activation_memory_budget == 0:
        raise UnsupportedError(
            "activation_memory_budget=0 saves no result, so backward would communicate again; set "
            "a small budget instead, such as 0.001"
        )


@functools.cache
def _check_notes() -> None:
    """A note that the partitioner no longer reads would be ignored, and an op copied or moved."""
    from torch._functorch import partitioners

    notes: list[Any] = [(_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE, partitioners.must_recompute)]
    for tag in (*_PINNED, *_PINNED.values()):
        notes.append((_HALF, tag, getattr(partitioners, f"_has_tag_{tag}")))
    node = torch.fx.Graph().call_function(torch.neg)
    for key, value, is_noted in notes:
        node.meta = {key: value}
        if not is_noted(node):
            raise changed(_COMPILING, f"the partitioner ignores {key}={value}")


def latest_call(tracer: Any, op: Any) -> Any:
    return next(node for node in reversed(tracer.graph.nodes) if node.target is op)


@needed_for(_COMPILING)
def replace_argument(node: Any, place: int, value: Any) -> None:
    node.update_arg(place, value)
    node.meta.pop("eager_input_vals", None)  # Inductor would cut a list to its length there


@needed_for(_COMPILING)
def gives_a_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


@needed_for(_COMPILING)
def pin_latest_call(tracer: Any, op: Any, is_backward: bool) -> None:
    """Keeps the call of `op` just traced in its own half of a forward-and-backward graph.

    The partitioner would copy a node with side effects into each half that has its arguments, and
    under a memory budget would plan to recompute one that is not marked as saved.
    """

    def pin(node: Any, notes: dict[str, Any]) -> None:
        for key, value in [*node.meta.items(), (_RECOMPUTE, None)]:
            notes[key] = value
        node.meta = notes

    _check_notes()
    call = latest_call(tracer, op)
    if is_backward:  # torch leaves a traced Function's backward untagged
        call.meta[_HALF] = "is_backward"
    pin(call, _Pinned())
    # Its results are taken apart by further nodes. `_watch` has no argument, and only ops use it.
    parts = list(call.users) if call.args else []
    while parts:
        pin(part := parts.pop(), _AlwaysSaved())
        parts += part.users
