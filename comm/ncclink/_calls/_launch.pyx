"""The one way into NCCL for calls that move data."""

cimport cython
from libc.string cimport memset

from .._bindings._call cimport (
    HAS_FLOAT8,
    ONE_PEER,
    OP_BARRIER,
    Operation,
    Row,
    collectives,
    issue_call,
    ncclFloat8e4m3,
    ncclNumOps,
    ncclNumTypes,
    ncclSum,
    ncclUint8,
    reads_input,
    writes_output,
)
from .._bindings._cuda cimport PER_THREAD_STREAM, is_capturing
from .._bindings._nccl cimport SUCCESS, nccl
from ._claims cimport Anchors, anchors_of, check_overlap
from ._group cimport OpenGroup, current_group, open_groups
from ._sizes cimport keep_sizes
from ._streams cimport follow_partner, lead_partner, partner_keeper, read_stream

from .._base._arguments import integer
from .._base._errors import UnsupportedError
from .._base._versions import format_version
from .._base._waiting import Deadline
from .._bindings import _newer

cdef char host_scratch[8]


cdef int launch(Handle handle, str caller, Call* call, x, out, bint hold, shape) except -1:
    """`x` and `out` own the buffers. With `hold`, they are kept until the stream is done.

    `shape` is for NCCLINK_CHECK, and may be None.
    """
    if handle.compare is not None:
        return compare_first(handle, caller, call, x, out, hold, shape, None)
    return launch_now(handle, caller, call, x, out, hold)


cdef inline int issue(Call* call, int size, int rank) noexcept:
    with nogil:
        return issue_call(&nccl.calls, call, size, rank)


cdef int launch_now(Handle handle, str caller, Call* call, x, out, bint hold) except -1:
    cdef OpenGroup group = current_group() if open_groups else None
    cdef int result = SUCCESS, size = handle.size, rank = handle.rank
    cdef void* previous = NULL
    cdef bint on_gpu = call.on_stream and handle.gpu is not None
    call.comm = <void*>handle.pointer
    check_stream(handle, caller, call.stream)
    handle.enter(caller)
    if on_gpu:
        previous = handle.gpu.enter()
    try:
        if handle.nonblocking or not handle.owned:
            handle.settle(caller)  # another library's call may be in progress
        if group is not None:
            return group.add(handle, caller, call, x, out, hold)
        follow_partner(handle, call)
        handle.history.begin(call)
        if handle.may_connect(call, call.count, False):
            with handle.guard([handle], caller):
                result = issue(call, size, rank)
        else:
            result = issue(call, size, rank)
        if result != SUCCESS:
            handle.check_result(result, caller)
        if handle.nonblocking:
            settle_holding(handle, caller, x, out)
        if on_gpu:
            if hold:
                handle.work.note(call.stream, x, out)
            else:
                handle.work.note(call.stream, None, None)
        handle.history.end(not on_gpu)
        lead_partner(handle, call)
    finally:
        if on_gpu:
            handle.gpu.leave(previous)
        handle.lock.release()
    return 0


cdef int launch_premultiplied(
    Handle handle, str caller, Call* call, x, out, bint hold, shape, factor
) except -1:
    """NCCL's op exists only for this call, so nobody has to destroy it."""
    if handle.compare is not None:
        return compare_first(handle, caller, call, x, out, hold, shape, factor)
    return launch_with_factor(handle, caller, call, x, out, hold, factor)


cdef int launch_with_factor(
    Handle handle, str caller, Call* call, x, out, bint hold, factor
) except -1:
    cdef OpenGroup group = current_group()
    handle.enter(caller)
    try:
        handle.settle(caller)
        call.op = _newer.create_premul_sum(caller, handle.pointer, call.type, factor.place)
        try:
            if factor.array is None:
                return launch_now(handle, caller, call, x, out, hold)
            return launch_now(handle, caller, call, (x, factor.array), out, True)
        finally:
            if group is not None and handle in group.handles:
                group.reductions.append((handle, caller, call.op))
            elif handle.refusal is None:  # otherwise NCCL may be busy, and frees it at its end
                _newer.destroy_reduction(caller, handle.pointer, call.op)
    finally:
        handle.lock.release()


