"""`group()`: NCCL's group, and all that must stay put until it ends.

A group gives NCCL its calls at its end, so that a refusal leaves no half of an exchange behind.
Where other code may use the handle too, they go at once, which keeps the order among all calls.
"""

cimport cython
from libc.limits cimport INT_MAX

from .._arrays._kind cimport Resizable
from .._bindings._call cimport OP_ALL_REDUCE, OP_RECV, OP_SEND, block_bytes, issue_call
from .._bindings._cuda cimport Device
from .._bindings._nccl cimport IN_PROGRESS, SUCCESS, check, load, nccl
from ._claims cimport Anchors, anchors_of
from ._sizes cimport keep_sizes
from ._streams cimport follow_partner, lead_partner, partner_keeper
from ._tuning cimport keep_tuning

import collections
import contextlib
import os
import sys
import threading

from .._base._errors import Error, is_unexplained
from .._bindings import _newer
from ._claims import OverlapError
from ._tasks import is_paused, pausing_opener

cdef int DEEPEST_GROUP = 64
cdef object per_thread = threading.local()


def _forget_after_fork():
    global per_thread, open_groups
    per_thread, open_groups = threading.local(), 0


os.register_at_fork(after_in_child=_forget_after_fork)


cdef OpenGroup current_group():
    return getattr(per_thread, "group", None)


def is_inside_group() -> bool:
    return open_groups > 0 and current_group() is not None


def is_any_group_open() -> bool:
    return open_groups > 0


def launch_foreign_groups() -> None:
    """Makes NCCL launch what it has queued in another library's groups, and leaves those open.

    NCCL has no way to ask whether this thread is in a group, other than to end it.
    """
    cdef int depth = 0, result = SUCCESS
    if is_inside_group():
        return
    while result == SUCCESS and depth < DEEPEST_GROUP:
        with nogil:
            result = nccl.calls.group_end()
        depth += result == SUCCESS or result == IN_PROGRESS
    for _ in range(depth):  # one whose launch failed stays closed, so its own end raises
        nccl.calls.group_start()


def refuse_inside_group(str caller) -> None:
    if is_inside_group():
        raise Error(
            f"{caller}: this call waits, and work in a group only starts at its end; move it out "
            "of the `with ncclink.group()` block"
        )


cpdef size_t expose(Handle handle) except? 0:
    """The `ncclComm_t`, for code whose calls we cannot see, and which must come after ours."""
    handle.history.note_gap()
    if is_inside_group():
        current_group().issue()
    return handle.pointer


@cython.final
cdef class Entry:
    cdef Handle handle
    cdef str caller
    cdef Call call
    cdef object x, out, sizes, partner, tuning
    cdef Anchors anchors
    cdef bint hold, is_ours


cdef Entry new_entry(Handle handle, str caller, Call* call, x, out, bint hold):
    cdef Entry entry = Entry.__new__(Entry)
    entry.handle, entry.call, entry.x, entry.out, entry.hold = handle, call[0], x, out, hold
    entry.caller, entry.anchors = caller, anchors_of(x, out)
    entry.partner, entry.tuning = partner_keeper(handle, call), keep_tuning(call)
    return entry


