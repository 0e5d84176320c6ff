"""The bridge to the operator library (`comm/native`), whose kernels call back for our groups."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport strncpy

from ..._arrays._dtypes cimport from_name
from ..._bindings._call cimport (
    BAD_VALUE,
    FAILURE_BYTES,
    NO_FAILURE,
    ONE_PEER,
    OP_BARRIER,
    OUT_OF_MEMORY,
    RUN_FAILED,
    UNKNOWN_NAME,
    UNLABELLED,
    Call,
    DType,
    Failure,
    FailureKind,
    Operation,
    collectives,
    ncclFloat8e4m3,
)
from ..._bindings._nccl cimport nccl
from ..._bindings._operators cimport Member, Request, Tensor, bridge
from ..._calls._group cimport current_group, open_groups
from ..._calls._launch cimport check_float8_reduction, launch
from ..._calls._streams cimport learn_stream
from ..._calls._tuning cimport Tuning
from ..._communicator cimport open_handle, tuning_of
from ..._handle._handle cimport Handle
from ..._handle._ledger cimport Ledger, enter_call, find_turns
from ._roles cimport Role, current_role

import array
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Final

from ..._base import _adapters
from ..._base._errors import ClosedError, Error, UnsupportedError
from ..._base._waiting import Deadline
from ..._calls import _launch
from ...torch import _referees
from ...torch._backend._versions import ours_behind


cdef extern from "rules.h":
    ctypedef enum Form:
        UNEVEN
    ctypedef struct Operator:
        const char* name
        Operation operation
        Form form
        int transpose
    const Operator* operators
    const int OPERATORS
    const char* caller_of(const Operator*)
    bint takes_reduction(const Operator*)
    ctypedef struct Arguments:
        int number
        Operation operation
        const char* caller
        const char* group
        const char* reduction
        int64_t size, root, source, dim
        const DType* dtype
        int64_t dimensions
        int64_t* shape
        int64_t rank
        int64_t* sizes
        int64_t lengths[2]
        bint is_skipped
    const int TOKEN_MARK "SKIP_BYTES"
    const int UNKNOWN_LENGTH
    const char* UNKNOWN_GROUP
    int check_arguments(Arguments*, const Member*, Call*, Failure*)
    int compare_sizes "check_size"(const char*, const char*, int64_t, int, Failure*)

SKIP_BYTES: Final[int] = TOKEN_MARK
cdef object per_thread = threading.local()
cdef list CALLERS = [caller_of(&operators[number]).decode() for number in range(OPERATORS)]
# By key: a weak reference to the communicator, and a function of the caller that says it is gone.
cdef dict communicators = {}
cdef dict process_groups = {}  # by key: a function of the caller that gives the open group


def list_operators() -> list[tuple[str, str, int, bool, bool, str]]:
    """Of each: its name, its caller's, its collective's code, whether it is uneven, whether it
    takes a reduction, and its transpose.
    """
    return [
        (
            operators[i].name.decode(), CALLERS[i], <int>operators[i].operation,
            operators[i].form == UNEVEN, takes_reduction(&operators[i]),
            operators[operators[i].transpose].name.decode(),
        )
        for i in range(OPERATORS)
    ]


cdef str failure_text():
    return bridge.failure().text.decode("utf-8", "replace")


cdef int bind(bytes name, Member* member) except -1:
    if bridge.bind(name, member):
        raise ValueError(f"register: {failure_text()}")
    return 0


def bind_communicator(
    str name, size_t key, Handle handle not None, reference: Callable[[], object],
    refuse: Callable[[str], object],
) -> None:
    cdef Member member = Member(
        handle.size, handle.rank, handle.device, nccl.is_host, <void*>handle.pointer, key, serve
    )
    communicators[key] = reference, refuse
    bind(name.encode(), &member)


def bind_process_group(
    str name, size_t key, int size, int rank, open_group: Callable[[str], object]
) -> None:
    cdef Member member = Member(size, rank, -1, True, NULL, key, serve)
    process_groups[key] = open_group
    bind(name.encode(), &member)


def unbind(size_t key, names: Iterable[str]) -> None:
    communicators.pop(key, None)
    process_groups.pop(key, None)
    for name in names:
        bridge.unbind(name.encode(), key)


def find(str name) -> tuple[int, int] | None:
    """The (size, rank) of the group with this name, whoever bound it, or None."""
    cdef Member member
    if bridge.find(name.encode(), &member):
        return None
    return member.size, member.rank


def fail_kernel(error: BaseException) -> None:
    """Makes the kernel that called us fail. torch can only carry the text of `error` out."""
    cdef Failure* failure = bridge.failure()
    per_thread.error = error
    failure.kind = RUN_FAILED
    text = f"{type(error).__name__}: {error}".encode("utf-8", "replace")
    text = text[: FAILURE_BYTES - 1].decode("utf-8", "ignore").encode()
    strncpy(failure.text, text, FAILURE_BYTES)


def forget_failure() -> None:
    """Before a call, so that its error is not taken for one that nobody asked about."""
    bridge.failure().kind = NO_FAILURE


def take_failure(out_of_memory: type[Exception]) -> BaseException | None:
    """The exception behind torch's own, if one of our kernels has failed."""
    cdef FailureKind kind = bridge.failure().kind
    error = per_thread.__dict__.pop("error", None)
    forget_failure()
    if kind == NO_FAILURE:
        return None
    if kind == RUN_FAILED and error is not None:
        return error
    kinds = {BAD_VALUE: ValueError, UNKNOWN_NAME: UnknownName, OUT_OF_MEMORY: out_of_memory}
    return kinds.get(kind, Error)(failure_text())