@cython.final
cdef class PendingCall:
    """A call that waits for NCCLINK_CHECK's comparison."""

    cdef Call call
    cdef object x, out, factor, partner
    cdef bint hold
    cdef readonly Handle handle
    cdef Anchors anchors
    cdef readonly str caller
    cdef readonly object shape
    cdef readonly bytes sizes
    cdef readonly int tag

    def facts(self) -> tuple[int, int, int, int, int, int]:
        cdef Call* call = &self.call
        return <int>call.operation, call.count, call.type, call.op, call.root, call.source

    def announce(self) -> None:
        """Puts it in the history, where it stands for its comparison."""
        self.handle.history.begin(&self.call)

    def withdraw(self) -> None:
        self.handle.history.withdraw(&self.call)

    def launch(self) -> None:
        if self.anchors is not None:
            self.anchors.follow(self.caller, &self.call)
        if self.factor is None:
            launch_now(self.handle, self.caller, &self.call, self.x, self.out, self.hold)
        else:
            launch_with_factor(
                self.handle, self.caller, &self.call, self.x, self.out, self.hold, self.factor
            )


cdef int compare_first(
    Handle handle, str caller, Call* call, x, out, bint hold, shape, factor
) except -1:
    cdef PendingCall pending = PendingCall.__new__(PendingCall)
    pending.handle, pending.caller, pending.call = handle, caller, call[0]
    pending.x, pending.out, pending.hold, pending.factor = x, out, hold, factor
    pending.sizes = keep_sizes(&pending.call, handle.size)
    pending.shape, pending.anchors = shape, anchors_of(x, out)
    pending.partner = partner_keeper(handle, call)
    check_stream(handle, caller, call.stream)
    cdef OpenGroup group = current_group()
    if handle.gpu is not None and call.on_stream and is_capturing(call.stream):
        pending.launch()  # a comparison makes the host wait, which a capture cannot
    elif group is None:
        handle.compare([pending], False)
    else:
        handle.enter(caller)
        try:
            group.join(handle, caller)
        finally:
            handle.lock.release()
        if collectives[<int>call.operation].flow != ONE_PEER or call.root != handle.rank:
            group.claims.add_call(caller, call, handle.size, handle.rank)
        pending.tag = group.tag
        group.pending.append(pending)
    return 0


cdef int check_stream(Handle handle, str caller, size_t stream) except -1:
    if stream == PER_THREAD_STREAM and handle.nonblocking:
        raise ValueError(
            f"{caller}: stream is the per-thread default stream, but a nonblocking communicator "
            "launches from a thread of NCCL's, where that means another stream; pass a stream "
            "that you created"
        )
    return 0


def hold_until_done(Handle handle not None, size_t stream, arrays: object) -> None:
    """Keeps `arrays` until the work now on `stream` is done."""
    handle.work.note_from_any_device(stream, arrays, None)


cdef int settle_holding(Handle handle, str caller, x, out) except -1:
    try:
        return handle.settle(caller)
    except BaseException:
        handle.work.pin(x, out)  # NCCL's own thread may still get to them
        raise


cdef inline int read_index(str caller, str name, value, int highest, str cure) except -1:
    if type(value) is int and 0 <= value <= highest:
        return value
    return integer(caller, name, value, 0, highest, cure.format(highest + 1, highest))


cdef int read_rank(str caller, str name, value, int size) except -1:
    cure = "the communicator has {} ranks, so pass 0 to {}"
    return read_index(caller, name, value, size - 1, cure)


cdef int check_peer(Handle handle, str caller, int peer) except -1:
    if peer == handle.rank and current_group() is None:
        raise ValueError(
            f"{caller}: peer={peer} is this rank itself; put the send and its recv in one "
            "`with ncclink.group()` block"
        )
    return 0


