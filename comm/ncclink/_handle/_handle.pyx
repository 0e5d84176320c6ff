"""One `ncclComm_t` and its state, shared by every view of it in this process."""

cimport cython
from cpython.pylifecycle cimport Py_IsInitialized
from posix.unistd cimport getpid

from .._bindings._nccl cimport IN_PROGRESS, SUCCESS, async_state, check
from ._history cimport LEFT, TIMED_OUT

import collections
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Final, Self
from warnings import warn

from .._base._errors import ClosedError, Error, NcclError
from .._base._waiting import Deadline
from .._bindings import _nccl
from .._bindings._devices import open_gpu

RECOVERY: Final[str] = "go on with shrink(), or call abort() and create a new one"
cdef object handles = weakref.WeakValueDictionary()


def advice_after(error: NcclError) -> str:
    if error.code in (_nccl.SYSTEM_ERROR, _nccl.REMOTE_ERROR) and not _nccl.is_host():
        return "NCCL cannot shrink after a network error, so call abort() and create a new one"
    return RECOVERY


def lost_a_peer(error: BaseException) -> bool:
    """A blocking call that cannot reach a peer says so only once, and stays half connected."""
    return isinstance(error, NcclError) and error.code == _nccl.REMOTE_ERROR


def find_handle(pointer: int) -> Handle | None:
    """The live handle at this address, or None."""
    handle = handles.get(pointer)
    return handle if handle is not None and not handle.is_closed() else None


cdef list all_handles():
    """Iterating over `handles` would fail if another thread added one."""
    return [handle for ref in handles.valuerefs() if (handle := ref()) is not None]


def open_handles() -> list[Handle]:
    return [handle for handle in all_handles() if not handle.is_closed()]


def _disown_after_fork():
    for handle in all_handles():
        handle.mark_closed(
            "belongs to the process that this one was forked from; create one here, or start the "
            "child with the 'spawn' method"
        )


os.register_at_fork(after_in_child=_disown_after_fork)


