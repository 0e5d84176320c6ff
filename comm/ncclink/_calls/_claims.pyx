"""The memory that calls use: within one, and among a group's, which all run at its end."""

cimport cython

from .._arrays._kind cimport Resizable
from .._bindings._call cimport (
    EACH,
    OF_INPUT,
    OF_OUTPUT,
    OP_BROADCAST,
    Row,
    block_bytes,
    buffer_bytes,
    collectives,
    reads_input,
    result_grows,
    result_shrinks,
    writes_output,
)

from bisect import bisect_left, bisect_right


class OverlapError(ValueError):
    """Without the refused call the others would be half an exchange, so the group drops them."""


cdef size_t start_of_part(const Call* call, int rank) noexcept:
    cdef size_t rows = 0
    for earlier in range(rank):
        rows += 1 if call.sizes == NULL else call.sizes[earlier]
    return rows * block_bytes(call)


cdef int check_overlap(str caller, const Call* call, int size, int rank) except -1:
    """For a call that both reads and writes on this rank."""
    cdef const Row* row = &collectives[<int>call.operation]
    cdef size_t sent = buffer_bytes(call, OF_INPUT, size, rank)
    cdef size_t received = buffer_bytes(call, OF_OUTPUT, size, rank)
    if not (sent and received and -<ssize_t>sent < call.send - call.recv < <ssize_t>received):
        return 0
    if row.input == EACH and row.output == EACH:
        cure = "it cannot work in place, so pass separate arrays"
    elif result_grows(row):
        if call.send == call.recv + start_of_part(call, rank):
            return 0
        cure = f"pass separate arrays, or make x exactly part {rank} of out"
    elif result_shrinks(row):
        if call.recv == call.send + start_of_part(call, rank):
            return 0
        cure = f"pass separate arrays, or make out exactly part {rank} of x"
    else:
        if call.send == call.recv:
            return 0
        cure = "pass separate arrays, or the same one"
    raise ValueError(
        f"{caller}: x and out overlap (out starts {call.recv - call.send} bytes from x); {cure}"
    )


cdef bint touches(list bounds, size_t start, size_t length) except -1:
    cdef Py_ssize_t place = bisect_right(bounds, start) if bounds and length else 0
    return length and (place % 2 or (place < len(bounds) and bounds[place] < start + length))


cdef int enter_range(list bounds, size_t start, size_t length) except -1:
    cdef Py_ssize_t first, last
    if length:
        first, last = bisect_left(bounds, start), bisect_right(bounds, start + length)
        bounds[first:last] = [start, start + length][first % 2:2 - last % 2]
    return 0


@cython.final
cdef class Claims:
    def __cinit__(self) -> None:
        self.read, self.written = [], []

    cdef int add(
        self, str caller, size_t source, size_t reads, size_t target, size_t writes
    ) except -1:
        if (
            touches(self.written, source, reads)
            or touches(self.written, target, writes)
            or touches(self.read, target, writes)
        ):
            raise OverlapError(
                f"{caller}: its memory overlaps that of another call in this group, and one of "
                "them writes it while both run; pass separate arrays, or use two groups"
            )
        enter_range(self.read, source, reads)
        return enter_range(self.written, target, writes)

    cdef int add_call(self, str caller, const Call* call, int size, int rank) except -1:
        cdef const Row* row = &collectives[<int>call.operation]
        cdef bint is_root = call.root == rank
        cdef size_t reads = buffer_bytes(call, OF_INPUT, size, rank)
        cdef size_t writes = buffer_bytes(call, OF_OUTPUT, size, rank)
        if call.operation == OP_BROADCAST and is_root and call.send == call.recv:
            writes = 0
        return self.add(
            caller, <size_t>call.send, reads * reads_input(row, is_root),
            <size_t>call.recv, writes * writes_output(row, is_root),
        )


cdef Anchors anchors_of(x, out):
    """None unless the owner of some memory can move it while we hold it, as `resize_` does."""
    owners = (*x, out) if type(x) is tuple else (x, out)  # a tuple has a factor too
    places = [(each, *each.place()) for each in owners if isinstance(each, Resizable)]
    if not places:
        return None
    cdef Anchors anchors = Anchors.__new__(Anchors)
    anchors.places = places
    return anchors


@cython.final
cdef class Anchors:
    cdef bint have_moved(self) except -1:
        return any([owner.place() != (start, size) for owner, start, size in self.places])

    cdef int follow(self, str caller, Call* call) except -1:
        """Points `call` at where its values are now."""
        cdef size_t send = <size_t>call.send, recv = <size_t>call.recv
        cdef size_t start, size, new_start, new_size
        for index, (owner, start, size) in enumerate(self.places):
            new_start, new_size = owner.place()
            if new_size < size:
                raise ValueError(
                    f"{caller}: an array's storage was shrunk before the group ended, so the group "
                    "was dropped; resize it after the group"
                )
            if start <= send < start + size:
                call.send = <char*>(send - start + new_start)
            if start <= recv < start + size:
                call.recv = <char*>(recv - start + new_start)
            self.places[index] = owner, new_start, new_size
        return 0
