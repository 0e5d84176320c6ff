"""One rank's latest calls, in plain memory, so that a thread without the GIL can report them."""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from .._bindings._call cimport OPERATIONS

from typing import Final

from .._bindings._tables import BY_CODE, REDUCTIONS, TYPE_NAMES, TYPE_SIZES
from ._records import PastCall, Recorded, Report

# The calls that move no data but need every rank. Ranks send each other a name's place.
STEPS: Final[tuple[str, ...]] = ("split", "grow", "suspend", "resume", "register_window")


cdef size_t longest_report(int size) noexcept nogil:
    return sizeof(Summary) + LENGTH * sizeof(Entry) + size * sizeof(Pair)


cdef size_t write_report(const Log* log, char* report) noexcept nogil:
    """A summary, the peers that have had a transfer, and the entries. Returns its length."""
    cdef Summary* summary = <Summary*>report
    cdef Pair* pair = <Pair*>(summary + 1)
    summary[0] = log.summary
    for peer in range(log.size):
        if log.pairs[peer].sent or log.pairs[peer].received:
            pair[0] = Pair(peer, log.pairs[peer].sent, log.pairs[peer].received)
            pair += 1
            summary.pairs += 1
    cdef size_t used = min(summary.number, <uint64_t>LENGTH) * sizeof(Entry)
    memcpy(pair, log.entries, used)
    return <char*>pair - report + used


def report_limit(int size) -> int:
    return longest_report(size)


def read_report(bytes data not None, int size) -> Report | None:
    """None if `data` is no report of a communicator of `size` ranks."""
    cdef const Summary* summary = <const Summary*><const char*>data
    if <size_t>len(data) < sizeof(Summary):
        return None
    if not (0 <= summary.rank < size and 0 <= summary.pairs <= size):
        return None
    cdef const Pair* pairs = <const Pair*>(summary + 1)
    cdef const Entry* entries = <const Entry*>(pairs + summary.pairs)
    cdef size_t used = min(summary.number, <uint64_t>LENGTH)
    if <const char*>(entries + used) - <const char*>summary != len(data):
        return None
    try:
        calls = [
            read_entry(&entries[i]) for i in range(used) if 0 < entries[i].number <= summary.number
        ]
    except IndexError:
        return None
    return Report(
        summary.rank, summary.state, bool(summary.has_gaps), summary.collectives, summary.finished,
        {pairs[i].peer: pairs[i].sent for i in range(summary.pairs)},
        {pairs[i].peer: pairs[i].received for i in range(summary.pairs)},
        sorted(calls),
    )


cdef object read_entry(const Entry* entry):
    cdef int code = entry.operation
    if code >= OPERATIONS or not (BY_CODE[code].has_input or BY_CODE[code].has_output):
        name = STEPS[code - OPERATIONS] if code >= OPERATIONS else BY_CODE[code].name
        return Recorded(PastCall(entry.number, name, 0, None, None), entry.turn, 0, None)
    row = BY_CODE[code]
    call = PastCall(
        entry.number, row.name, entry.count, TYPE_NAMES[entry.type],
        entry.peer if row.ranks else None,
    )
    op = REDUCTIONS[entry.op] if entry.op < len(REDUCTIONS) else "premul_sum"
    size = entry.count * TYPE_SIZES[entry.type]
    return Recorded(call, entry.turn, size, op if row.reduces else None)


@cython.no_gc  # a collection must not free the ledger while the server reads it
@cython.final
cdef class History:
    """A call is noted just before NCCL gets it, under the handle's lock."""

    def __cinit__(self, int size, int rank) -> None:
        self.log.size, self.log.summary.rank = size, rank
        self.log.pairs = <Pair*>calloc(size, sizeof(Pair))
        if self.log.pairs == NULL:
            raise MemoryError
        self.ledger = self.own_ledger = Ledger(size, rank)
        self.log.book = &self.own_ledger.book

    def __dealloc__(self) -> None:
        free(self.log.pairs)

    @property
    def number(self) -> int:
        return self.log.summary.number

    @property
    def finished(self) -> int:
        return self.log.summary.finished

    @property
    def state(self) -> int:
        return self.log.summary.state

    def set_state(self, int state) -> None:
        """A stall explains why a rank left, so nothing replaces it."""
        if state != LEFT or self.log.summary.state == ACTIVE:
            self.log.summary.state = state

    def finish_up_to(self, uint64_t number) -> None:
        self.log.summary.finished = max(self.log.summary.finished, number)

    def reopen_latest(self) -> None:
        """For a call that has finished, but goes on in muted ones."""
        self.log.summary.finished = min(self.log.summary.finished, self.log.summary.number - 1)

    cpdef void note_gap(self) noexcept:
        self.log.summary.has_gaps = self.ledger.book.standing.has_ended = True

    cpdef void set_muted(self, bint is_muted) noexcept:
        """For calls of our own that the user's calls lead to, on every rank alike."""
        self.ledger.book.muted += is_muted - self.is_muted
        self.is_muted = is_muted

    def begin_step(self, str name) -> None:
        cdef Call nothing
        memset(&nothing, 0, sizeof(Call))
        self.add(OPERATIONS + STEPS.index(name), &nothing, 0)

    def end_step(self) -> None:
        self.end(True)

    cdef void remove(self, int operation, int peer) noexcept:
        if operation == OP_SEND:
            self.log.pairs[peer].sent -= 1
        elif operation == OP_RECV:
            self.log.pairs[peer].received -= 1
        else:
            self.log.summary.collectives -= 1
        self.log.summary.number -= 1
        self.log.entries[self.log.summary.number % LENGTH].number = 0

    cdef void withdraw(self, const Call* call) noexcept:
        """Undoes `begin`. The latest calls can go in any order, if all of them do."""
        if call.operation == OP_SEND_RECV:
            self.remove(OP_SEND, call.root)
            self.remove(OP_RECV, call.source)
        else:
            self.remove(call.operation, call.root)

    cpdef void retract(self) noexcept:
        """Forgets the calls that have begun, which NCCL will not run."""
        cdef Summary* summary = &self.log.summary
        cdef Entry* entry
        self.ledger.book.standing.has_ended = True  # a peer may have got a part of them
        while summary.number > self.returned and not self.is_muted:
            entry = &self.log.entries[(summary.number - 1) % LENGTH]
            if entry.number != summary.number:  # there were more than the history holds
                self.returned, summary.has_gaps = summary.number, True
                return
            self.remove(entry.operation, entry.peer)

    def report(self) -> bytes:
        room = bytearray(longest_report(self.log.size))
        return bytes(room[:write_report(&self.log, room)])
