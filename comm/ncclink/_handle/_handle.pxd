from .._base._lock cimport Lock
from .._bindings._call cimport Call
from .._bindings._cuda cimport Device
from ._history cimport History
from ._issued_work cimport IssuedWork
from ._known_calls cimport KnownCalls

cdef class Handle:
    cdef object __weakref__
    cdef readonly size_t pointer
    cdef readonly int size, rank, device
    cdef readonly bint owned, closed, aborted, suspended
    cdef public bint nonblocking, revoked
    cdef public object guard  # puts a limit on a call that may wait for its peers, or None
    cdef KnownCalls known_calls
    cdef object compare  # under NCCLINK_CHECK, what launches calls once the ranks agree on them
    cdef object diagnose  # gives the error to raise in place of one that made it unusable
    cdef public object directory  # where the other ranks can be asked about a stall, or None
    cdef public object referee  # compares this rank's calls with theirs, or None
    cdef public object on_stall  # what the watchdog calls after it has logged one, or None
    cdef public object on_drop  # frees it if it is collected while open, or returns False
    cdef public bint has_lent_calls  # which may lie in a group of the other library's
    cdef public double excused_until  # a call with a longer timeout of its own may run till then
    cdef readonly History history
    cdef readonly double timeout
    cdef readonly Device gpu
    cdef readonly IssuedWork work
    cdef public Lock lock
    cdef public object is_alive
    cdef public object settings
    cdef readonly list unfinished_slots
    cdef public object origin
    cdef readonly object children
    cdef readonly set unfinished_calls
    cdef public bint in_slow_call  # the thread that has the lock may be waiting inside NCCL
    cdef public bint is_draining  # NCCL is ending its work, and will then lower its abort flag
    cdef public bint has_shared, has_suspended
    cdef public bint is_all_local  # every rank is in this process
    cdef public int stops
    cdef public object grow_id
    cdef readonly list registrations
    cdef dict owners
    cdef readonly object kept
    cdef int process
    cdef readonly object failure
    cdef readonly object refusal

    cdef inline int enter(self, str caller) except -1:
        if self.refusal is None and self.is_alive is None and self.lock.try_acquire():
            return 0
        return self.acquire(caller, None)

    cdef inline bint may_connect(self, const Call* call, size_t count, bint in_group) except -1:
        """Whether the call needs the guard. If so, the next one like it does not."""
        if self.guard is None or self.nonblocking:
            return False
        return self.known_calls.add(call, count, in_group)

    cdef inline void enter_in_ledger(self, const Call* call) noexcept:
        if self.work.was_captured:  # nobody sees a graph's replays
            self.history.ledger.book.standing.has_ended = True
        self.history.ledger.add(call)

    cpdef int require_open(self, str caller) except -1
    cpdef int acquire(self, str caller, deadline) except -1
    cdef int check_result(self, int result, str caller) except -1
    cpdef int settle(self, str caller) except -1