@cython.final
cdef class Handle:
    """`refusal` is None while calls are allowed, and then makes the error that they get."""

    def __init__(
        self, size_t pointer, int size, int rank, int device, bint owned, double timeout,
        object compare, object diagnose,
    ) -> None:
        self.size, self.rank, self.device, self.timeout = size, rank, device, timeout
        self.gpu = open_gpu(device)
        self.work = IssuedWork(self.gpu)
        self.lock, self.known_calls = Lock(), KnownCalls()
        self.owners, self.registrations, self.unfinished_slots = {}, [], []
        self.origin = object()  # equal for the ranks of one communicator, where we can tell
        self.children, self.unfinished_calls = collections.Counter(), set()
        self.compare, self.diagnose, self.history = compare, diagnose, History(size, rank)
        self.kept = weakref.WeakKeyDictionary()  # for each view, what lives until it closes
        stale = handles.get(pointer)
        if stale is not None:
            stale.mark_closed("was destroyed by its owner")  # or NCCL would not reuse the address
        self.pointer, self.owned, self.process = pointer, owned, getpid()
        handles[pointer] = self
        _nccl.limit_host_waits(pointer, timeout)

    def __del__(self) -> None:
        if not self.pointer or self.process != getpid() or not Py_IsInitialized():
            return
        self.work.orphan()
        self.history.set_state(LEFT)
        if self.owned and not self.closed:
            fate = "will be freed" if self.on_drop and self.on_drop(self) else "is leaked"
            warn(
                f"an open communicator (rank {self.rank} of {self.size}) was collected, and its "
                f"NCCL handle {fate}; call close() or use `with`",
                ResourceWarning,
            )

    def is_known_elsewhere(self) -> bool:
        """Whether code that we cannot see may use the pointer, or may have queued calls on it."""
        return self.has_lent_calls or self.history.log.summary.has_gaps

    def mark_closed(self, str reason) -> bool:
        """Returns True to the one caller that closed it."""
        if self.closed:
            return False
        self.closed, self.suspended = True, False
        self.refusal = ClosedError, f"the communicator {reason}"
        self.is_alive = None
        self.history.set_state(LEFT)
        self.kept.clear()
        return True

    def mark_aborted(self) -> bool:
        """Returns True to the one caller that aborted it."""
        if not self.mark_closed("was aborted"):
            return False
        self.aborted = True
        self.stall_family()
        return True

    def stall_family(self, str cause="one that shares its resources was aborted") -> None:
        """Communicators that share resources, and so a lock, share NCCL's abort flag too."""
        for other in all_handles():
            if other.lock is self.lock:
                other.mark_stalled(cause)

    def mark_stalled(self, str cause) -> None:
        if self.refusal is None or self.suspended:
            self.suspended = False
            self.refusal = Error, f"the communicator is unusable since {cause}; {RECOVERY}"
            self.history.set_state(LEFT)

    def _linger(self):
        """Before a failed wait changes the state, or for a moment this rank would look idle."""
        if self.directory is not None:
            self.directory.linger()

    def mark_cut_short(self, str call, error: BaseException) -> None:
        self._linger()
        if isinstance(error, TimeoutError):  # first, or a peer could take it for a failure
            self.history.set_state(TIMED_OUT)
        self.mark_stalled(f"{call} was ended by {type(error).__name__}")
        if isinstance(error, KeyboardInterrupt):
            self.diagnose(self, error)

    def give_up(self, str call, error: BaseException) -> BaseException:
        """Marks it as cut short, and returns the error to raise, which names a stall's cause."""
        self.mark_cut_short(call, error)
        return self.diagnose(self, error)

    def set_timeout(self, double seconds) -> None:
        self.timeout = seconds
        if not self.closed:
            _nccl.limit_host_waits(self.pointer, seconds)

    def mark_stopped(self, str how, bint revoked=False) -> None:
        """Its work was cut short on purpose, so all that is left for `close` is to abort."""
        if not self.closed:
            self.failure, self.suspended = how, False
            self.revoked |= revoked
            self.refusal = Error, f"the communicator's work was stopped by {how}; close it"
            self.history.set_state(LEFT)

    def mark_mismatched(self, make_error: Callable[[str], Exception], str text) -> None:
        """The ranks have made different calls. This also ends a wait that another thread is in."""
        if not self.closed:
            self.failure, self.suspended, self.refusal = text, False, (make_error, text)
            self.history.set_state(LEFT)
            if self.owned:
                _nccl.stop_host_waits(self.pointer)

    def mark_suspended(self, bint suspended) -> None:
        if self.refusal is None or self.suspended:
            self.suspended = suspended
            self.refusal = (Error, "the communicator is suspended; call resume()")
            if not suspended:
                self.refusal = None

    def shares_resources(self) -> bool:
        return any([other.lock is self.lock and other is not self for other in open_handles()])

    def mark_failed(self, error: BaseException) -> None:
        if (self.refusal is None or self.suspended) and isinstance(error, NcclError):
            self.failure, self.suspended = str(error), False
            self.refusal = partial(NcclError, error.code), (
                f"the communicator failed earlier ({error}); {advice_after(error)}"
            )
            self._linger()
            self.history.set_state(LEFT)

    def is_closed(self) -> bool:
        if self.is_alive is not None and not self.is_alive():
            self.mark_closed("was destroyed by the library that owns it")
        return self.closed

    cpdef int require_open(self, str caller) except -1:
        if self.is_alive is not None and (answer := self.is_alive()) is not True:
            if not self.is_closed() and isinstance(answer, str):
                raise Error(f"{caller}: {answer}")
        if self.refusal is not None:
            make_error, reason = self.refusal
            raise make_error(f"{caller}: {reason}")
        return 0

    cpdef int acquire(self, str caller, object deadline) except -1:
        """Takes the lock of an open handle."""
        self.require_open(caller)
        if self.lock.try_acquire():
            return 0
        deadline = deadline or Deadline(caller, self.timeout)
        self.lock.acquire(partial(self._keep_waiting, deadline, self.require_open))
        try:
            return self.require_open(caller)
        except BaseException:
            self.lock.release()
            raise

    def turn(self, deadline: Deadline, bint any_state=False) -> Turn:
        """With `any_state`, the handle may have failed or be suspended, but is not closed."""
        cdef Turn turn = Turn.__new__(Turn)
        turn.handle, turn.deadline, turn.any_state = self, deadline, any_state
        return turn

    def _acquire_in_any_state(self, deadline):
        self.require_unclosed(deadline.caller)
        self.lock.acquire(partial(self._keep_waiting, deadline, self.require_unclosed))
        try:
            self.require_unclosed(deadline.caller)
        except BaseException:
            self.lock.release()
            raise

    def require_unclosed(self, str caller) -> None:
        if self.is_closed():
            self.require_open(caller)

    def _keep_waiting(self, deadline, require):
        require(deadline.caller)
        deadline.check("another thread's call on this communicator")

    cdef int check_result(self, int result, str caller) except -1:
        """Raises for a call that failed, and remembers if NCCL will not recover. Needs the lock."""
        if result == IN_PROGRESS:
            self.nonblocking = True  # the environment, or another library, may have made it so
            return 0
        try:
            return check(result, caller)
        except NcclError as error:
            self.require_open(caller)  # another thread's abort is the better explanation
            if async_state(self.pointer) == SUCCESS:
                if lost_a_peer(error):
                    raise self.give_up(caller, error) from None
                self.history.retract()
                self.known_calls.clear()  # the call may have failed before it connected
                if self.referee is not None and error.code == _nccl.INVALID_USAGE:
                    raise self.referee.explain(error) or error from None
                raise
            self.mark_failed(error)
            raise self.diagnose(self, error) from None
        except BaseException as error:
            raise self.give_up(caller, error) from error.__cause__

    cpdef int settle(self, str caller) except -1:
        """Waits until NCCL has put the last call on its stream. Needs the lock."""
        cdef int state = async_state(self.pointer)
        if state == IN_PROGRESS:
            self.nonblocking = True
            try:
                deadline = Deadline(caller, self.timeout)
                while state == IN_PROGRESS:
                    deadline.pause("the other ranks to make the same call")
                    self.require_open(caller)
                    state = async_state(self.pointer)
            except BaseException as error:
                raise self.give_up(caller, error) from error.__cause__
        return self.check_result(state, caller) if state != SUCCESS else 0

    def poll_error(self) -> int:
        """NCCL's asynchronous error, or 0. It never waits for the lock."""
        if self.refusal is not None or not self.lock.try_acquire():
            return 0
        cdef int state = async_state(self.pointer)
        self.lock.release()
        return 0 if state == IN_PROGRESS else state

    def synchronize(self, deadline: Deadline) -> None:
        """Waits for all issued work. The lock is free between polls, for other threads' calls."""
        try:
            self._synchronize(deadline)
        except KeyboardInterrupt as error:
            self.diagnose(self, error)
            raise

    def _synchronize(self, deadline):
        cdef int state
        cdef str caller = deadline.caller
        milestone = number = None
        while True:
            self.acquire(caller, deadline)
            try:
                state = async_state(self.pointer)
                self.check_result(state, caller)
                if state == SUCCESS:
                    if milestone is None:
                        number, milestone = self.history.returned, self.work.seal()
                    if self.work.is_done(milestone):
                        self.history.finish_up_to(number)
                        return
            finally:
                self.lock.release()
            try:
                # NCCL reports nothing when a peer on this machine dies, so only a deadline helps.
                deadline.pause("issued work")
            except TimeoutError as error:
                self._linger()
                self.history.set_state(TIMED_OUT)
                self.mark_stalled(f"{caller} timed out")
                raise self.diagnose(self, error) from None


@cython.final
cdef class Turn:
    """Holds a handle's lock for a `with` block. Python could be interrupted before a `try`."""

    cdef Handle handle
    cdef object deadline
    cdef bint any_state, holds

    def __enter__(self) -> Self:
        if self.any_state:
            self.handle._acquire_in_any_state(self.deadline)
        else:
            self.handle.acquire(self.deadline.caller, self.deadline)
        self.holds = True
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if self.holds:
            self.holds = False
            self.handle.lock.release()

    def take_over(self) -> bool:
        """For a helper thread, which must then release the lock. False once the block has ended."""
        if not self.holds:
            return False
        self.holds = False
        self.handle.lock.disown()
        return True
