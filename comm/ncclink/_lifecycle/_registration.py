"""A registered buffer or window. It keeps its memory alive, and ends before its communicator."""

import weakref
from types import TracebackType
from typing import Any, Self

from .._arrays._views import checked_view
from .._base._errors import ClosedError
from .._base._waiting import Deadline, Timeout
from .._bindings import _nccl, _newer
from .._calls._group import refuse_inside_group
from .._handle._handle import Handle
from ._slow_calls import finish, manage

_WINDOW_ALIGNMENT = 4096
# What NCCL has registered must outlive any Python object, even a handle that was dropped.
_memory_in_use: dict[object, object] = {}


class Registration:
    """The context manager that `register` and `register_window` return.

    It keeps `array` alive until it ends, even if you drop it. After an exception or a fault it
    lasts as long as its communicator, and it never lasts longer.
    """

    def __init__(
        self,
        view: object,
        handle: Handle,
        caller: str,
        x: Any,
        window_flags: int | None,
        timeout: Timeout,
    ) -> None:
        self._is_window = window_flags is not None
        _newer.require(caller, "ncclCommWindowRegister" if self._is_window else "ncclCommRegister")
        deadline = Deadline(caller, timeout, handle.timeout)
        memory = checked_view(caller, "x", x, handle.device)
        if not memory.size:
            raise ValueError(f"{caller}: x is empty, so there is nothing to register")
        if self._is_window and memory.pointer % _WINDOW_ALIGNMENT:
            raise ValueError(
                f"{caller}: x is at {memory.pointer:#x}, but a window must start at a multiple of "
                f"{_WINDOW_ALIGNMENT}; use memory from ncclink.empty"
            )
        self.array, self._handle, self._view = x, handle, weakref.ref(view)
        self._key: object = None
        self._pointer = 0

        def work() -> None:
            slot, place = _nccl.Slot(), (handle.pointer, memory.pointer, memory.size)
            try:
                if window_flags is None:
                    _nccl.check(_newer.register(*place, slot), caller)
                else:
                    handle.history.begin_step(caller)
                    finish(handle, caller, _newer.register_window(*place, slot, window_flags))
            except ClosedError:  # NCCL's own thread may get to them until the abort
                handle.work.hold((slot, x))
                raise
            self._pointer, self._key = slot.take(), object()
            _memory_in_use[self._key] = x
            handle.registrations.append(self)

        manage(handle, deadline, f"every rank to call {caller}", work)

    @property
    def closed(self) -> bool:
        """Whether the registration has ended."""
        if self._key is not None and not self._handle.owned and self._handle.is_closed():
            self._forget()  # its owner has freed it with the communicator
        return self._key is None

    def unsafe_get_ptr(self) -> int:
        """NCCL's handle, or `ncclWindow_t`. It is 0 where NCCL has registration turned off."""
        if self.closed:
            raise ClosedError("unsafe_get_ptr: this registration has ended")
        return self._pointer

    def close(self, timeout: Timeout = None) -> None:
        """Waits for issued work, then deregisters. After a fault it leaves that to the abort."""
        handle = self._handle
        deadline = Deadline("close", timeout, handle.timeout)
        if self.closed or (handle.refusal is not None and not handle.suspended):
            return
        refuse_inside_group("close")
        handle.synchronize(deadline)
        manage(handle, deadline, "NCCL", lambda: self._deregister("close"))

    def _deregister(self, caller: str) -> None:
        """Needs the lock, and no unfinished work."""
        if self._key is not None:
            _nccl.check(
                _newer.deregister(self._handle.pointer, self._pointer, self._is_window), caller
            )
            self._forget()

    def _forget(self) -> None:
        if _memory_in_use.pop(self._key, None) is not None:
            self._handle.registrations.remove(self)
        self._key = self.array = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # After an exception the work may never finish, so the communicator's own end does this.
        if error_type is None:
            self.close()
