"""The one way into NCCL for calls that move data."""

cimport cython
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memset

from .._bindings._call cimport (
    HAS_FLOAT8,
    ONE_PEER,
    OP_BARRIER,
    Failure,
    Operation,
    Row,
    collectives,
    dtypes,
    fit_reduction,
    issue_call,
    ncclFloat8e4m3,
    ncclNumOps,
    ncclNumTypes,
    ncclSum,
    ncclUint8,
    ncclUint64,
    reads_input,
    writes_output,
)
from .._bindings._cuda cimport PER_THREAD_STREAM, is_capturing
from .._bindings._nccl cimport SUCCESS, nccl
from .._handle._ledger cimport Facts, Ledger, facts_of
from ._claims cimport Anchors, anchors_of, check_overlap
from ._group cimport OpenGroup, current_group, open_groups
from ._sizes cimport keep_sizes
from ._streams cimport follow_partner, lead_partner, partner_keeper, read_stream
from ._tuning cimport Tuning, keep_tuning

from .._base._arguments import integer
from .._base._errors import UnsupportedError
from .._base._versions import format_version
from .._base._waiting import Deadline
from .._bindings import _newer
from ._places import place_of_call

cdef char host_scratch[8]
cdef enum:
    # A barrier's byte on a rank that will add up fingerprints next. Any other rank gives 0, so the
    # sum shows that all will, unless those that will not are a multiple of 256.
    WILLING = 157


cdef int launch(Handle handle, str caller, Call* call, x, out, bint hold) except -1:
    """`x` and `out` own the buffers. With `hold`, they are kept until the stream is done."""
    if handle.compare is not None:
        return compare_first(handle, caller, call, x, out, hold, None)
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
        try:
            if on_gpu and hold:
                handle.work.note(call.stream, x, out)
            elif on_gpu:
                handle.work.note(call.stream, None, None)
        finally:
            handle.enter_in_ledger(call)
        handle.history.end(not on_gpu)
        lead_partner(handle, call)
    finally:
        if on_gpu:
            handle.gpu.leave(previous)
        handle.lock.release()
    return 0


cdef int launch_premultiplied(
    Handle handle, str caller, Call* call, x, out, bint hold, factor
) except -1:
    """NCCL's op exists only for this call, so nobody has to destroy it."""
    if handle.compare is not None:
        return compare_first(handle, caller, call, x, out, hold, factor)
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
    cdef object x, out, factor, partner, tuning
    cdef bint hold
    cdef readonly Handle handle
    cdef Anchors anchors
    cdef readonly str caller
    cdef readonly str place  # the user's file and line
    cdef readonly bytes sizes

    def route(self) -> tuple[int, int, int]:
        """Its collective's code, its root or peer, and the source of a sendrecv."""
        return <int>self.call.operation, self.call.root, self.call.source

    def facts(self, int operation, int peer) -> bytes:
        """As a ledger has them. For a sendrecv, `operation` is one of its halves."""
        cdef Facts facts = facts_of(&self.call, operation, peer)
        facts.is_uneven = self.sizes is not None
        return (<char*>&facts)[:sizeof(Facts)]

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


cdef int compare_first(Handle handle, str caller, Call* call, x, out, bint hold, factor) except -1:
    cdef PendingCall pending = PendingCall.__new__(PendingCall)
    pending.handle, pending.caller, pending.call = handle, caller, call[0]
    pending.x, pending.out, pending.hold, pending.factor = x, out, hold, factor
    pending.sizes = keep_sizes(&pending.call, handle.size)
    pending.place, pending.anchors = place_of_call(), anchors_of(x, out)
    pending.partner, pending.tuning = partner_keeper(handle, call), keep_tuning(call)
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
    Handle handle not None, Tuning tuning, str caller, int operation, size_t send, size_t recv,
    size_t count, nccl_type: int, op: int, root: int, size_t stream,
) -> None:
    """For a library that passes addresses. What NCCL would reject is checked too, because a
    nonblocking communicator does not recover from that.
    """
    cdef Call call = empty_call(stream)
    cdef Failure failure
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
    if row.reduces and fit_reduction(row.name, &dtypes[call.type], &call.op, &failure):
        raise ValueError(failure.text.decode())
    if row.reduces and call.type >= ncclFloat8e4m3:
        check_float8_reduction(handle, caller, &call)
    if tuning is not None:
        tuning.apply(caller, &call)
    handle.has_lent_calls = True
    launch(handle, caller, &call, None, None, False)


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
    """`byte` must hold 0."""
    cdef Call call = barrier_call(<char*>byte, stream)
    launch(handle, "barrier", &call, None, None, False)
    if handle.referee is not None:
        handle.referee.pass_barrier()