class UnknownName(Error):
    """No open group has the name."""


def unknown_name(caller: str, name: str) -> UnknownName:
    return UnknownName(UNKNOWN_GROUP.decode() % (caller, name))


cdef int raise_if(int failed, Failure* failure) except -1:
    if failed:
        raise ValueError(failure.text.decode("utf-8", "replace"))
    return 0


def check_size(str caller, str group, int64_t size, int actual) -> None:
    cdef Failure failure
    raise_if(compare_sizes(caller.encode(), group.encode(), size, actual, &failure), &failure)


def check(
    int number, str group, int64_t size, int64_t root, int64_t source, int64_t dim,
    op: str | None, str dtype, shape: Sequence[int | None], int64_t rank,
    lists: Sequence[Sequence[int]],
) -> None:
    """Applies the kernels' own rules. `op` is None for none, and so is a length that is unknown."""
    cdef Member member
    cdef Call call
    cdef Failure failure
    cdef bytes name = group.encode(), reduction = (op or "").encode("utf-8", "replace")
    lengths = array.array("q", [UNKNOWN_LENGTH if each is None else each for each in shape])
    cdef Arguments arguments = Arguments(
        number, operators[number].operation, caller_of(&operators[number]), name, NULL, size, root,
        source, dim, from_name(dtype), len(lengths), <int64_t*><size_t>lengths.buffer_info()[0],
        rank, NULL, [0, 0], False,
    )
    if lists:
        sizes = array.array("q", [*lists[0], *lists[-1], 0])  # an empty one has no address
        arguments.sizes = <int64_t*><size_t>sizes.buffer_info()[0]
        arguments.lengths = [len(lists[0]), len(lists[-1])]
    if op is not None:
        arguments.reduction = reduction
    cdef Member* known = NULL if bridge.find(name, &member) else &member
    raise_if(check_arguments(&arguments, known, &call, &failure), &failure)


@cython.final
cdef class HeldTensor:
    cdef Tensor tensor

    def __dealloc__(self) -> None:
        bridge.release(self.tensor)


cdef HeldTensor hold(Tensor tensor):
    cdef HeldTensor held = HeldTensor.__new__(HeldTensor)
    held.tensor = bridge.retain(tensor)
    return held


cdef int run_request(const Member* member, Request* request) except? -1:
    cdef str caller = CALLERS[request.number]
    cdef Role role = current_role()
    if role is not None:
        request.call.label, request.call.details = role.label, role.details
    if (found := communicators.get(member.key)) is not None:
        comm = found[0]() or found[1](caller)
        return run_on_handle(open_for(comm, caller, &request.call), caller, request)
    if (open_group := process_groups.get(member.key)) is not None:
        return run_on_group(open_group(caller), caller, member, request)
    raise ClosedError(f"{caller}: the group is closed")


cdef Handle open_for(comm, str caller, Call* call):
    """The communicator's handle. The call gets its config, which lives as long as `comm`."""
    cdef Handle handle = open_handle(comm, caller)
    cdef Tuning tuning = tuning_of(comm)
    if tuning is not None:
        tuning.apply(caller, call)
    return handle


