cimport cython
from libc.stdint cimport uint64_t

from .._bindings._call cimport ONE_PEER, TWO_PEERS, Call, collectives, ncclNumOps


cdef extern from *:
    int leading_zeros "__builtin_clzll"(unsigned long long) nogil

cdef enum:
    RECENT = 61  # a prime, so that every part of a kind affects its place


cdef inline uint64_t kind_of(const Call* call, size_t count, bint in_group) noexcept:
    """A number, never 0, that is equal for calls which need the same connections."""
    cdef uint64_t kind = (1 + <int>call.operation) | <uint64_t>call.root << 24
    cdef int flow = collectives[<int>call.operation].flow
    if flow == TWO_PEERS:
        return kind | <uint64_t>call.source << 44
    if flow == ONE_PEER:
        return kind
    kind |= call.type << 6 | min(call.op, <int>ncclNumOps) << 11 | leading_zeros(count | 1) << 14
    if call.tuning != NULL:  # it can change the algorithm
        kind ^= <uint64_t>call.tuning.mark << 32
    return kind | <int>in_group << 20 | <int>(call.sizes != NULL) << 21


@cython.final
cdef class KnownCalls:
    cdef set kinds
    cdef uint64_t recent[RECENT]  # spares a repeated call the search of the set

    cdef inline bint add(self, const Call* call, size_t count, bint in_group) except -1:
        """Returns whether the call is the first of its kind."""
        cdef uint64_t kind = kind_of(call, count, in_group)
        return self.recent[kind % RECENT] != kind and self.add_kind(kind)

    cdef bint add_kind(self, uint64_t kind) except -1
    cdef int clear(self) except -1
