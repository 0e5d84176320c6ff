"""Adds to the native operators what needs Python: fake kernels, gradients and order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._base._errors import UnsupportedError
from .._bindings._tables import COLLECTIVES
from ..torch._compat import compiler, dispatcher
from . import _gradients, _native, _ordering, _process_groups, _rules
from ._operators import OPS, by_name, raise_real_error

Function = Callable[..., Any]


def _add_kernel(library: Any, op: Any, key: str, inner: Function) -> None:
    @dispatcher.hide_from_dynamo
    def kernel(keys: object, *values: Any) -> Any:
        if any(isinstance(x, Tensor) and unpack_dual(x).tangent is not None for x in values):
            raise UnsupportedError(f"{op}: forward-mode gradients are not supported; use backward")
        _native.forget_failure()
        try:
            return inner(keys, *values)
        except RuntimeError as error:
            raise_real_error(error, op, values)

    library.impl(op, kernel, key, with_keyset=True)


def _add_autograd(library: Any, op: Any, backward: Function | None, setup: Function | None) -> None:
    _add_kernel(library, op, "Autograd", dispatcher.autograd_kernel(op, backward, setup))


def _complete(library: Any, name: str) -> None:
    op, twin = getattr(OPS, name), getattr(torch.ops.ncclink, f"_ordered_{name}").default

    def fake(*values: Any) -> Any:
        compiler.require_tracing()
        return _rules.fake_result(name, by_name(op, values))

    def fake_twin(_token: object, *values: Any) -> Any:
        return _ordering.add_token(op, fake(*values))

    torch.library.register_fake(op, fake, lib=library)
    torch.library.register_fake(twin, fake_twin, lib=library)
    _ordering.keep_order(op, twin, library)
    if name == "barrier":
        _add_autograd(library, twin, None, None)
        # With no tensor it never reaches Autograd, where the others' errors get their types back.
        if (proceed := dispatcher.kernel_below(op, "BackendSelect")) is not None:
            _add_kernel(library, op, "BackendSelect", proceed)
    else:
        gradient = _gradients.backward_of(name), _gradients.remember
        _add_autograd(library, op, *gradient)
        _add_autograd(library, twin, *_ordering.twin_gradient(op, *gradient))


def complete_operators() -> None:
    """Once in a process, even if this module is loaded again."""
    if compiler.is_communicating(OPS.all_reduce):
        return
    # The library unregisters everything when it is collected, so the op keeps it.
    library = OPS.all_reduce.ncclink_library = torch.library.Library("ncclink", "FRAGMENT")
    _process_groups.define_operator(library)
    for name in COLLECTIVES:
        _complete(library, name)
