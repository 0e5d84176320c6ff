"""What the core asks about Numba's device arrays."""

from typing import Any

from ._arrays._ndarrays import InterfaceKind
from ._base._adapters import Hooks


class _Arrays(InterfaceKind):
    def current_stream(self, x: Any, device: int) -> int:
        # Numba gives None for the default stream, where its kernels may still be running.
        return super().current_stream(x, device) or 0


HOOKS = Hooks(
    array_kind=lambda x: _Arrays() if hasattr(type(x), "__cuda_array_interface__") else None
)
