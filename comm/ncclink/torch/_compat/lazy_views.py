"""Lets a conjugated or negated view reach our backend.

The dispatcher would hand it a copy of such a view, and drop the result. These kernels run only for
such views, and leave other backends' calls as they were.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import needed_for
from .frames import BACKEND

_C: Any = torch._C


@functools.cache
@needed_for(BACKEND)
def pass_to(ours_behind: Callable[[Any, str], object]) -> object:
    library = torch.library.Library("c10d", "IMPL")

    def add_kernel(op: Any, key: str) -> None:
        theirs = torch.library.get_kernel(op, key)
        below = _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key))
        place = [argument.name for argument in op._schema.arguments].index("process_group")

        def kernel(keys: Any, *arguments: Any) -> Any:
            device = "cuda" if keys.has(_C.DispatchKey.CUDA) else "cpu"
            if ours_behind(dist.ProcessGroup.unbox(arguments[place]), device):
                return op.redispatch(keys & below, *arguments)
            return theirs.call_boxed(keys, *arguments)

        library.impl(op, kernel, key, with_keyset=True)

    for name in _C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name.endswith("_"):  # those that write
            for key in ("Conjugate", "Negative"):
                add_kernel(getattr(torch.ops.c10d, name.removeprefix("c10d::")).default, key)
    return library  # the kernels last as long as the cache holds this
