"""What one communicator has put on streams, and the arrays that this work still needs.

Recording an event costs a driver call. On a stream that cannot vanish, that is put off until
someone waits, or until an array has to be let go. Any other stream may be destroyed as soon as our
call returns, so its event is recorded at once, and it is never touched again.

The watchdog comes here without the handle's lock, and CUDA's calls let other threads run. So a mark
takes its place in the queue before its event is recorded, and counts as unfinished until then.

Holding every array until the GPU is done would let a host that runs ahead use up the memory. So a
tensor gets `record_stream` where it can, and a CuPy array needs nothing on the stream that its
memory returns to. Both facts are read from those libraries' objects, and checked before they are
trusted. The rest is held until a later call or wait finds its work done: views of another library's
memory, tensors on streams that torch does not own, a CuPy array that has `stream=` or comes from
another stream, and before CuPy 14.1 every CuPy array.

A wait has a helper thread record its event, because that blocks while the stream's queue is full.
"""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject

from .._bindings._cuda cimport (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    default_stream_is_forbidden,
    has_happened,
    is_capturing,
    record,
)

import collections
import os
import time
from functools import partial

from .._base._errors import Error
from .._base._waiting import SLICE, start_thread


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)

cdef size_t NO_STREAM = <size_t>-1
cdef enum:
    MOST_HELD = 16  # each call looks at all of them
    MOST_STREAMS = 64

# The work of communicators that were dropped without a close.
cdef list orphans = []
cdef list parents_orphans = []


def _leave_orphans_to_the_parent():
    """A forked child can neither ask CUDA about them nor free their arrays."""
    parents_orphans.extend(orphans)
    orphans.clear()


os.register_at_fork(after_in_child=_leave_orphans_to_the_parent)


@cython.no_gc
@cython.final
cdef class Mark:
    pass


cdef bint is_hidden_by_capture(size_t stream) except -1:
    return is_capturing(stream) if stream else default_stream_is_forbidden()


cdef dict held_by_id = {}  # the addresses of `Held` objects


@cython.no_gc
@cython.final
cdef class Held:
    """Our one reference to an array, however many communicators have work on it."""

    cdef object array

    def __dealloc__(self) -> None:
        if held_by_id is not None:
            del held_by_id[<size_t><PyObject*>self.array]


cdef Held held_for(array):
    cdef size_t address = held_by_id.get(<size_t><PyObject*>array, 0)
    if address:
        return <Held><PyObject*>address
    cdef Held held = Held.__new__(Held)
    held.array, held_by_id[<size_t><PyObject*>array] = array, <size_t><PyObject*>held
    return held


