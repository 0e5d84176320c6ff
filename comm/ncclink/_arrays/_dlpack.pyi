from collections.abc import Callable
from typing import Any

from typing_extensions import disjoint_base

from ._kind import ArrayKind

@disjoint_base
class TensorKind(ArrayKind):
    def __init__(
        self, tensor_type: type, is_grad_enabled: Callable[[], bool], shortcuts: object
    ) -> None: ...
    def recordable(self, stream: object, pointer: int, device: int) -> object: ...

class CapsuleKind(ArrayKind):
    def export(self, x: Any) -> object: ...
    def capsule_of(self, x: Any) -> object: ...

class ImmutableKind(CapsuleKind): ...
