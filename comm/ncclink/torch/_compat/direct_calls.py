"""What it takes to run a kernel without the dispatcher. If a part is missing, none is used."""

import re
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from . import derivatives, dispatcher, if_present, real_tracing, tensors

_C: Any = torch._C
_STABLE = "torch_tensor_from_pyobject", "torch_tensor_to_pyobject"  # from torch 2.14
_WRAP = "_Z16THPVariable_WrapON2at10TensorBaseE"
# A mode, a transform, a tracer, a lazy view and a sparse tensor each add a key that is not here.
_ORDINARY = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView|BackendSelect")
_is_ordinary: dict[int, bool] = {}  # by a set of dispatch keys


def find_conversions() -> tuple[int, int, int, int]:
    """The addresses of the stable functions between a Python tensor and a C handle. Without those:
    where a Python tensor keeps its C++ tensor, and the C++ function that wraps one. The rest is 0.
    """
    if if_present(lambda: _has_ordinary_keys(torch.empty(0, device="cpu"))) is None:
        return 0, 0, 0, 0
    from_python, to_python = map(tensors.address, _STABLE)
    if from_python and to_python:
        return from_python, to_python, 0, 0
    shortcuts = tensors.find_shortcuts()
    return (0, 0, shortcuts.member_offset, tensors.address(_WRAP)) if shortcuts else (0, 0, 0, 0)


def _has_ordinary_keys(x: torch.Tensor) -> bool:
    keys = _C._dispatch_keys(x) | _C._dispatch_tls_local_include_set()
    if (bits := keys.raw_repr()) not in _is_ordinary:
        _, *names = re.findall(r"\w+", str(keys))
        _is_ordinary[bits] = all(map(_ORDINARY.fullmatch, names))
    return _is_ordinary[bits]


@dispatcher.hide_from_dynamo
def needs_dispatcher(op: Any, x: torch.Tensor) -> bool:
    return (
        has_torch_function_unary(x)
        or real_tracing.is_fx_tracing()
        or derivatives.has_tangents()
        or dispatcher.autocasts(op)
        or not _has_ordinary_keys(x)
    )