# Hidden from the collector, which would otherwise destroy a held stream that is in a cycle with us.
@cython.no_gc
@cython.final
cdef class IssuedWork:
    def __cinit__(self, Device gpu) -> None:
        self.gpu = gpu
        self.marks = collections.deque()
        self.drop_all()

    cdef int drop_all(self) except -1:
        self.latest, self.named = NO_STREAM, None
        self.pinned, self.keepers, self.unrecorded, self.held = {}, {}, set(), []
        return 0

    cdef int learn(self, size_t stream, keeper) except -1:
        """`keeper` is an object whose life keeps `stream` from being destroyed, or None."""
        if len(self.keepers) >= MOST_STREAMS:
            self.record_all()
        self.keepers[stream] = None if stream == PER_THREAD_STREAM else keeper
        return 0

    cdef int note(self, size_t stream, x, out) except -1:
        """Follows work on `stream`, holding `x` and `out` until it is done. Our GPU is current."""
        if stream <= LEGACY_STREAM:
            stream = 0
        elif is_capturing(stream):
            # A captured event never completes, and the graph may be replayed at any time.
            self.was_captured = True
            return self.pin(x, out)
        if stream != self.latest:
            if self.is_exact or (stream and self.keepers.get(stream) is None):
                return self.record_now(stream, x, out)
            self.unrecorded.add(stream)
            self.latest = stream
        if x is not None or out is not None or self.held:
            self.hold_for_now(x, out)
        return self.reap() if self.finished != self.marked else 0

    cdef int hold_for_now(self, x, out) except -1:
        """An array that its user still has can be held for free. Any other needs an event."""
        cdef bint lacks_x = x is not None, lacks_out = out is not None and out is not x
        cdef bint is_due = len(self.held) >= MOST_HELD
        cdef PyObject* array
        for index in range(len(self.held)):
            array = <PyObject*>(<Held>PyList_GET_ITEM(self.held, index)).array
            lacks_x &= array != <PyObject*>x
            lacks_out &= array != <PyObject*>out
            is_due |= references(array) == 1
        if lacks_x:
            self.held.append(held_for(x))
        if lacks_out:
            self.held.append(held_for(out))
        return self.record_all() if is_due else 0

    cdef list mark_all(self):
        """Returns the new marks, which lack their events, or None if a capture is in the way."""
        cdef list marks = []
        if self.unrecorded:
            previous = self.gpu.enter()
            try:
                for stream in self.unrecorded:
                    if is_hidden_by_capture(stream):
                        return None
            finally:
                self.gpu.leave(previous)
        # Made first, since a collection could let another thread issue work halfway through.
        unrecorded, held, keepers = set(), [], {}
        for stream in self.unrecorded:
            marks.append(self.mark(stream, self.held, self.keepers))
        self.unrecorded, self.held, self.keepers = unrecorded, held, keepers
        self.latest, self.named = NO_STREAM, None
        return marks

    cdef int record_all(self) except -1:
        """It records nothing if a capture is in the way."""
        marks = self.mark_all()
        if marks:
            self._record(marks)
        return 0

    def _record(self, list marks) -> None:
        """This blocks while a stream's queue is full. `reap` raises its errors."""
        cdef Mark mark
        cdef void* event
        cdef void* previous = self.gpu.enter()
        for mark in marks:
            try:
                event = self.gpu.take_event()
                while is_hidden_by_capture(mark.stream):  # which another thread has just begun
                    time.sleep(SLICE)
                record(event, mark.stream)
                mark.event = event
            except Error as error:
                mark.failure = error
        self.gpu.leave(previous)

    cdef int record_now(self, size_t stream, x, out) except -1:
        if self.held:
            self.hold_for_now(None, None)
        cdef Mark mark = self.newest
        cdef void* event
        if (
            mark is not None and mark.stream == stream and mark.x is x and mark.out is out
            and mark.event != NULL and not self.is_reaping
            and stream != PER_THREAD_STREAM  # which is another stream in every thread
        ):
            event, mark.event = mark.event, NULL
            try:
                record(event, stream)
            finally:
                mark.event = event
            return self.reap() if self.marked - self.finished > 1 else 0
        event = self.gpu.take_event()
        record(event, stream)
        self.mark(stream, x, out).event = event
        return self.reap()

    cdef int note_from_any_device(self, size_t stream, x, out) except -1:
        if self.gpu is None:
            return 0
        cdef void* previous = self.gpu.enter()
        try:
            return self.note(stream, x, out)
        finally:
            self.gpu.leave(previous)

    cdef Mark mark(self, size_t stream, x, out):
        cdef Mark mark = Mark.__new__(Mark)
        mark.stream, mark.x, mark.out = stream, x, out
        self.marks.append(mark)
        self.marked += 1
        self.newest = mark
        return mark

    cdef int reap(self) except -1:
        cdef Mark oldest
        if self.is_reaping:
            return 0
        self.is_reaping, marks = True, self.marks
        try:
            while marks:
                oldest = marks[0]
                if oldest.failure is not None:
                    raise oldest.failure
                if oldest.event == NULL or not has_happened(oldest.event):
                    break
                if marks is not self.marks:  # another thread has called `forget`
                    break
                marks.popleft()
                self.finished += 1
                self.gpu.return_event(oldest.event)
                if oldest is self.newest:
                    self.newest = None
        finally:
            self.is_reaping = False
        return 0

    cdef int pin(self, x, out) except -1:
        """Holds arrays until the communicator is gone."""
        for array in (x, out):
            if array is not None:
                self.pinned[id(array)] = array
        return 0

    def hold(self, anything: object) -> None:
        self.pin(anything, None)

    def seal(self) -> int:
        """Returns a number that stands for all the work so far, for `is_done`. It never blocks."""
        marks = self.mark_all()
        if marks is None:
            raise Error(
                "earlier work cannot be waited for while a CUDA graph is capturing its stream, or "
                "one that waits for it; synchronize before the capture, or after it"
            )
        self.newest, milestone = None, self.marked
        self._record_aside(marks)
        release_finished_orphans()
        return milestone

    def _record_aside(self, list marks) -> None:
        """On a helper, so that a full queue cannot keep a wait from its deadline or from Ctrl-C."""
        if marks:
            body = partial(self._record, marks)
            try:
                helper = start_thread(body)
            except BaseException:  # Ctrl-C must not leave the marks without their events
                start_thread(body)
                raise
            body() if helper is None else helper.join(SLICE)

    def is_done(self, size_t milestone) -> bool:
        self.reap()
        return self.finished >= milestone

    def forget(self) -> None:
        """For when NCCL has let go of everything."""
        marks, self.marks = self.marks, collections.deque()
        self.finished, self.newest = self.marked, None
        for mark in marks:
            if (<Mark>mark).event != NULL:
                self.gpu.return_event((<Mark>mark).event)
        self.drop_all()

    def orphan(self) -> None:
        """For when the communicator goes away while NCCL may still be running."""
        if self.finished != self.marked or self.pinned or self.held:
            orphans.append(self)
        release_finished_orphans()


cdef int release_finished_orphans() except -1:
    cdef IssuedWork orphan
    for orphan in orphans[:]:
        if orphan.held:
            orphan._record_aside(orphan.mark_all())
        orphan.reap()
        is_needed = orphan.finished != orphan.marked or orphan.pinned or orphan.held
        if not is_needed and orphan in orphans:
            orphans.remove(orphan)
    return 0
