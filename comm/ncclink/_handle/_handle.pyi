from collections import Counter
from collections.abc import Callable
from typing import Any, final
from weakref import WeakKeyDictionary

from .._base._lock import Lock
from .._base._waiting import Deadline
from .._bindings._cuda import Device
from .._bindings._nccl import Slot
from .._config._effective import Setting
from ._issued_work import IssuedWork

def find_handle(pointer: int) -> Handle | None: ...
def open_handles() -> list[Handle]: ...

@final
class Handle:
    pointer: int
    size: int
    rank: int
    device: int
    owned: bool
    closed: bool
    aborted: bool
    revoked: bool
    suspended: bool
    nonblocking: bool
    compares_calls: bool
    grow_id: bytes | None
    registrations: list[Any]
    timeout: float
    gpu: Device | None
    work: IssuedWork
    lock: Lock
    is_alive: Callable[[], bool | str] | None
    settings: dict[str, Setting] | None
    unfinished_slots: list[Slot]
    unfinished_calls: set[str]
    origin: object
    children: Counter[object]
    in_helper: bool
    has_shared: bool
    has_suspended: bool
    is_all_local: bool
    stops: int
    kept: WeakKeyDictionary[Any, Any]
    failure: str | None
    refusal: object
    def __init__(
        self, pointer: int, size: int, rank: int, device: int, owned: bool, timeout: float
    ) -> None: ...
    def __del__(self) -> None: ...
    def mark_closed(self, reason: str) -> bool: ...
    def mark_aborted(self) -> bool: ...
    def stall_family(self, cause: str = ...) -> None: ...
    def mark_stalled(self, cause: str) -> None: ...
    def mark_cut_short(self, call: str, error: BaseException) -> None: ...
    def mark_stopped(self, how: str, revoked: bool = False) -> None: ...
    def mark_suspended(self, suspended: bool) -> None: ...
    def shares_resources(self) -> bool: ...
    def acquire_in_any_state(self, deadline: Deadline) -> None: ...
    def require_unclosed(self, caller: str) -> None: ...
    def mark_failed(self, error: BaseException) -> None: ...
    def is_closed(self) -> bool: ...
    def require_open(self, caller: str) -> int: ...
    def acquire(self, caller: str, deadline: Deadline | None) -> int: ...
    def settle(self, caller: str) -> int: ...
    def synchronize(self, deadline: Deadline) -> None: ...
