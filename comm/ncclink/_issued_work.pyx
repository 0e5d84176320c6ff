"""What one communicator has put on streams, and the arrays that this work still needs.

A stream may be destroyed as soon as our call returns, so an event is recorded at once and the
stream is never touched again. The default stream cannot be, so its event waits for `seal`.
"""

cimport cython

from ._cuda cimport (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    default_stream_is_forbidden,
    has_happened,
    is_capturing,
    record,
)

import collections
import os

from ._errors import Error

# The work of communicators that were dropped without a close.
cdef list orphans = []
cdef list parents_orphans = []


def _leave_orphans_to_the_parent():
    """A forked child can neither ask CUDA about them nor free their arrays."""
    parents_orphans.extend(orphans)
    orphans.clear()


os.register_at_fork(after_in_child=_leave_orphans_to_the_parent)


@cython.final
cdef class Mark:
    pass


@cython.final
cdef class IssuedWork:
    def __cinit__(self, Device gpu):
        self.gpu = gpu
        self.marks = collections.deque()
        self.pinned = {}

    cdef int note(self, size_t stream, x, out) except -1:
        """Follows work on `stream`, holding `x` and `out` until it is done. Our GPU is current."""
        if stream <= LEGACY_STREAM and x is None and out is None:
            self.default_stream_used = True
            return self.reap() if self.finished != self.marked else 0
        if is_capturing(stream):
            # A captured event never completes, and the graph may be replayed at any time.
            self.was_captured = True
            return self.pin(x, out)
        cdef Mark newest = self.newest
        if newest is not None and newest.stream == stream and newest.x is x and newest.out is out:
            if stream != PER_THREAD_STREAM:  # which is another stream in every thread
                record(newest.event, stream)
                return self.reap() if self.marked - self.finished > 1 else 0
        self.mark(stream, x, out)
        return self.reap()

    cdef int note_from_any_device(self, size_t stream, x, out) except -1:
        if self.gpu is None:
            return 0
        cdef void* previous = self.gpu.enter()
        try:
            return self.note(stream, x, out)
        finally:
            self.gpu.leave(previous)

    cdef int mark(self, size_t stream, x, out) except -1:
        cdef Mark mark = Mark.__new__(Mark)
        mark.event = self.gpu.take_event()
        mark.stream, mark.x, mark.out = stream, x, out
        record(mark.event, stream)
        self.marks.append(mark)
        self.marked += 1
        self.newest = mark
        return 0

    cdef int reap(self) except -1:
        cdef Mark oldest
        while self.finished != self.marked:
            oldest = self.marks[0]
            if not has_happened(oldest.event):
                break
            self.marks.popleft()
            self.finished += 1
            self.gpu.return_event(oldest.event)
            if oldest is self.newest:
                self.newest = None
        return 0

    cdef int pin(self, x, out) except -1:
        """Holds arrays until the communicator is gone."""
        for array in (x, out):
            if array is not None:
                self.pinned[id(array)] = array
        return 0

    def hold(self, anything):
        self.pin(anything, None)

    def seal(self):
        """Returns a ticket for all the work so far, to pass to `is_done`."""
        cdef void* previous
        if self.default_stream_used:
            previous = self.gpu.enter()
            try:
                if default_stream_is_forbidden():
                    raise Error(
                        "work on the default stream cannot be waited for while a CUDA graph is "
                        "being captured; synchronize before the capture, or after it"
                    )
                self.mark(0, None, None)
            finally:
                self.gpu.leave(previous)
            self.default_stream_used = False
        self.newest = None
        release_finished_orphans()
        return self.marked

    def is_done(self, size_t ticket):
        self.reap()
        return self.finished >= ticket

    def forget(self):
        """For when NCCL has let go of everything."""
        marks, self.marks = self.marks, collections.deque()
        self.finished, self.newest = self.marked, None
        for mark in marks:
            self.gpu.return_event((<Mark>mark).event)
        self.pinned.clear()

    def orphan(self):
        """For when the communicator goes away while NCCL may still be running."""
        if self.finished != self.marked or self.pinned:
            orphans.append(self)
        release_finished_orphans()


cdef int release_finished_orphans() except -1:
    cdef IssuedWork orphan
    for orphan in orphans[:]:
        orphan.reap()
        if orphan.finished == orphan.marked and not orphan.pinned and orphan in orphans:
            orphans.remove(orphan)
    return 0
