"""Autograd, forward mode and the transforms of `torch.func`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from . import dispatcher, if_present, needed_for

_C: Any = torch._C
_TRANSFORMS = "forward mode or a torch.func transform through an op"


def _tangents_test() -> Callable[[], bool]:
    _ = forward_ad._current_level
    return lambda: forward_ad._current_level >= 0


# Without its private name, each says what is safe, though slow.
has_tangents = if_present(_tangents_test) or (lambda: True)
is_in_transform = if_present(lambda: _C._are_functorch_transforms_active) or (lambda: True)
_LEVELLED = if_present(lambda: torch.autograd.function._SingleLevelFunction)
_records_tangents = if_present(lambda: _C._is_fwd_grad_enabled) or (lambda: False)
_top_hooks = if_present(lambda: _C._autograd._top_saved_tensors_default_hooks) or bool


def is_transformed() -> bool:
    """Whether a result may need more than an ordinary gradient."""
    return has_tangents() or is_in_transform()


def function(name: str, forward: Any, backward: Any, jvp: Any) -> Any:
    """Unlike a public one, it can serve in a kernel, where a transform has one level to handle."""

    def for_compiled_autograd(*arguments: Any) -> Any:
        """Before torch 2.16, Dynamo fails on a method that is not written in Python."""
        return backward(*arguments)

    methods = {"forward": forward, "backward": for_compiled_autograd, "jvp": jvp}
    statics = {each: staticmethod(method) for each, method in methods.items()}
    if key := if_present(lambda: torch.autograd.Function._compiled_autograd_key):
        statics[key.__name__] = staticmethod(key)
    made: Any = type(name, (_LEVELLED or torch.autograd.Function,), statics)
    if_present(lambda: setattr(made._backward_cls, "apply", backward))  # which only forwards to it
    return made


@needed_for("a second derivative through an op")
def zeros_like_output(ctx: Any) -> torch.Tensor:
    output = ctx._input_metadata[0]
    return torch.zeros(output.shape, dtype=output.dtype, device=output.device)


@needed_for(_TRANSFORMS)
def below_transforms() -> contextlib.AbstractContextManager[Any]:
    if not is_in_transform():
        return contextlib.nullcontext()
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


@needed_for(_TRANSFORMS)
def single_level() -> contextlib.AbstractContextManager[None]:
    from torch._functorch import utils

    _ = torch.autograd.function._SingleLevelFunction
    return utils.enable_single_level_autograd_function()


@needed_for(_TRANSFORMS)
def outer_tangents() -> Any:
    """torch turns forward mode off inside a `jvp`, which an outer transform still needs."""
    return forward_ad._set_fwd_grad_enabled(True)


def is_in_a_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not (torch.is_grad_enabled() or _records_tangents() or torch.is_inference_mode_enabled())


@dispatcher.hide_from_dynamo
def is_in_checkpoint() -> bool:
    """Whether one that is not reentrant may be running its function. False if we cannot tell."""
    return torch.is_grad_enabled() and isinstance(_top_hooks(True), tuple)


@dispatcher.hide_from_dynamo
def is_in_function_or_checkpoint() -> bool:
    return _top_hooks(True) is not None or is_in_a_function()