@cython.final
cdef class OpenGroup:
    """One thread's outermost group. It holds the lock of each handle until its end.

    NCCL cannot take a call back, so it gets them at the end, unless their order among other
    code's calls could matter.
    """

    def __cinit__(self) -> None:
        self.handles, self.entries, self.unmatched, self.pending = [], [], {}, []
        self.claims, self.openers, self.reductions = Claims.__new__(Claims), [], []

    cdef int require_one_cluster_size(self, str caller, Call* call) except -1:
        size = -1 if call.tuning == NULL else call.tuning.cluster_size
        if self.cluster_size is not None and self.cluster_size != size:
            raise ValueError(
                f"{caller}: NCCL needs the same cga_cluster_size for all the collectives in a "
                "group; give them all that config, or move this one out"
            )
        self.cluster_size = size
        return 0

    cdef int require_own(self, str caller) except -1:
        for opener in self.openers:
            if is_paused(opener, sys._getframe()):
                raise Error(
                    f"{caller}: {opener.f_code.co_qualname} has paused inside `with "
                    "ncclink.group()`, and this call would only run at that block's end; do not "
                    "await or yield inside a group"
                )
        return 0

    cdef int join(self, Handle handle, str caller) except -1:
        """Keeps the handle's lock, which the caller holds, until the group ends."""
        self.require_own(caller)
        if handle in self.handles:
            return 0
        if self.handles and self.handles[0].nonblocking != handle.nonblocking:
            raise ValueError(
                f"{caller}: one group cannot mix blocking and nonblocking communicators; use a "
                "group for each kind"
            )
        self.handles.append(handle)
        handle.lock.try_acquire()
        return 0

    cdef int add_issued(self, Handle handle, str caller, Call* call, x, out, bint hold) except -1:
        """Follows a call that another library has given NCCL."""
        self.entries.append(new_entry(handle, caller, call, x, out, hold))
        self.issued = len(self.entries)
        return 0

    cdef int add(self, Handle handle, str caller, Call* call, x, out, bint hold) except -1:
        """Needs the handle's lock."""
        cdef Entry entry = new_entry(handle, caller, call, x, out, hold), partner
        if call.operation != OP_SEND and call.operation != OP_RECV:
            self.require_one_cluster_size(caller, call)
        entry.is_ours, entry.sizes = True, keep_sizes(&entry.call, handle.size)
        self.join(handle, caller)
        if (call.operation == OP_SEND or call.operation == OP_RECV) and call.root == handle.rank:
            # NCCL checks neither the sizes of such a pair nor, before its end, that it is one.
            waiting = self.unmatched.setdefault(handle, collections.deque())
            if not waiting or (<Entry>waiting[0]).call.operation == call.operation:
                waiting.append(entry)
                return 0
            partner = waiting[0]
            claim_pair(self.claims, &partner.call, call, caller)
            self.entries.append(waiting.popleft())
        else:
            self.claims.add_call(caller, call, handle.size, handle.rank)
        self.entries.append(entry)
        if not handle.owned or handle.history.log.summary.has_gaps:
            self.issue()
        return 0

    cdef int issue(self) except -1:
        """Gives NCCL the calls that it does not have yet."""
        cdef Entry entry
        cdef list unissued = self.entries[self.issued:]
        try:
            for entry in unissued:
                if entry.anchors is not None:
                    entry.anchors.follow(entry.caller, &entry.call)
            for entry in unissued:
                self.issued += 1
                queue(entry)
        except BaseException:
            self.drop_unissued()
            raise
        return 0

    cdef int drop_unissued(self) except -1:
        del self.entries[self.issued:]
        self.pending.clear()
        self.unmatched.clear()
        return 0

    cdef str name_for(self, Handle handle):
        cdef Entry entry
        if self.caller is not None:
            return self.caller
        for entry in self.entries:
            if handle is None or entry.handle is handle:
                return entry.caller
        return "ncclink.group()"

    cdef int finish(self, int result) except -1:
        cdef Handle handle
        cdef Entry entry
        cdef list errors = []
        for handle in self.handles:
            try:
                if result != SUCCESS:
                    handle.check_result(result, self.name_for(handle))
                if result == IN_PROGRESS or handle.nonblocking:
                    handle.settle(self.name_for(handle))
            except Exception as error:
                errors.append(error)
                if is_unexplained(error):
                    break
        if errors:
            raise errors[0]
        if result != SUCCESS:
            check(result, self.name_for(None))
        for entry in self.entries:
            follow(entry)
        for entry in self.entries:
            if entry.is_ours:
                entry.handle.enter_in_ledger(&entry.call)
        for handle in self.handles:
            handle.history.end(not any_on_stream(self.entries, handle))
        return 0


