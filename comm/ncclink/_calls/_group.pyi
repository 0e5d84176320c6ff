from types import TracebackType
from typing import final

from typing_extensions import disjoint_base

def is_inside_group() -> bool: ...
def refuse_inside_group(caller: str) -> None: ...

@final
class Entry: ...

@final
class OpenGroup: ...

@disjoint_base
class group:
    def __enter__(self) -> None: ...
    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
