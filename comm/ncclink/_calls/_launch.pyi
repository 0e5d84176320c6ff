from collections.abc import Callable
from typing import TypeVar, final

from .._base._waiting import Deadline
from .._handle._handle import Handle

_T = TypeVar("_T")

def launch_raw(
    handle: Handle,
    caller: str,
    operation: int,
    send: int,
    recv: int,
    count: int,
    nccl_type: int,
    op: int,
    root: int,
    stream: int,
) -> None: ...
def call_through(
    handle: Handle, caller: str, function: Callable[[], _T], stream: int | None
) -> _T: ...
def check_health(handle: Handle, caller: str) -> None: ...
def hold_until_done(handle: Handle, stream: int, arrays: object) -> None: ...
def barrier(handle: Handle, stream: object, deadline: Deadline) -> None: ...

@final
class PendingCall:
    handle: Handle
    caller: str
    def facts(self) -> tuple[int, int, int, int, int, int]: ...
    def launch(self) -> None: ...
