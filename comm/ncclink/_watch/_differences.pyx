"""Finds the first call on which two ranks' ledgers differ, and describes it.

Whatever a correct program could have caused ends the comparison of that lane, and is no difference.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from .._bindings._call cimport (
    BACKWARD,
    FORWARD,
    HASHED_SHAPE,
    OP_ALL_TO_ALL,
    OP_GATHER,
    OP_RECV,
    OP_SEND,
    OPERATIONS,
    RECOMPUTED,
    TAGGED,
    WIDTH_BITS,
    ncclNumOps,
    ncclNumTypes,
)
from .._handle._ledger cimport (
    BUSY,
    LEDGER_LENGTH,
    MARKS,
    NO_REDUCTION,
    OPTIONAL_FACTS,
    Excerpt,
    Facts,
    Fingerprint,
    add_facts,
    is_made_of_transfers,
    is_transfer,
    scramble,
)

from collections.abc import Mapping
from typing import Final, NamedTuple

from .._bindings._tables import BY_CODE, REDUCTIONS, TYPE_NAMES, TYPE_SIZES
from .._config._call_use import describe_mark

FACTS_BYTES: Final[int] = sizeof(Facts)
cdef dict PASSES = {FORWARD: "a forward", BACKWARD: "a backward", RECOMPUTED: "a recomputed"}
cdef enum:
    COLLECTIVES = -1  # in place of OP_SEND or OP_RECV, for the third kind of lane


# ---- Single calls ----

cdef bint is_sound(const Facts* call) noexcept:
    """Facts come from other ranks, and their codes are places in tables."""
    return (
        call.operation < OPERATIONS and call.part_of <= OPERATIONS and call.type < ncclNumTypes
        and (call.op < ncclNumOps or call.op == NO_REDUCTION) and call.is_uneven <= 1
    )


cdef bint calls_differ(const Facts* first, const Facts* second) noexcept:
    cdef Fingerprint a, b
    memset(&a, 0, sizeof(a))
    memset(&b, 0, sizeof(b))
    add_facts(&a, first, 1)
    add_facts(&b, second, 1)
    for fact in range(OPTIONAL_FACTS):
        if a.known[fact] and b.known[fact] and a.values[fact] != b.values[fact]:
            return True
    return a.calls != b.calls


cdef str show_shape(uint64_t packed):
    if packed & HASHED_SHAPE:
        return f"#{packed & 0xFFFFFFFF:08x}"
    lengths = []
    while packed:
        width, packed = packed % (1 << WIDTH_BITS), packed >> WIDTH_BITS
        lengths.append(packed % (<uint64_t>1 << width))
        packed >>= width
    return str(tuple(reversed(lengths)))


cdef str show(const Facts* call):
    row = BY_CODE[call.operation]
    count = f"count={call.bytes // TYPE_SIZES[call.type]}"
    name, facts = row.name, [count, f"type={TYPE_NAMES[call.type]}"]
    ranks = [f"{each}={call.peer}" for each in row.ranks]
    if call.part_of:
        way = {OP_SEND: "to", OP_RECV: "from"}.get(call.operation, "for")
        name, ranks = BY_CODE[call.part_of - 1].name, []
        facts[0] = f"sizes=…, {count} {way} rank {call.peer}"
    elif call.is_uneven:
        facts = [f"sizes=…, {count} in a row", facts[1]] if call.bytes else ["…"]
    elif name == "barrier":
        facts = []
    if call.op != NO_REDUCTION:
        facts.append(f"op={REDUCTIONS[call.op]}")
    facts += ranks + [f"tag={<int>call.detail}"] * (call.label == TAGGED)
    if call.config:
        facts.append(f"config={describe_mark(call.config)}")
    if call.shape:
        facts.append(f"shape={show_shape(call.shape)}")
    role = f"{PASSES[call.label]} op" if call.label in PASSES else ""
    if call.label == BACKWARD and call.detail:
        role = f"the backward of {'transfer' if is_transfer(call.operation) else 'collective'} "
        role += str(call.detail)
    return f"{name}({', '.join(facts)})" + (f", as {role}" if role else "")


cdef Facts read_facts(bytes data) except *:
    cdef Facts call
    if len(data) == sizeof(Facts):
        memcpy(&call, <char*>data, sizeof(Facts))
        if is_sound(&call):
            return call
    raise ValueError("not the facts of a call")


def differ(bytes first not None, bytes second not None) -> bool:
    """For the facts of two calls that NCCL would pair."""
    cdef Facts a = read_facts(first), b = read_facts(second)
    if is_transfer(a.operation) and a.operation == b.operation:
        return True
    return a.is_uneven != b.is_uneven or calls_differ(&a, &b)


def describe(bytes facts not None) -> str:
    cdef Facts call = read_facts(facts)
    return show(&call)


def by_ranks(texts: Mapping[int, str], verb: str = "called") -> list[str]:
    """One line for each text, with the ranks that have it."""
    ranks = {}
    for rank, text in sorted(texts.items()):
        ranks.setdefault(text, []).append(str(rank))
    return [
        f"{'ranks' if len(who) > 1 else 'rank'} {', '.join(who)} {verb} {text}"
        for text, who in ranks.items()
    ]


# ---- Lanes ----

cdef struct Side:  # one rank's end of a lane
    const Excerpt* excerpt
    int rank
    Fingerprint sums
    uint64_t last  # the turn that it has reached
    uint64_t oldest  # the turn to which it can be wound back
    const Facts* calls[LEDGER_LENGTH]  # from the last one backwards


cdef void open_side(Side* side, const Excerpt* excerpt, int rank, int peer, int lane) noexcept:
    cdef const Facts* call
    side.excerpt, side.rank, side.sums = excerpt, rank, excerpt.collectives
    if lane != COLLECTIVES:
        side.sums = excerpt.sent if lane == OP_SEND else excerpt.received
    side.last = side.oldest = side.sums.turn
    memset(side.calls, 0, sizeof(side.calls))
    for slot in range(LEDGER_LENGTH):
        call = &excerpt.latest[slot]
        if call.number == BUSY or not call.turn or not is_sound(call):
            continue
        if call.operation == lane and call.peer == peer or (
            lane == COLLECTIVES and not is_transfer(call.operation)
        ):
            if side.last - call.turn < LEDGER_LENGTH:  # a later call wraps round, and fails this
                side.calls[side.last - call.turn] = call
    while side.last - side.oldest < LEDGER_LENGTH and side.calls[side.last - side.oldest] != NULL:
        side.oldest -= 1


cdef void wind_back(Side* side, uint64_t turn) noexcept:
    while side.sums.turn > turn:
        add_facts(&side.sums, side.calls[side.last - side.sums.turn], -scramble(side.sums.turn))
        side.sums.turn -= 1


cdef bint go_to_shared_mark(Side* a, Side* b) noexcept:
    cdef uint64_t best = 0, turn
    for slot in range(MARKS):
        turn = a.excerpt.marks[slot].turn
        if best < turn != BUSY and turn == b.excerpt.marks[slot].turn:
            best, a.sums, b.sums = turn, a.excerpt.marks[slot], b.excerpt.marks[slot]
    return best != 0


cdef bint may_be_spelled_out(const Facts* whole, const Side* side, const Facts* instead) noexcept:
    """Whether a rank may have answered `whole` with its transfers just before `instead`."""
    cdef const Facts* call
    cdef int way = OP_SEND if whole.operation == OP_GATHER else OP_RECV
    cdef uint64_t number = instead.number - 1
    cdef bint needs_all = whole.operation == OP_ALL_TO_ALL or side.rank == whole.peer
    while number and is_made_of_transfers(whole.operation):
        call = &side.excerpt.latest[number % LEDGER_LENGTH]
        if call.number != number:
            return True  # the rest are lost
        if not is_transfer(call.operation):
            break
        if (
            (whole.is_uneven or call.bytes == whole.bytes)
            and (not call.part_of or call.part_of == 1 + whole.operation and not whole.is_uneven)
            and (needs_all or call.operation == way and call.peer == whole.peer)
        ):
            return True
        number -= 1
    return False


@cython.final
cdef class Lane:
    """What is known of one lane between this rank and another."""

    cdef uint64_t compared  # up to this turn
    cdef bint is_excused
    # By how much the sums of each optional fact differed last time. A fact that only one rank knew
    # changes both for good, so afterwards only a further change can tell anything.
    cdef uint64_t known[OPTIONAL_FACTS]
    cdef uint64_t values[OPTIONAL_FACTS]
    cdef bint lacks_facts

    cdef bint sums_differ(self, const Fingerprint* a, const Fingerprint* b) noexcept:
        cdef uint64_t known, values
        if a.calls != b.calls:
            return True
        for fact in range(OPTIONAL_FACTS):
            known, values = a.known[fact] - b.known[fact], a.values[fact] - b.values[fact]
            if known == self.known[fact] and values != self.values[fact]:
                return True
            self.lacks_facts |= known != 0
            self.known[fact], self.values[fact] = known, values
        return False

    cdef tuple compare(self, Side* own, Side* other, int lane):
        """None, or this rank's number for the first call that differs, its turn, and the two calls.
        Those are None if they are lost, and the turn is then the latest at which it can have been.
        """
        cdef uint64_t start = max(own.oldest, other.oldest), end = min(own.last, other.last), turn
        cdef const Facts* ours
        cdef const Facts* theirs
        if self.is_excused or other.last == BUSY or end <= self.compared:
            return None
        if start <= end:
            wind_back(own, start)
            wind_back(other, start)
        elif lane == COLLECTIVES and go_to_shared_mark(own, other):
            start = end = own.sums.turn
        else:
            return None
        if own.sums.unseen != other.sums.unseen:
            return self.excuse()
        if self.sums_differ(&own.sums, &other.sums):
            if own.sums.made_of_transfers != other.sums.made_of_transfers:
                if own.excerpt.standing.has_transfers or other.excerpt.standing.has_transfers:
                    return self.excuse()
            return 0, start, None
        for turn in range(start + 1, end + 1):
            ours, theirs = own.calls[own.last - turn], other.calls[other.last - turn]
            if ours.unseen != theirs.unseen:
                return self.excuse()
            if calls_differ(ours, theirs):
                if may_be_spelled_out(ours, other, theirs) or may_be_spelled_out(theirs, own, ours):
                    return self.excuse()
                return ours.number, turn, {own.rank: show(ours), other.rank: show(theirs)}
            add_facts(&own.sums, ours, scramble(turn))
            add_facts(&other.sums, theirs, scramble(turn))
        self.sums_differ(&own.sums, &other.sums)
        self.compared = max(self.compared, end)
        return None

    cdef tuple excuse(self):
        self.is_excused = self.lacks_facts = True
        self.compared = BUSY // 2
        return None


class Standing(NamedTuple):
    """Where a rank stands. `shared/ledger.h` has the details."""

    era: int
    arrived: int
    settled: int
    has_ended: bool
    has_left: bool


def read_standing(bytes excerpt not None) -> Standing | None:
    cdef const Excerpt* it = <const Excerpt*><const char*>excerpt
    if len(excerpt) != sizeof(Excerpt):
        return None
    return Standing(
        it.standing.era, it.standing.arrived, it.standing.settled, bool(it.standing.has_ended),
        bool(it.has_left),
    )


@cython.final
cdef class Comparison:
    """Of this rank with one other, for as long as they share the communicator."""

    cdef int rank, peer
    cdef Lane common, outward, inward

    def __init__(self, int rank, int peer) -> None:
        self.rank, self.peer = rank, peer
        self.common, self.outward, self.inward = Lane(), Lane(), Lane()

    @property
    def collectives(self) -> int:
        """How many need no more comparing."""
        return self.common.compared

    @property
    def transfers(self) -> int:
        """The same, for sends and receives together."""
        return self.outward.compared + self.inward.compared

    @property
    def is_partial(self) -> bool:
        """Whether some facts of their collectives were known to only one of the two."""
        return self.common.lacks_facts

    def find_difference(self, bytes own not None, bytes theirs not None) -> str | None:
        """Takes the two ranks' excerpts for each other."""
        cdef Side a, b
        cdef int rank = self.rank, peer = self.peer
        cdef Lane lane
        if len(own) != sizeof(Excerpt) or len(theirs) != sizeof(Excerpt):
            raise ValueError("not an excerpt")
        found = []
        for lane, kind, mirrored, unit, route in (
            (self.common, COLLECTIVES, COLLECTIVES, "collective", ""),
            (self.outward, OP_SEND, OP_RECV, "transfer", f" from rank {rank} to rank {peer}"),
            (self.inward, OP_RECV, OP_SEND, "transfer", f" from rank {peer} to rank {rank}"),
        ):
            open_side(&a, <const Excerpt*><const char*>own, rank, peer, kind)
            open_side(&b, <const Excerpt*><const char*>theirs, peer, rank, mirrored)
            if (difference := lane.compare(&a, &b, kind)) is not None:
                number, turn, calls = difference
                found.append((number, self.explain(unit, route, turn, calls)))
        return min(found)[1] if found else None

    cdef str explain(self, str unit, str route, turn, dict calls):
        wrong = "and results since then are wrong"
        if calls is not None:
            lines = "".join([f"\n  {line}" for line in by_ranks(calls)])
            return f"the ranks disagree on {unit} {turn}{route}, {wrong}:{lines}"
        low, high = sorted((self.rank, self.peer))
        return (
            f"the ranks disagree on one of the first {turn} {unit}s"
            f"{route or f' of rank {low} and rank {high}'}, {wrong}; their histories no longer "
            "hold that call, so set NCCLINK_CHECK=1 to find it"
        )
