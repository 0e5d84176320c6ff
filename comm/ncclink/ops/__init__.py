"""Collectives as torch operators: they have gradients, and compile, export and checkpoint."""

from .._base._errors import missing_package as _missing_package

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise _missing_package("ops", "PyTorch", "it with `pip install torch`") from _error

from ._boxing import box, unbox
from ._checkpoint import checkpoint_context
from ._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    copy_to,
    gather,
    recv,
    reduce,
    reduce_from,
    reduce_scatter,
    scatter,
    send,
    sendrecv,
)
from ._custom import custom_op
from ._dispatch._group_names import register
from ._pending import wait
from ._registration import complete_operators as _complete_operators

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "box",
    "broadcast",
    "checkpoint_context",
    "copy_to",
    "custom_op",
    "gather",
    "recv",
    "reduce",
    "reduce_from",
    "reduce_scatter",
    "register",
    "scatter",
    "send",
    "sendrecv",
    "unbox",
    "wait",
]

_complete_operators()