def barrier(Handle handle not None, stream: object, deadline: Deadline) -> None:
    """An all-reduce of one byte, a wait for it and for all the work before it, and a comparison."""
    cdef Call call = barrier_call(host_scratch, 0)
    cdef double usual
    cdef bint agrees = False
    scratch, referee = None, handle.referee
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
    cdef bint carries = referee is not None and referee.is_among_ours and (
        scratch is not None or nccl.is_host
    )
    with handle.turn(deadline):  # so that no other thread's call sees or restores this timeout
        usual = handle.timeout
        handle.set_timeout(deadline.seconds)  # the launch can wait too
        try:
            if carries:
                agrees = add_up_fingerprints(handle, &call, scratch, deadline)
            else:
                launch(handle, "barrier", &call, None, None, False)
        finally:
            handle.set_timeout(usual)
    if not carries:
        finish_barrier(handle, deadline)
    if scratch is not None:  # after a failure NCCL may still be using it
        handle.gpu.return_scratch(scratch)
    if agrees:
        referee.pass_barrier()
    elif referee is not None:
        referee.compare_at_barrier(deadline)


cdef int finish_barrier(Handle handle, deadline) except -1:
    try:
        handle.synchronize(deadline)
    except BaseException as error:  # a second try would run one collective ahead of the peers
        handle.mark_cut_short("barrier", error)
        raise
    return 0


cdef bint add_up_fingerprints(Handle handle, Call* call, scratch, deadline) except -1:
    """Runs the barrier, and returns True if a second all-reduce shows that the ranks agree.

    That is far cheaper than asking each rank. The first must stay one byte, since a peer may answer
    it from C. The caller holds the lock, so that no other call comes between the two.
    """
    cdef Ledger ledger = handle.history.ledger
    cdef uint8_t* byte = <uint8_t*>&ledger.word
    cdef uint64_t total
    if scratch is None:
        call.send = call.recv = <char*>byte
    byte[0] = WILLING
    upload_word(handle, call, scratch)
    launch(handle, "barrier", call, None, None, False)
    try:
        download_word(handle, scratch, deadline)
        if byte[0] != <uint8_t>(WILLING * handle.size):
            return False
        ledger.word, total = ledger.share_and_total()
        call.type = ncclUint64
        upload_word(handle, call, scratch)
        handle.history.reopen_latest()  # a stall from here on is still one of the barrier
        handle.history.set_muted(True)
        try:
            launch_now(handle, "barrier", call, None, None, False)
        finally:
            handle.history.set_muted(False)
        download_word(handle, scratch, deadline)
    except BaseException as error:
        handle.mark_cut_short("barrier", error)
        raise
    return ledger.word == total


cdef int upload_word(Handle handle, Call* call, scratch) except -1:
    """On the scratch stream, which is idle: a copy from pageable memory may wait for its stream."""
    if scratch is not None:
        handle.gpu.copy(scratch[1], <size_t>&handle.history.ledger.word, 8, scratch[0])
        if call.stream != <size_t>scratch[0]:
            handle.gpu.order(scratch[0], call.stream)
    return 0


cdef int download_word(Handle handle, scratch, deadline) except -1:
    finish_barrier(handle, deadline)
    if scratch is not None:
        handle.gpu.copy(<size_t>&handle.history.ledger.word, scratch[1], 8, scratch[0])
        handle.work.note_from_any_device(scratch[0], None, None)
        finish_barrier(handle, deadline)
    return 0
