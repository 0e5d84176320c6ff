from cpython.pythread cimport PyThread_get_thread_ident

cdef class Lock:
    cdef unsigned long owner
    cdef int depth
    cdef list waiters

    cdef inline bint try_acquire(self) noexcept:
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self.depth and self.owner != thread:
            return False
        self.owner = thread
        self.depth += 1
        return True

    cpdef int release(self) except -1
