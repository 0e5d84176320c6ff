"""`custom_op`: a user's function of tensors and groups, as an op that keeps its order."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from .._base._arguments import show
from .._communicator import Communicator
from ..torch._compat import compiler, dispatcher
from ._autograd._order import Turn, note_op
from ._compiler import _twins
from ._dispatch import _group_names, _native

Function = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)
_SIZES = "group_sizes"
# Collecting a replaced definition would make torch forget what we marked on its successor.
_every_definition: list["CustomOp"] = []


def custom_op(name: str, *, mutates_args: Sequence[str] = ()) -> Callable[[Function], "CustomOp"]:
    """Makes a function with type annotations the op `name`, such as "mylib::mean"."""
    if not isinstance(name, str):
        raise TypeError(
            f'custom_op: pass a name, as in @custom_op("mylib::mean"), not {show(name)}'
        )
    parts = name.split("::")
    if len(parts) != 2 or not all(map(str.isidentifier, parts)) or parts[0] == "ncclink":
        raise ValueError(f"custom_op: name={name!r} must look like 'mylib::mean'")
    if mutates_args:
        raise ValueError("custom_op: an op that keeps its order cannot mutate; return a new tensor")
    return functools.partial(CustomOp, name)


def _box_annotation(annotation: object) -> object:
    """What the dispatcher sees in place of a group's annotation, or None for other annotations."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    groups = Communicator | dist.ProcessGroup
    if not any(inspect.isclass(each) and issubclass(each, groups) for each in members):
        return None
    return str | None if type(None) in members else str


def _describe(name: str, body: Function) -> tuple[inspect.Signature, list[str]]:
    """The op's signature, with names in place of groups, and which arguments those are."""
    signature = inspect.signature(body, eval_str=True)
    parameters, groups = [], []
    for parameter in signature.parameters.values():
        if (boxed := _box_annotation(parameter.annotation)) is not None:
            parameter = parameter.replace(annotation=boxed)
            groups.append(parameter.name)
        parameters.append(parameter)
    if not groups:
        raise TypeError(
            f"custom_op: no argument of {name} is annotated as a ProcessGroup or a Communicator; "
            "annotate the group, or use torch.library.custom_op"
        )
    if _SIZES in signature.parameters:
        raise TypeError(f"custom_op: {name} has an argument '{_SIZES}', which is ours; rename it")
    return signature.replace(parameters=parameters), groups


def _schemas(signature: inspect.Signature) -> tuple[str, str]:
    """Those of the op and of its twin."""

    def prototype() -> None: ...

    prototype.__signature__ = signature  # type: ignore[attr-defined]
    arguments, _, results = torch.library.infer_schema(prototype, mutates_args=()).rpartition(
        " -> "
    )
    has_star = any(each.kind == each.KEYWORD_ONLY for each in signature.parameters.values())
    arguments = f"{arguments[1:-1]}, {'' if has_star else '*, '}int[] {_SIZES}=[]"
    with_token = "Tensor" if results == "()" else f"(Tensor, {results.strip('()')})"
    return f"({arguments}) -> {results}", f"(Tensor _token, {arguments}) -> {with_token}"


def _tensor_on_gpu(values: Sequence[Any]) -> object:
    flat = (x for each in values for x in (each if isinstance(each, list | tuple) else [each]))
    return next((x for x in flat if getattr(x, "is_cuda", False)), None)


class CustomOp:
    """Calls the op. Its body, fake kernel and `setup_context` all get the real groups."""

    def __init__(self, name: str, body: Function) -> None:
        functools.update_wrapper(self, body)
        self._name = name
        self._signature, self._groups = _describe(name, body)
        positions = {each: index for index, each in enumerate(self._signature.parameters)}
        self._places = tuple(
            (positions[group], group, self._signature.parameters[group].annotation is not str)
            for group in self._groups
        )
        space, short = name.split("::")
        schema, twin_schema = _schemas(self._signature)

        _every_definition.append(self)
        kernel, twin_kernel = self._kernels(body)
        define: Any = functools.partial(torch.library.custom_op, mutates_args=())
        self._definition = define(name, kernel, schema=schema)
        self._twin = define(f"{space}::_ordered_{short}", twin_kernel, schema=twin_schema)
        namespace = getattr(torch.ops, space)
        self._op = getattr(namespace, short).default
        _twins.keep_order(self._op, getattr(namespace, f"_ordered_{short}").default, None)
        if self._signature.return_annotation is None:
            self.register_fake(lambda *_args, **_kwargs: None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values, sizes = list(args), []
        for position, group, optional in self._places:
            given = args[position] if position < len(args) else kwargs.get(group)
            if given is None and optional:
                sizes.append(0)
                continue
            name, size = _group_names.name_and_size(self._name, given)
            sizes.append(size)
            if position < len(args):
                values[position] = name
            else:
                kwargs[group] = name
        if is_dynamo_compiling():
            return self._op(*values, **kwargs, group_sizes=sizes)
        return dispatcher.call_operator(self._op, *values, **kwargs, group_sizes=sizes)

    def _unbox(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        sizes = kwargs.get(_SIZES) or [None] * len(self._groups)
        bound = self._signature.bind(*args, **{k: v for k, v in kwargs.items() if k != _SIZES})
        bound.apply_defaults()
        for argument, size in zip(self._groups, sizes, strict=True):
            if (name := bound.arguments[argument]) is not None:
                bound.arguments[argument] = _group_names.find(self._name, name)
                if size is not None:
                    _native.check_size(
                        self._name, name, size, _group_names.look_up(self._name, name)[1]
                    )
        return bound

    def _kernels(self, function: Function) -> tuple[Function, Function]:
        """`function` as the kernels of the op and of its twin."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            bound = self._unbox(args, kwargs)
            note_op(_tensor_on_gpu(args))
            return function(*bound.args, **bound.kwargs)

        with_token = functools.cache(lambda: _twins.twin_kernel(self._op, kernel))  # no op yet

        def twin_kernel(*args: Any, **kwargs: Any) -> Any:
            return with_token()(*args, **kwargs)

        return kernel, twin_kernel

    def register_fake(self, fake: _Function) -> _Function:
        """`fake` takes the body's arguments, and returns empty tensors like its results."""

        def checked_fake(*args: Any, **kwargs: Any) -> Any:
            compiler.require_tracing()
            return fake(*args, **kwargs)

        kernel, twin_kernel = self._kernels(checked_fake)
        self._definition.register_fake(kernel)
        self._twin.register_fake(twin_kernel)
        return fake

    def register_autograd(
        self, backward: Function, /, *, setup_context: Function | None = None
    ) -> None:
        """As `torch.library.register_autograd`. `backward` must communicate through ops."""

        def set_up(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any) -> None:
            ctx.ncclink_turn = Turn(None, _tensor_on_gpu(inputs) is not None)
            ctx.ncclink_turn.belongs_to(ctx)
            if setup_context is not None:
                bound = self._unbox(inputs, keyword_only_inputs)
                if bound.kwargs:
                    setup_context(ctx, bound.args, bound.kwargs, output)
                else:
                    setup_context(ctx, bound.args, output)

        @dispatcher.hide_from_dynamo
        def in_turn(ctx: Any, *grads: Any) -> Any:
            ctx.ncclink_turn.take()
            return backward(ctx, *grads)

        twin_backward, set_up_twin = _twins.twin_gradient(self._op, in_turn, set_up)
        self._definition.register_autograd(in_turn, setup_context=set_up)
        self._twin.register_autograd(twin_backward, setup_context=set_up_twin)
