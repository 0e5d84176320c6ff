"""What it takes to run a kernel without the dispatcher. If a part is missing, none is used."""

import ctypes
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from . import if_present, real_tracing, tensors

_C: Any = torch._C
Global = tuple[dict[str, Any], str]  # its namespace, and its name
# A thread includes one of these dispatch keys while a mode, a transform or the JIT's tracer is on.
_TRACING_KEYS = ("Python", "FuncTorchDynamicLayerFrontMode", "Tracer")
_FUNCTIONS = (
    "_Z16THPVariable_WrapON2at10TensorBaseE",
    "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
    "_ZN2at4impl27torch_function_mode_enabledEv",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZN5torch8autograd4impl13gradient_edgeERKN2at6TensorE",
    "_ZN5torch8autograd4impl17set_gradient_edgeERKN2at6TensorENS0_4EdgeE",
)


class Bypass(NamedTuple):
    functions: tuple[int, ...]  # the addresses of `_FUNCTIONS`, and then of `requires_grad`
    member: int  # where a Python tensor has the C++ tensor
    keys: int  # where that one's implementation has its dispatch keys
    tracing_keys: bytes
    fx_switch: Global
    forward_level: Global  # -1 outside forward mode
    below_transforms: Callable[[], AbstractContextManager[None]]
    no_gradient: Callable[[], Callable[[torch.Tensor], torch.Tensor]]  # backward gives None


def find() -> Bypass | None:
    try:
        return if_present(_find)
    except RuntimeError:  # a dispatch key has another name
        return None


def _find() -> Bypass | None:
    shortcuts, functions = tensors.find_shortcuts(), tuple(map(tensors.address, _FUNCTIONS))
    probes = [plain := torch.empty(0, dtype=torch.complex64, device="cpu"), plain.conj()]
    keys = [_C._dispatch_keys(each).raw_repr() for each in probes]
    words = [(ctypes.c_uint64 * 23).from_address(each._cdata) for each in probes]
    places = [i for i, pair in enumerate(zip(*words, strict=True)) if list(pair) == keys]
    if not (shortcuts and all(functions) and len(places) == 1 and has_ordinary_keys(plain)):
        return None
    if not _takes_edges_over(shortcuts.member_offset, *functions[-2:]):
        return None
    tracing = bytes(_C._dispatch_key_parse(name).value for name in _TRACING_KEYS)
    switches = real_tracing.FX_SWITCH, (vars(forward_ad), "_current_level")
    functions += (shortcuts.requires_grad,)
    anchoring = _C._DisableFuncTorch, _C._functions.UndefinedGrad
    return Bypass(functions, shortcuts.member_offset, 8 * places[0], tracing, *switches, *anchoring)


class _Edge(ctypes.Structure):
    _fields_ = (("node", ctypes.c_void_p), ("rest", ctypes.c_void_p * 7))


def _takes_edges_over(member: int, get_edge: int, set_edge: int) -> bool:
    """Whether setting an edge moves its reference. A copy would leave every graph alive."""
    leaf, output = (torch.empty(0, device="cpu", requires_grad=each) for each in (True, False))
    edge = ctypes.PYFUNCTYPE(_Edge, ctypes.c_void_p)(get_edge)(id(leaf) + member)
    setter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(_Edge))(set_edge)
    setter(id(output) + member, edge)
    return edge.node is None and getattr(output.grad_fn, "variable", None) is leaf


def has_ordinary_keys(x: torch.Tensor) -> bool:
    """Whether it is dense, on a CPU or a GPU, and no lazy view or wrapper of any kind."""
    names = set(re.findall(r"\w+", str(_C._dispatch_keys(x)))) - {"DispatchKeySet"}
    return all(re.fullmatch(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView", n) for n in names)
