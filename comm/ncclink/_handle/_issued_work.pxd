from .._bindings._cuda cimport LEGACY_STREAM, Device

cdef class Mark:
    cdef void* event  # NULL until it has been recorded
    cdef size_t stream
    cdef object x, out
    cdef object failure  # why it could not be recorded

cdef class IssuedWork:
    cdef Device gpu
    cdef dict keepers  # by stream
    cdef set unrecorded  # lasting streams with work that no event follows yet
    cdef size_t latest  # one of those
    cdef list held  # the arrays of that work
    cdef object named  # the latest `stream=`, so that it need not be read again
    cdef size_t named_pointer
    cdef readonly bint was_captured
    cdef public bint is_exact  # no wait may cover later work, so each call records an event
    cdef object marks
    cdef Mark newest
    cdef size_t marked, finished
    cdef dict pinned
    cdef bint is_reaping

    cdef inline bint knows(self, size_t stream) except -1:
        return stream <= LEGACY_STREAM or stream == self.latest or stream in self.keepers

    cdef int drop_all(self) except -1
    cdef int learn(self, size_t stream, keeper) except -1
    cdef int hold_for_now(self, x, out) except -1
    cdef list mark_all(self)
    cdef int record_all(self) except -1
    cdef int record_now(self, size_t stream, x, out) except -1
    cdef int note(self, size_t stream, x, out) except -1
    cdef int note_from_any_device(self, size_t stream, x, out) except -1
    cdef Mark mark(self, size_t stream, x, out)
    cdef int reap(self) except -1
    cdef int pin(self, x, out) except -1
