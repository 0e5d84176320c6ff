"""The kinds of call that a handle has made, and for which NCCL has therefore connected its ranks.

NCCL connects two ranks at their first transfer, and all ranks at the first use of each algorithm.
It picks the algorithm by the collective, type, reduction and size, and does not tell which. So each
combination of those is a kind of its own, with sizes rounded to a power of two.
"""

cimport cython
from libc.string cimport memset


@cython.final
cdef class KnownCalls:
    def __cinit__(self) -> None:
        self.kinds = set()

    cdef bint add_kind(self, uint64_t kind) except -1:
        cdef bint is_new = kind not in self.kinds
        self.kinds.add(kind)
        self.recent[kind % RECENT] = kind
        return is_new

    cdef int clear(self) except -1:
        self.kinds.clear()
        memset(self.recent, 0, sizeof(self.recent))
        return 0
