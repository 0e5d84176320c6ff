"""What the core asks about the arrays of JAX, TensorFlow and Arrow, which must never change."""

from typing import Any

from ._arrays._dlpack import ImmutableKind
from ._base._adapters import Hooks
from ._base._waiting import Deadline


class _Arrays(ImmutableKind):
    def capsule_of(self, x: Any, stream: int = -1) -> object:
        if hasattr(x, "is_ready") and not x.is_ready():  # JAX's own wait has no timeout
            deadline = Deadline("reading a JAX array", None)
            while not x.is_ready():
                deadline.pause("JAX to compute it")
        return super().capsule_of(x)


HOOKS = Hooks(array_kind=lambda x: _Arrays() if hasattr(x, "__dlpack__") else None)
