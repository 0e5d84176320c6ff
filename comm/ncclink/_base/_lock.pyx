"""The lock on a handle: reentrant, fair, interruptible, and nearly free when uncontended.

The GIL protects its fields, so taking it is a comparison and two stores.
"""

cimport cython

import threading
from collections.abc import Callable

from ._waiting import SLICE


@cython.final
cdef class Lock:
    def __cinit__(self) -> None:
        self.waiters = []

    def acquire(self, keep_waiting: Callable[[], object]) -> None:
        """Waits its turn. `keep_waiting` is called now and then, and raises to give up."""
        turn = threading.Lock()
        turn.acquire()
        waiter = (<unsigned long>PyThread_get_thread_ident(), turn)
        # Nothing between this attempt and the queueing lets another thread run.
        if self.try_acquire():
            return
        self.waiters.append(waiter)
        try:
            while not turn.acquire(timeout=SLICE):
                keep_waiting()
        except BaseException:
            if waiter in self.waiters:
                self.waiters.remove(waiter)
            else:
                self.release()
            raise

    cpdef int release(self) except -1:
        self.depth -= 1
        if self.depth == 0 and self.waiters:
            # Hand it over directly: a looping owner would otherwise always win it back.
            self.owner, turn = self.waiters.pop(0)
            self.depth = 1
            turn.release()
        return 0

    def disown(self) -> None:
        """Leaves the lock held by no thread in particular, for a helper to release."""
        self.owner = 0

    def is_mine(self) -> bool:
        return self.depth > 0 and self.owner == <unsigned long>PyThread_get_thread_ident()
