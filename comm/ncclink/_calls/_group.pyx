"""`group()`: NCCL's group, and all that must stay put until it ends."""

cimport cython

from .._bindings._call cimport OP_RECV, OP_SEND, block_bytes, issue_call
from .._bindings._cuda cimport Device
from .._bindings._nccl cimport IN_PROGRESS, SUCCESS, check, load, nccl

import os
import threading

from .._base._errors import Error

cdef object per_thread = threading.local()


def _forget_after_fork():
    global per_thread, open_groups
    per_thread, open_groups = threading.local(), 0


os.register_at_fork(after_in_child=_forget_after_fork)


cdef OpenGroup current_group():
    return getattr(per_thread, "group", None)


def is_inside_group() -> bool:
    return open_groups > 0 and current_group() is not None


def refuse_inside_group(str caller) -> None:
    if is_inside_group():
        raise Error(
            f"{caller}: this call waits, and work in a group only starts at its end; move it out "
            "of the `with ncclink.group()` block"
        )


@cython.final
cdef class Entry:
    cdef Handle handle
    cdef Call call
    cdef object x, out
    cdef bint hold


@cython.final
cdef class OpenGroup:
    """One thread's outermost group. It holds the lock of each handle until its end."""

    def __cinit__(self) -> None:
        self.handles, self.entries, self.unmatched, self.pending = [], [], [], []

    cdef int join(self, Handle handle, str caller) except -1:
        """Keeps the handle's lock, which the caller holds, until the group ends."""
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

    cdef int add_stream(self, Handle handle, size_t stream) except -1:
        """Follows work that another library has queued."""
        cdef Entry entry = Entry.__new__(Entry)
        entry.handle, entry.call.stream, entry.call.on_stream = handle, stream, True
        self.entries.append(entry)
        return 0

    cdef int add(self, Handle handle, str caller, Call* call, x, out, bint hold) except -1:
        """Queues a call in NCCL. Needs the handle's lock."""
        cdef Entry entry = Entry.__new__(Entry), partner
        entry.handle, entry.call, entry.x, entry.out, entry.hold = handle, call[0], x, out, hold
        self.join(handle, caller)
        if (call.operation == OP_SEND or call.operation == OP_RECV) and call.root == handle.rank:
            # NCCL checks neither the sizes of such a pair nor, before its end, that it is one.
            partner = take_partner(self.unmatched, entry, caller)
            if partner is None:
                self.unmatched.append(entry)
                return 0
            queue(self.entries, partner, caller)
        return queue(self.entries, entry, caller)

    cdef int finish(self, int result) except -1:
        cdef Handle handle
        cdef Entry entry
        cdef list errors = []
        for handle in self.handles:
            try:
                handle.check_result(result, "group")
                if result == IN_PROGRESS or handle.nonblocking:
                    handle.settle("group")
            except Exception as error:
                errors.append(error)
                if isinstance(error, TimeoutError):
                    break
        if errors:
            raise errors[0]
        check(result, "group")
        for entry in self.entries:
            follow(entry)
        return 0


cdef Entry take_partner(list unmatched, Entry entry, str caller):
    cdef Entry other
    for other in unmatched:
        if other.handle is entry.handle and other.call.operation != entry.call.operation:
            if other.call.count != entry.call.count or other.call.type != entry.call.type:
                raise ValueError(
                    f"{caller}: a send to this rank itself and its recv differ in size or type "
                    f"({other.call.count} and {entry.call.count} elements); pass arrays that match"
                )
            check_apart(&other.call, &entry.call, caller)
            unmatched.remove(other)
            return other
    return None


cdef int check_apart(Call* first, Call* second, str caller) except -1:
    cdef char* send = first.send if first.operation == OP_SEND else second.send
    cdef char* recv = second.recv if first.operation == OP_SEND else first.recv
    cdef size_t distance = send - recv if send > recv else recv - send
    if 0 < distance < block_bytes(first):
        raise ValueError(
            f"{caller}: a send to this rank itself and its recv overlap ({distance} bytes apart); "
            "pass separate arrays"
        )
    return 0


cdef int queue(list entries, Entry entry, str caller) except -1:
    cdef int size = entry.handle.size, rank = entry.handle.rank, result
    entries.append(entry)
    with nogil:
        result = issue_call(&nccl.calls, &entry.call, size, rank)
    return entry.handle.check_result(result, caller) if result != SUCCESS else 0


cdef int follow(Entry entry) except -1:
    if not entry.call.on_stream:
        return 0
    x, out = (entry.x, entry.out) if entry.hold else (None, None)
    return entry.handle.work.note_from_any_device(entry.call.stream, x, out)


cdef int end_outermost(OpenGroup ending) except -1:
    cdef Handle handle
    cdef Entry entry
    cdef int result
    cdef void* previous = NULL
    # NCCL launches now, and would make a context on whichever device is current.
    cdef Device gpu = (<Handle>ending.handles[0]).gpu if ending.handles else None
    if gpu is not None:
        previous = gpu.enter()
    with nogil:
        result = nccl.calls.group_end()
    if gpu is not None:
        gpu.leave(previous)
    try:
        ending.finish(result)
    except BaseException as error:
        for entry in ending.entries:
            if result == SUCCESS or result == IN_PROGRESS:  # NCCL may be using them still
                entry.handle.work.pin(entry.x, entry.out)
            if not isinstance(error, Error):
                entry.handle.mark_cut_short("a group", error)
            elif entry.handle.refusal is None:  # another communicator failed; this work may run
                follow(entry)
        raise
    finally:
        for handle in ending.handles:
            handle.lock.release()
    if ending.unmatched:
        raise ValueError(
            "group: a send to this rank itself, or a recv from it, has no partner, and was "
            "dropped; put both in one group"
        )
    return 0


cdef class group:
    """A context manager whose calls start together, at the end of the outermost block.

    It cannot mix blocking and nonblocking communicators, or contain a call that waits.
    """

    cdef int process

    def __enter__(self) -> None:
        global open_groups
        load()
        cdef OpenGroup current = current_group()
        if current is None:
            current = OpenGroup()
            check(nccl.calls.group_start(), "group")
            per_thread.group = current
            open_groups += 1
        current.depth += 1
        self.process = os.getpid()

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        global open_groups
        cdef OpenGroup current = current_group()
        if current is None:
            if self.process and self.process != os.getpid():
                return  # a forked child must not launch its parent's work
            raise Error("group: no group is open; enter and leave one on the same thread")
        current.depth -= 1
        if current.depth:
            return
        per_thread.group = None
        open_groups -= 1
        try:
            end_outermost(current)
            if current.pending:
                (<Handle>current.pending[0].handle).compare(current.pending, True)
        except Exception as late:
            if error is None:
                raise
            error.add_note(f"Ending the NCCL group then failed too: {late}")
