"""What one communicator has put on streams, and the arrays that this work still needs.

A stream may be destroyed as soon as our call returns, so an event is recorded at once and the
stream is never touched again. The default stream cannot be, so its event waits for `seal`.
"""

cimport cython

from ._cuda cimport LEGACY_STREAM, has_happened, is_capturing, record

import collections

# The work of communicators that were dropped without a close.
cdef list orphans = []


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
            return self.pin(x, out)
        cdef Mark newest = self.newest
        if newest is not None and newest.stream == stream and newest.x is x and newest.out is out:
            return record(newest.event, stream)
        self.mark(stream, x, out)
        return self.reap()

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

    def seal(self):
        """Returns a ticket for all the work so far, to pass to `is_done`."""
        cdef void* previous
        if self.default_stream_used:
            previous = self.gpu.enter()
            try:
                self.mark(0, None, None)
            finally:
                self.gpu.leave(previous)
            self.default_stream_used = False
        self.newest = None
        for orphan in orphans[:]:
            if orphan.is_done((<IssuedWork>orphan).marked) and not (<IssuedWork>orphan).pinned:
                if orphan in orphans:
                    orphans.remove(orphan)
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
