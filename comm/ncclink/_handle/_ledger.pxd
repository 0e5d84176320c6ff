cimport cython
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t

from .._bindings._call cimport Call


cdef extern from "ledger.h" nogil:
    enum:
        LEDGER_LENGTH, MARKS, NO_REDUCTION, OPTIONAL_FACTS
    const uint64_t BUSY
    ctypedef struct Facts:
        uint64_t number, turn, bytes, shape
        uint32_t detail, config, unseen
        int32_t peer
        uint8_t operation, type, op, label, part_of, is_uneven
    ctypedef struct Fingerprint:
        uint64_t turn, calls, unseen, made_of_transfers
        uint64_t known[OPTIONAL_FACTS]
        uint64_t values[OPTIONAL_FACTS]
    ctypedef struct Standing:
        uint64_t era, arrived, settled
        uint32_t has_ended, has_transfers
    ctypedef struct Book:
        Standing standing
        int size, rank, muted
        uint64_t number, skipped
        uint32_t unseen
        Fingerprint collectives
        Fingerprint* sent
        Fingerprint* received
    ctypedef struct Excerpt:
        Standing standing
        uint64_t has_left
        Fingerprint collectives, sent, received
        Fingerprint marks[MARKS]
        Facts latest[LEDGER_LENGTH]
    uint64_t scramble(uint64_t value)
    bint is_transfer(int operation)
    bint is_made_of_transfers(int operation)
    void add_facts(Fingerprint* sums, const Facts* call, uint64_t weight)
    Facts facts_of(const Call* call, int operation, int peer)
    void enter_whole(Book* book, Facts facts)
    void enter_call(Book* book, const Call* call)
    void find_turns(const Book* book, const Call* call, uint64_t* details)
    void write_excerpt(const Book* book, int peer, bint has_left, Excerpt* excerpt)


@cython.final
cdef class Ledger:
    cdef Book book
    cdef uint64_t collectives_at_barrier, transfers_at_barrier
    cdef uint64_t word  # a barrier's host memory, which NCCL may use even after a timeout

    cdef inline void add(self, const Call* call) noexcept:
        if self.book.muted:
            self.book.skipped += 1
        else:
            enter_call(&self.book, call)

    cdef void add_whole(self, int operation, int root) noexcept
    cdef (uint64_t, uint64_t) share_and_total(self) noexcept