cdef int check_float8_reduction(Handle handle, str caller, Call* call) except -1:
    if nccl.version < HAS_FLOAT8:
        raise UnsupportedError(
            f"{caller}: reducing float8 needs NCCL {format_version(HAS_FLOAT8)}, but "
            f"{format_version(nccl.version)} is loaded; convert to float16, or upgrade NCCL"
        )
    if handle.gpu is not None and handle.gpu.compute_major < 9 and not nccl.is_host:
        raise UnsupportedError(
            f"{caller}: reducing float8 needs a GPU of compute capability 9.0, but device "
            f"{handle.device} has {handle.gpu.compute_major}.x; convert to float16"
        )
    return 0


def launch_raw(
    Handle handle not None, str caller, int operation, size_t send, size_t recv, size_t count,
    nccl_type: int, op: int, root: int, size_t stream,
) -> None:
    """For a library that passes addresses. What NCCL would reject is checked too, because a
    nonblocking communicator does not recover from that.
    """
    cdef Call call = empty_call(stream)
    call.operation, call.count = <Operation>operation, count
    call.send, call.recv = <char*>send, <char*>recv
    cdef const Row* row = &collectives[operation]
    call.type = read_index(caller, "datatype", nccl_type, ncclNumTypes - 1, "")
    call.op = read_index(caller, "op", op, ncclNumOps - 1, "")
    call.root = read_rank(caller, "peer" if row.flow == ONE_PEER else "root", root, handle.size)
    cdef bint is_root = call.root == handle.rank
    # On a blocking communicator, the library's own group may be open, which we cannot see.
    if row.flow == ONE_PEER and handle.nonblocking:
        check_peer(handle, caller, call.root)
    cdef bint reads = reads_input(row, is_root), writes = writes_output(row, is_root)
    if count and ((reads and not send) or (writes and not recv)):
        raise ValueError(f"{caller}: a buffer is null, but count={count}; pass array.data.ptr")
    if reads and writes:
        check_overlap(caller, &call, handle.size, handle.rank)
    if row.reduces and call.type >= ncclFloat8e4m3:
        check_float8_reduction(handle, caller, &call)
    handle.has_lent_calls = True
    launch(handle, caller, &call, None, None, False, None)


cdef Call empty_call(size_t stream) noexcept:
    """One that moves nothing, and only stands for work on `stream`."""
    cdef Call call
    memset(&call, 0, sizeof(call))
    call.operation, call.stream, call.on_stream = OP_BARRIER, stream, True
    return call


cdef Call barrier_call(char* byte, size_t stream) noexcept:
    cdef Call call = empty_call(stream)
    call.count, call.type, call.op, call.send, call.recv = 1, ncclUint8, ncclSum, byte, byte
    call.on_stream = not nccl.is_host
    return call


def start_barrier(Handle handle not None, size_t byte, size_t stream) -> None:
    cdef Call call = barrier_call(<char*>byte, stream)
    launch(handle, "barrier", &call, None, None, False, None)


def barrier(Handle handle not None, stream: object, deadline: Deadline) -> None:
    """An all-reduce of one byte, and a wait for it and for all the work before it."""
    cdef Call call = barrier_call(host_scratch, 0)
    cdef double usual
    scratch = None
    handle.work.seal()  # a capture can forbid the wait, and must do so before the peers see a call
    if call.on_stream and handle.gpu is not None:
        scratch = handle.gpu.take_scratch()
        call.stream, call.send = scratch[0], <char*><size_t>scratch[1]
    if stream is not None:
        read_stream("barrier", stream, handle.device, &call.stream)
        if handle.gpu is not None and is_capturing(call.stream):
            if scratch is not None:
                handle.gpu.return_scratch(scratch)
            raise UnsupportedError(
                "barrier: it blocks the host, so a CUDA graph cannot capture it; move it out"
            )
    call.recv = call.send
    with handle.turn(deadline):  # so that no other thread's call sees or restores this timeout
        usual = handle.timeout
        handle.set_timeout(deadline.seconds)  # the launch can wait too
        try:
            launch(handle, "barrier", &call, None, None, False, None)
        finally:
            handle.set_timeout(usual)
    try:
        handle.synchronize(deadline)
    except BaseException as error:  # a second try would run one collective ahead of the peers
        handle.mark_cut_short("barrier", error)
        raise
    if scratch is not None:  # after a failure NCCL may still be using it
        handle.gpu.return_scratch(scratch)