cdef int note_turns(Ledger ledger, const Call* call) except -1:
    """For an op that has just been entered in the ledger."""
    if call.label != UNLABELLED and not ledger.book.standing.has_ended:
        find_turns(&ledger.book, call, current_role().turns)
    return 0


cdef int enter_on_torch_group(referee, Ledger ledger, const Call* call) except -1:
    if collectives[<int>call.operation].flow < ONE_PEER or referee.takes_transfers:
        enter_call(&ledger.book, call)
        note_turns(ledger, call)
    referee.after_op()
    return 0


cdef int run_on_handle(Handle handle, str caller, Request* request) except -1:
    cdef Call* call = &request.call
    if open_groups and current_group() is not None:
        raise UnsupportedError(
            f"{caller}: an op cannot run inside `with ncclink.group()`, since its result would not "
            "be ready; move it out, and use ops.sendrecv for an exchange"
        )
    if call.operation == OP_BARRIER:
        stream = call.stream if call.on_stream else None
        _launch.barrier(handle, stream, Deadline(caller, handle.timeout))
        return 0
    if collectives[<int>call.operation].reduces and call.type >= ncclFloat8e4m3:
        check_float8_reduction(handle, caller, call)
    if call.on_stream and not handle.work.knows(call.stream):
        stream = _adapters.hooks_of("torch").current_stream(handle.device)
        learn_stream(handle, call.stream, stream if stream.cuda_stream == call.stream else None)
    cdef bint was_usable = handle.refusal is None
    cdef Ledger ledger = handle.history.ledger
    cdef uint64_t skipped = ledger.book.skipped
    cdef bint is_on_torch_group = not handle.owned and handle.referee is not None
    if is_on_torch_group:
        handle.referee.before_op(caller)
    try:
        launch(handle, caller, call, None, None, False)
    except BaseException:
        if was_usable and handle.refusal is not None:  # NCCL's own thread may still get to them
            handle.work.pin(hold(request.send), hold(request.recv))
        raise
    if not is_on_torch_group:
        return note_turns(ledger, call)
    ledger.book.skipped = skipped  # its ledger skips every call, and takes only ops
    return enter_on_torch_group(handle.referee, ledger, call)


cdef int run_on_group(group, str caller, const Member* member, Request* request) except? -1:
    """It returns -1 without an exception if the thread's failure is set."""
    cdef int failed = 0
    if request.call.operation == OP_BARRIER:
        referees = _referees.all_of(group)
        for referee in referees:
            referee.require_agreement(caller)
        with nogil:
            failed = bridge.run_on_process_group(member, request)
        for referee in referees:
            if failed:
                referee.raise_if_cause(caller)
            else:
                referee.compare_at_barrier(Deadline(caller, None))
        return failed
    device_type = "cuda" if request.call.on_stream else "cpu"
    if (ours := ours_behind(group, device_type)) is not None:
        comm = ours.communicator(caller)
        return run_on_ours(open_for(comm, caller, &request.call), caller, member, request)
    if (referee := _referees.referee_of(group, device_type)) is not None:
        referee.before_op(caller)
    with nogil:
        failed = bridge.run_on_process_group(member, request)
    if referee is not None and not failed:
        referee.note_op_through_torch()
        enter_on_torch_group(referee, referee.ledger, &request.call)
    elif referee is not None:
        referee.raise_if_cause(caller)
    return failed


cdef int run_on_ours(Handle handle, str caller, const Member* member, Request* request) except? -1:
    """The ledger gets the op itself, and not the flat bytes that our backend is given."""
    cdef int failed
    cdef Ledger ledger = handle.history.ledger
    cdef uint64_t skipped
    with handle.turn(Deadline(caller, handle.timeout)):
        skipped = ledger.book.skipped
        ledger.book.muted += 1
        with nogil:
            failed = bridge.run_on_process_group(member, request)
        ledger.book.muted -= 1
        if not failed:
            ledger.add(&request.call)
            note_turns(ledger, &request.call)
        elif ledger.book.skipped != skipped:
            ledger.note_gap()
    return failed


cdef int serve_with_gil(const Member* member, Request* request) noexcept with gil:
    try:
        return run_request(member, request)
    except BaseException as error:
        fail_kernel(error)
        return -1


cdef extern from "Python.h":
    bint python_is_running "Py_IsInitialized"() nogil


cdef int serve(const Member* member, Request* request) noexcept nogil:
    if python_is_running():
        return serve_with_gil(member, request)
    strncpy(bridge.failure().text, "the group ended with Python", FAILURE_BYTES)
    return -1
