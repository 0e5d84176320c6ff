from typing import Any, final

from ._kind import ArrayKind

def item_size(dtype: str) -> int: ...

@final
class View:
    array: Any
    kind: ArrayKind
    dtype: str
    shape: tuple[int, ...]
    pointer: int
    size: int
    item_size: int
    device: int
    on_host: bool
    is_plain: bool
    has_memory: bool
    read_only: bool
    def __new__(cls, x: object) -> View: ...
    def own_stream(self) -> int | None: ...

def checked_view(caller: str, name: str, x: object, device: int) -> View: ...