cdef bint any_on_stream(list entries, Handle handle) except -1:
    cdef Entry entry
    for entry in entries:
        if entry.handle is handle and entry.call.on_stream:
            return handle.gpu is not None
    return False


cdef int claim_pair(Claims claims, Call* first, Call* second, str caller) except -1:
    if first.count != second.count or first.type != second.type:
        raise ValueError(
            f"{caller}: a send to this rank itself and its recv differ in size or type "
            f"({first.count} and {second.count} elements); pass arrays that match"
        )
    cdef char* send = first.send if first.operation == OP_SEND else second.send
    cdef char* recv = second.recv if first.operation == OP_SEND else first.recv
    cdef size_t distance = send - recv if send > recv else recv - send, size = block_bytes(first)
    if 0 < distance < size:
        raise OverlapError(
            f"{caller}: a send to this rank itself and its recv overlap ({distance} bytes apart); "
            "pass separate arrays"
        )
    return claims.add(caller, <size_t>send, size, <size_t>recv, size if distance else 0)


cdef int queue(Entry entry) except -1:
    cdef Handle handle = entry.handle
    cdef int size = handle.size, rank = handle.rank, result
    if size == 1:  # NCCL runs such a collective at once
        follow_partner(handle, &entry.call)
    cdef void* previous = NULL if handle.gpu is None else handle.gpu.enter()
    with nogil:
        result = issue_call(&nccl.calls, &entry.call, size, rank)
    if handle.gpu is not None:
        handle.gpu.leave(previous)
    return handle.check_result(result, entry.caller) if result != SUCCESS else 0


cdef object kept(owner):
    return (<Resizable>owner).storage if isinstance(owner, Resizable) else owner


cdef int follow(Entry entry) except -1:
    if not entry.call.on_stream:
        return 0
    x, out = (kept(entry.x), kept(entry.out)) if entry.hold else (None, None)
    entry.handle.work.note_from_any_device(entry.call.stream, x, out)
    return lead_partner(entry.handle, &entry.call)


cdef int refuse_if_moved(OpenGroup ending) except -1:
    """NCCL has had some calls since they were made, and a tensor can have been resized since.

    It cannot take a call back, but it drops the whole group if one of its calls is invalid.
    """
    cdef Entry entry
    cdef Call invalid
    for entry in ending.entries:
        if entry.anchors is not None and entry.anchors.have_moved():
            invalid = entry.call
            invalid.operation, invalid.count, invalid.sizes = OP_ALL_REDUCE, 0, NULL
            invalid.op = INT_MAX  # a reduction that nobody has made
            invalid.comm = <void*>entry.handle.pointer
            issue_call(&nccl.calls, &invalid, entry.handle.size, entry.handle.rank)
            raise Error(
                f"{entry.caller}: a tensor was resized after NCCL had got its address, so the "
                "group was dropped; resize it after the group"
            )
    return 0


cdef list connecting_handles(OpenGroup ending):
    cdef Entry entry
    cdef list connecting = []
    cdef size_t count = 0
    for entry in ending.entries:
        count += entry.call.count  # NCCL picks one algorithm for like calls, by their total size
        if entry.handle.may_connect(&entry.call, count, True) and entry.handle not in connecting:
            connecting.append(entry.handle)
    return connecting


cdef int end_nccl_group(OpenGroup ending) noexcept:
    cdef int result
    # NCCL launches now, and would make a context on whichever device is current.
    cdef Device gpu = (<Handle>ending.handles[0]).gpu if ending.handles else None
    cdef void* previous = NULL if gpu is None else gpu.enter()
    with nogil:
        result = nccl.calls.group_end()
    if gpu is not None:
        gpu.leave(previous)
    return result


