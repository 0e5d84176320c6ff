from types import ModuleType

from typing_extensions import disjoint_base

from ._kind import ArrayKind

@disjoint_base
class _NumpyTyped(ArrayKind): ...

class BufferKind(_NumpyTyped): ...

@disjoint_base
class AttributeKind(_NumpyTyped):
    def __init__(self, array_type: type, cuda: ModuleType) -> None: ...

class InterfaceKind(ArrayKind): ...
