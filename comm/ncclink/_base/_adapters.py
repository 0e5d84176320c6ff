"""The core's one door to the adapters, opened on first sight of another library's object."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._waiting import Timeout

EXTRA_STATE = "_extra_state"  # the last part of its key in the state of a torch module
_VLLM = "PyNcclCommunicator"  # many projects have a copy of this class, so it goes by its name
_HOOKS = {  # by the top module of an object's class
    _VLLM: "ncclink._vllm",
    "cupy": "ncclink.cupy._hooks",
    "cupy_backends": "ncclink.cupy._hooks",
    "cupyx": "ncclink.cupy._hooks",
    "jaxlib": "ncclink._immutable",
    "nccl": "ncclink.nccl4py._hooks",
    "numba": "ncclink._numba",
    "numpy": "ncclink._numpy",
    "pyarrow": "ncclink._immutable",
    "tensorflow": "ncclink._immutable",
    "torch": "ncclink.torch._hooks",
}


class Loan(NamedTuple):
    """An adapter's answer to `lend_handle`."""

    address: int
    # None where the handle knows its real owner. A str says why a live one cannot be used now.
    is_alive: Callable[[], bool | str] | None = None
    nonblocking: bool = False
    timeout: Timeout = None


def ask(hook_name: str, subject: object, *arguments: object) -> Any:
    """Calls a hook of the adapter for `subject`'s library. None means that it does not apply."""
    for cls in type(subject).__mro__:
        library = str(cls.__module__).partition(".")[0]
        module_name = _HOOKS.get(_VLLM if cls.__name__ == _VLLM else library)
        if module_name is not None:
            module = importlib.import_module(module_name)
            hook: Callable[..., Any] | None = getattr(module, hook_name, None)
            return None if hook is None else hook(subject, *arguments)
    return None


def ask_if_imported(library: str, hook_name: str, *arguments: object) -> Any:
    """Calls a hook of the adapter for "torch" or "cupy", or gives None if the program lacks it."""
    if sys.modules.get(library) is None:
        return None
    return getattr(hooks_of(library), hook_name)(*arguments)


def is_extra_state(name: object) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] == EXTRA_STATE


@functools.cache
def hooks_of(library: str) -> Any:
    """The adapter for "torch", "cupy" or "numpy". It imports that library."""
    return importlib.import_module(_HOOKS[library])