cdef int launch_all(OpenGroup ending) except -1:
    cdef Entry entry
    cdef int result = SUCCESS
    for entry in ending.entries:
        if entry.is_ours:
            entry.handle.history.begin(&entry.call)
    try:
        if connecting := connecting_handles(ending):
            with connecting[0].guard(connecting, ending.name_for(connecting[0])):
                result = end_nccl_group(ending)
        else:
            result = end_nccl_group(ending)
        return ending.finish(result)
    except BaseException as error:
        for entry in ending.entries:
            entry.handle.history.ledger.note_gap()  # some of its calls may run
            if result == SUCCESS or result == IN_PROGRESS:  # NCCL may be using them still
                entry.handle.work.pin(entry.x, entry.out)
                entry.handle.history.end(False)
            if is_unexplained(error):
                entry.handle.mark_cut_short("a group", error)
            elif entry.handle.refusal is None:  # another communicator failed; this work may run
                entry.handle.history.retract()
                follow(entry)
        raise


cdef int end_outermost(OpenGroup ending) except -1:
    cdef Handle handle
    cdef Entry entry
    try:
        try:
            try:
                ending.issue()
            finally:
                refuse_if_moved(ending)
                for entry in ending.entries:
                    follow_partner(entry.handle, &entry.call)
        except BaseException:
            with contextlib.suppress(Error):  # the group must still end, and can only fail too
                launch_all(ending)
            raise
        launch_all(ending)
    finally:
        try:
            for handle, caller, op in ending.reductions:
                if handle.refusal is None:
                    _newer.destroy_reduction(caller, handle.pointer, op)
        finally:
            for handle in ending.handles:
                handle.lock.release()
    for waiting in ending.unmatched.values():
        if waiting:
            raise ValueError(
                f"{(<Entry>waiting[0]).caller}: a send to this rank itself, or a recv from it, has "
                "no partner, and was dropped; put both in one group"
            )
    return 0


cdef int open_group(str caller, opener) except -1:
    """`caller` is the call that it is part of, or None for the user's own group."""
    global open_groups
    load()
    cdef OpenGroup current = current_group()
    if current is None:
        current = OpenGroup()
        current.caller = caller
        check(nccl.calls.group_start(), caller or "ncclink.group()")
        per_thread.group = current
        open_groups += 1
    else:
        current.require_own(caller or "ncclink.group()")
    if opener is not None:
        current.openers.append(opener)
    current.depth += 1
    return 0


cdef class group:
    """A context manager whose calls start together, at the end of the outermost block.

    It cannot mix blocking and nonblocking communicators, or contain a call that waits. No call may
    write memory that another uses. A generator or a coroutine must not pause inside it.

    A call that overlaps another is refused, and if that error leaves the block, none of its calls
    is made. That differs on a communicator which is borrowed or has given out its pointer. NCCL
    then gets each call at once, so the earlier calls run, and `resize_` of a tensor in the group
    drops the group with an error, which ends a nonblocking communicator.
    """

    cdef int process
    cdef list openers  # one for each time that it is open

    def __enter__(self) -> None:
        opener, self.process = pausing_opener(sys._getframe()), os.getpid()
        open_group(None, opener)
        self.openers = [*(self.openers or ()), opener]

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        global open_groups
        cdef OpenGroup current = current_group()
        if current is None:
            if self.process and self.process != os.getpid():
                return  # a forked child must not launch its parent's work
            raise Error("ncclink.group(): none is open; enter and leave one on the same thread")
        if self.openers and (opener := self.openers.pop()) in current.openers:
            current.openers.remove(opener)
        current.depth -= 1
        if current.depth:
            return
        per_thread.group = None
        open_groups -= 1
        if isinstance(error, OverlapError):
            current.drop_unissued()
        try:
            end_outermost(current)
            if current.pending:
                (<Handle>current.pending[0].handle).compare(current.pending, True)
        except Exception as late:
            if error is None:
                raise
            error.add_note(f"Ending the NCCL group then failed too: {late}")


cdef class group_for(group):
    """The group inside one call of the user's, which its errors name."""

    cdef str caller

    def __init__(self, str caller) -> None:
        self.caller = caller

    def __enter__(self) -> None:
        open_group(self.caller, None)
