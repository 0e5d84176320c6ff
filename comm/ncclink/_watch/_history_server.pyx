"""The server from which other ranks read this process's histories.

Its thread never needs the GIL, so a rank is silent only if its whole process is. A question is a
key, a length and the asker's own report, which is kept in case the asker exits. The answer is a
report, or one byte for a key that is unknown.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy
from posix.time cimport timeval
from posix.unistd cimport close, usleep

from .._handle._history cimport History, Log, Summary, longest_report, write_report

import os
import socket
import struct
import threading
from typing import Final


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL, SO_RCVTIMEO, SO_SNDTIMEO, SOCK_CLOEXEC, SOL_SOCKET
    int setsockopt(int, int, int, const void*, unsigned)
    int accept4(int, void*, void*, int)
    Py_ssize_t recv(int, void*, size_t, int)
    Py_ssize_t send(int, const void*, size_t, int)

cdef enum:
    KEY = 16

KEY_BYTES: Final[int] = KEY
UNKNOWN: Final[bytes] = b"?"

cdef struct Question:
    char key[KEY]
    uint64_t length

cdef struct Note:
    Summary* report
    size_t length

cdef struct Entry:
    char key[KEY]
    const Log* log
    Note* notes  # by rank
    Entry* next

cdef pthread_mutex_t mutex
cdef Entry* first
cdef int listener
cdef object address, starting


def _reset():
    """A forked child has no thread, and must not keep its parent's port open."""
    global first, address, starting
    pthread_mutex_init(&mutex, NULL)
    if address is not None:
        close(listener)
    first, address, starting = NULL, None, threading.Lock()


_reset()
os.register_at_fork(after_in_child=_reset)


def question(bytes key not None, bytes report not None) -> bytes:
    return key + struct.pack("Q", len(report)) + report


def listen(host: str) -> tuple[str, int]:
    """Starts the thread unless it runs, and returns its address."""
    global address, listener
    cdef pthread_t thread
    with starting:
        if address is not None:
            return address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN) as server:
            server.setblocking(True)
            # A client that says nothing is not accepted, and so delays nobody.
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)
            bound, listener = server.getsockname()[:2], server.fileno()
            if pthread_create(&thread, NULL, serve, NULL):
                raise OSError("no thread could be started")
            pthread_detach(thread)
            server.detach()
            address = bound
        return address


cdef void* serve(void* unused) noexcept nogil:
    cdef timeval patience = timeval(0, 100000)  # a client that stops halfway must not block us
    while True:
        client = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
        if client < 0:
            usleep(10000)
            continue
        setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience))
        setsockopt(client, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience))
        answer(client)
        close(client)


cdef void answer(int client) noexcept nogil:
    cdef Question asked
    cdef Entry* entry
    if recv(client, &asked, sizeof(asked), MSG_DONTWAIT) != sizeof(asked):
        return
    pthread_mutex_lock(&mutex)
    entry = first
    while entry != NULL and memcmp(entry.key, asked.key, KEY):
        entry = entry.next
    if entry == NULL:
        send(client, b"?", 1, MSG_NOSIGNAL)
    elif sizeof(Summary) <= asked.length <= longest_report(entry.log.size):
        swap_reports(client, entry, asked.length)
    pthread_mutex_unlock(&mutex)


cdef void swap_reports(int client, Entry* entry, size_t length) noexcept nogil:
    cdef Summary* theirs = <Summary*>malloc(length)
    cdef char* own = <char*>malloc(longest_report(entry.log.size))
    if theirs != NULL and own != NULL and recv(client, theirs, length, MSG_WAITALL) == length:
        if 0 <= theirs.rank < entry.log.size:
            free(entry.notes[theirs.rank].report)
            entry.notes[theirs.rank] = Note(theirs, length)
            theirs = NULL
        send(client, own, write_report(entry.log, own), MSG_NOSIGNAL)
    free(theirs)
    free(own)


@cython.no_gc
cdef class ServedHistory:
    """While this object lives, the server gives the history to any client that has the key."""

    cdef Entry entry
    cdef readonly History history

    def __cinit__(self, bytes key not None, History history not None) -> None:
        global first
        self.history, self.entry.log = history, &history.log
        memcpy(self.entry.key, <char*>key, min(len(key), KEY))
        self.entry.notes = <Note*>calloc(history.log.size, sizeof(Note))
        if self.entry.notes == NULL:
            raise MemoryError
        pthread_mutex_lock(&mutex)
        self.entry.next = first
        first = &self.entry
        pthread_mutex_unlock(&mutex)

    def __dealloc__(self) -> None:
        cdef Entry** link = &first
        pthread_mutex_lock(&mutex)
        while link[0] != NULL and link[0] != &self.entry:
            link = &link[0].next
        if link[0] != NULL:
            link[0] = self.entry.next
        pthread_mutex_unlock(&mutex)
        for rank in range(self.entry.log.size if self.entry.notes != NULL else 0):
            free(self.entry.notes[rank].report)
        free(self.entry.notes)

    def note_from(self, int rank) -> bytes:
        """The report that came with that rank's latest question, or nothing."""
        cdef Note* note = &self.entry.notes[rank]
        pthread_mutex_lock(&mutex)
        try:
            return (<char*>note.report)[:note.length] if note.length else b""
        finally:
            pthread_mutex_unlock(&mutex)
