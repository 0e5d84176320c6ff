"""The fingerprints of one rank's calls. `shared/ledger.h` says how they are kept."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from .._bindings._call cimport ncclUint8


cdef uint64_t condense(const Fingerprint* sums) noexcept:
    cdef uint64_t total = sums.calls
    for fact in range(OPTIONAL_FACTS):
        total += scramble(1 + fact) * sums.values[fact]
    return total


@cython.final
cdef class Ledger:
    """Unlike the history, it gets a call only once NCCL has accepted it, and never loses one."""

    def __cinit__(self, int size, int rank) -> None:
        self.book.size, self.book.rank, self.book.standing.era = size, rank, 1
        self.book.sent = <Fingerprint*>calloc(2 * <size_t>size, sizeof(Fingerprint))
        if self.book.sent == NULL:
            raise MemoryError
        self.book.received = self.book.sent + size

    def __dealloc__(self) -> None:
        free(self.book.sent)

    @property
    def number(self) -> int:
        """Of its entries."""
        return self.book.number

    @property
    def collectives(self) -> int:
        return self.book.collectives.turn

    @property
    def has_ended(self) -> bool:
        return bool(self.book.standing.has_ended)

    @property
    def era(self) -> int:
        return self.book.standing.era

    @property
    def arrived(self) -> int:
        return self.book.standing.arrived

    def note_gap(self) -> None:
        """It may miss a call from now on, so only those that it has already are compared."""
        self.book.standing.has_ended = True

    def set_era(self, uint64_t era) -> None:
        self.book.standing.era = era

    def set_unseen(self, uint64_t calls) -> None:
        """Later entries come after so many calls of other code, and all that were skipped."""
        self.book.unseen = <uint32_t>(calls + self.book.skipped)

    def mute(self) -> None:
        self.book.muted += 1

    def arrive(self, uint64_t stage) -> None:
        self.book.standing.arrived = stage

    def settle(self) -> None:
        self.book.standing.settled = self.book.standing.arrived

    def transfers(self) -> dict[int, int]:
        """How many it has had with each peer, if any."""
        cdef Book* book = &self.book
        return {
            peer: book.sent[peer].turn + book.received[peer].turn
            for peer in range(book.size if book.standing.has_transfers else 0)
            if book.sent[peer].turn or book.received[peer].turn
        }

    def excerpt(self, int peer) -> bytes:
        if not 0 <= peer < self.book.size:
            raise IndexError(peer)
        cdef bytes data = PyBytes_FromStringAndSize(NULL, sizeof(Excerpt))
        write_excerpt(&self.book, peer, False, <Excerpt*><char*>data)
        return data

    cdef void add_whole(self, int operation, int root) noexcept:
        """After the transfers of which the caller has made a collective."""
        cdef Call call
        memset(&call, 0, sizeof(Call))
        call.type = ncclUint8
        if not self.book.muted:
            enter_whole(&self.book, facts_of(&call, operation, root))

    cdef (uint64_t, uint64_t) share_and_total(self) noexcept:
        """A number for the calls since it was last asked, and what all ranks' numbers add up to if
        they agree. Each has then made the same collectives, and every send cancels its receive.
        """
        cdef Book* book = &self.book
        cdef uint64_t collectives = condense(&book.collectives), transfers = 0
        cdef uint64_t size = book.size, rank = book.rank, peer
        for peer in range(size if book.standing.has_transfers else 0):
            transfers += scramble(rank * size + peer) * condense(&book.sent[peer])
            transfers -= scramble(peer * size + rank) * condense(&book.received[peer])
        # Scrambled, or a rank whose count lay midway between two others would get their mean.
        cdef uint64_t common = scramble(collectives - self.collectives_at_barrier)
        cdef uint64_t share = common + transfers - self.transfers_at_barrier
        self.collectives_at_barrier, self.transfers_at_barrier = collectives, transfers
        return share, size * common
