cimport cython
from libc.stdint cimport int32_t, uint8_t, uint64_t

from .._bindings._call cimport OP_RECV, OP_SEND, OP_SEND_RECV, Call
from ._ledger cimport Book, Ledger

cdef enum:
    LENGTH = 256

cpdef enum:
    ACTIVE = 0
    LEFT = 1  # closed, aborted or failed for a reason of its own
    TIMED_OUT = 2
    CUT_OFF = 3  # a peer's failure ended its call

cdef struct Entry:
    uint64_t number
    uint64_t turn  # among the collectives, or among the sends to or the receives from its peer
    uint64_t count
    int32_t peer
    uint8_t operation, type, op, unused

cdef struct Summary:
    uint64_t number, collectives
    uint64_t finished  # calls up to this number are known to be done
    int32_t rank, state
    int32_t has_gaps  # code that we cannot see may have made calls too
    int32_t pairs

cdef struct Pair:
    uint64_t peer, sent, received

cdef struct Log:
    Summary summary
    Entry entries[LENGTH]
    int size
    Pair* pairs
    const Book* book

cdef size_t longest_report(int size) noexcept nogil
cdef size_t write_report(const Log* log, char* report) noexcept nogil


@cython.no_gc
@cython.final
cdef class History:
    cdef Log log
    cdef readonly uint64_t returned  # calls above this number are still inside NCCL
    cdef readonly bint is_muted
    cdef Ledger own_ledger
    cdef public Ledger ledger  # its own, unless the handle is borrowed from a torch group

    cdef inline void add(self, int operation, const Call* call, int peer) noexcept:
        cdef Summary* summary = &self.log.summary
        cdef uint64_t* turns = &summary.collectives
        if operation == OP_SEND:
            turns = &self.log.pairs[peer].sent
        elif operation == OP_RECV:
            turns = &self.log.pairs[peer].received
        cdef Entry* entry = &self.log.entries[summary.number % LENGTH]
        entry.number, entry.turn, entry.count = summary.number + 1, turns[0] + 1, call.count
        entry.peer, entry.operation, entry.type, entry.op = peer, operation, call.type, call.op
        summary.number += 1
        turns[0] += 1

    cdef inline void begin(self, const Call* call) noexcept:
        if self.is_muted:
            return
        if call.operation == OP_SEND_RECV:
            self.add(OP_SEND, call, call.root)
            self.add(OP_RECV, call, call.source)
        else:
            self.add(call.operation, call, call.root)

    cdef inline void end(self, bint is_finished) noexcept:
        if not self.is_muted:
            if is_finished and self.log.summary.finished == self.returned:
                self.log.summary.finished = self.log.summary.number
            self.returned = self.log.summary.number

    cdef void remove(self, int operation, int peer) noexcept
    cdef void withdraw(self, const Call* call) noexcept
    cpdef void set_muted(self, bint is_muted) noexcept
    cpdef void retract(self) noexcept
    cpdef void note_gap(self) noexcept
