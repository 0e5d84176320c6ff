"""The server from which other ranks read this process's histories.

Its thread never needs the GIL, and never waits for one client, so a rank is silent only if its
whole process is. A question has a key, which names one rank of one communicator, and carries the
asker's own statement. That is kept, in case the asker exits. The answer is a length and this rank's
statement, which is empty if the key is unknown.
"""

cimport cython
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, usleep

from .._handle._history cimport ACTIVE, History, Log, longest_report, write_report
from .._handle._ledger cimport Excerpt, write_excerpt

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
        MSG_NOSIGNAL, SOCK_CLOEXEC, SOCK_NONBLOCK
    int accept4(int, void*, void*, int)
    Py_ssize_t recv(int, void*, size_t, int)
    Py_ssize_t send(int, const void*, size_t, int)

cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN, POLLOUT
    struct pollfd:
        int fd
        short events, revents
    int poll(pollfd*, unsigned long, int)

cdef enum:
    KEY = 16
    NOBODY = -1
    CARD = 34  # an address, a port and then the key
    MOST_CLIENTS = 256
    LONGEST_STAY = 30  # seconds
    LONGEST_REMARKS = 1 << 20

cdef enum:  # the parts of a statement, in order; the last two are sent only on request
    EXCERPT, REPORT, REMARKS, ELSEWHERE, MEETINGS, PLACED, UNPLACED, PARTS

KEY_BYTES: Final[int] = KEY
HEAD: Final[struct.Struct] = struct.Struct(f"8xQii{PARTS}I{CARD}s2x")
WAIT: Final[struct.Struct] = struct.Struct(f"f{CARD}s2x")

cdef struct Wait:
    float seconds_ago  # when it was given up, or 0
    char card[CARD]
    char padding[2]

cdef struct Head:
    double made_at  # by its rank's own clock
    uint64_t calls  # of the whole process
    int32_t rank, size
    uint32_t lengths[PARTS]
    char card[CARD]
    char padding[2]  # so that the report is aligned

cdef struct Question:
    char key[KEY]
    uint32_t wants_cards, length

cdef struct Blob:
    char* data
    size_t length

cdef struct Entry:
    const Log* log
    char* placed  # the cards by rank, blank where unknown
    Blob unplaced, remarks
    Blob* notes  # by rank, the statement that came with its latest question
    uint64_t notes_taken
    bint has_heard_remarks  # in any of them
    double waited_until  # for a wait that was given up, or else 0
    Entry* next

cdef struct Client:
    Question asked
    Blob message  # first the asker's statement, and then our answer
    size_t done
    double since
    bint has_asked

cdef pthread_mutex_t mutex  # guards the entries and `meetings`; nobody waits while holding it
cdef Entry* first
cdef Blob meetings
cdef int listener
cdef object address, starting


def _reset():
    """A forked child has no thread, and must not keep its parent's port open."""
    global first, meetings, address, starting
    pthread_mutex_init(&mutex, NULL)
    if address is not None:
        close(listener)
    first, meetings, address, starting = NULL, Blob(NULL, 0), None, threading.Lock()


_reset()
os.register_at_fork(after_in_child=_reset)


def question(bytes key not None, bytes statement not None, bint wants_cards) -> bytes:
    return key + struct.pack("II", wants_cards, len(statement)) + statement


def listen(host: str) -> tuple[str, int]:
    """Starts the thread unless it runs, and returns its address."""
    global address, listener
    cdef pthread_t thread
    with starting:
        if address is not None:
            return address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN) as server:
            server.setblocking(False)
            # A client that says nothing is not accepted, and so takes nobody's place.
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, LONGEST_STAY)
            bound, listener = server.getsockname()[:2], server.fileno()
            if pthread_create(&thread, NULL, serve, NULL):
                raise OSError("no thread could be started")
            pthread_detach(thread)
            server.detach()
            address = bound
        return address


def set_meetings(bytes text not None) -> None:
    """Says in which calls this process waits for ranks that no history of its own lists."""
    replace(&meetings, text)


cdef int replace(Blob* blob, bytes data) except -1:
    cdef Blob fresh = Blob(<char*>malloc(len(data) + 1), len(data))
    if fresh.data == NULL:
        raise MemoryError
    memcpy(fresh.data, <char*>data, fresh.length)
    pthread_mutex_lock(&mutex)
    free(blob.data)
    blob[0] = fresh
    pthread_mutex_unlock(&mutex)
    return 0


cdef double clock() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef void* serve(void* unused) noexcept nogil:
    cdef Client clients[MOST_CLIENTS]
    cdef pollfd sockets[MOST_CLIENTS + 1]  # the listener follows the clients
    cdef int count = 0, index, oldest, accepted
    while True:
        sockets[count] = pollfd(listener, POLLIN, 0)
        poll(sockets, count + 1, 1000 if count else -1)
        now = clock()
        for index in range(count - 1, -1, -1):
            if (
                sockets[index].revents and not advance(&clients[index], &sockets[index])
                or now - clients[index].since > LONGEST_STAY
            ):
                count = dismiss(clients, sockets, index, count)
        accepted = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)
        if accepted < 0:
            if errno != EAGAIN:  # such as a lack of descriptors, which poll would report at once
                usleep(10000)
            continue
        if count == MOST_CLIENTS:  # an honest client asks again
            oldest = 0
            for index in range(count):
                if clients[index].since < clients[oldest].since:
                    oldest = index
            count = dismiss(clients, sockets, oldest, count)
        memset(&clients[count], 0, sizeof(Client))
        clients[count].since, sockets[count] = now, pollfd(accepted, POLLIN, 0)
        count += 1
        if not advance(&clients[count - 1], &sockets[count - 1]):
            count = dismiss(clients, sockets, count - 1, count)


cdef int dismiss(Client* clients, pollfd* sockets, int index, int count) noexcept nogil:
    close(sockets[index].fd)
    free(clients[index].message.data)
    clients[index], sockets[index] = clients[count - 1], sockets[count - 1]
    return count - 1


cdef bint advance(Client* client, pollfd* connection) noexcept nogil:
    """Does what can be done without waiting. Returns whether there is more to do."""
    cdef Py_ssize_t moved
    cdef Blob part
    while True:
        part = client.message if client.has_asked else Blob(<char*>&client.asked, sizeof(Question))
        if client.done < part.length:
            part = Blob(part.data + client.done, part.length - client.done)
            if connection.events == POLLOUT:
                moved = send(connection.fd, part.data, part.length, MSG_NOSIGNAL)
            else:
                moved = recv(connection.fd, part.data, part.length, 0)
            if moved <= 0:
                return moved < 0 and errno in (EAGAIN, EINTR)
            client.done += moved
        elif connection.events == POLLOUT:
            return False
        else:
            pthread_mutex_lock(&mutex)
            take_next_step(client, connection)
            pthread_mutex_unlock(&mutex)
            if client.message.data == NULL:
                return False


cdef void take_next_step(Client* client, pollfd* connection) noexcept nogil:
    """After the question's head it makes room for the rest, and after that for the answer."""
    cdef Entry* entry = first
    cdef size_t length = client.asked.length
    while entry != NULL and memcmp(own_card(entry) + CARD - KEY, client.asked.key, KEY):
        entry = entry.next
    client.done = 0
    if not client.has_asked:
        client.has_asked = True
        # Closing on unread data would lose the answer, so even a stranger's question is read.
        if length <= LONGEST_REMARKS + (longest_report(entry.log.size) if entry != NULL else 0):
            client.message = Blob(<char*>malloc(length + 1), length)
        return
    cdef int asker = NOBODY
    if entry != NULL and keep_note(entry, client.message):
        asker = (<Head*>client.message.data).rank
    else:
        free(client.message.data)
    connection.events = POLLOUT
    if entry == NULL:
        client.message = Blob(<char*>calloc(1, sizeof(uint64_t)), sizeof(uint64_t))
    else:
        client.message = answer(entry, client.asked.wants_cards, asker)


cdef inline char* own_card(const Entry* entry) noexcept nogil:
    return entry.placed + entry.log.summary.rank * CARD


cdef bint keep_note(Entry* entry, Blob note) noexcept nogil:
    cdef Head* head = <Head*>note.data
    if note.length < sizeof(Head) or head.size != entry.log.size:
        return False
    if not 0 <= head.rank < head.size or head.rank == entry.log.summary.rank:
        return False
    cdef Head* kept = <Head*>entry.notes[head.rank].data
    if kept != NULL and kept.made_at > head.made_at and not memcmp(kept.card, head.card, CARD):
        return False  # it was held up on the way, and a later one has overtaken it
    memcpy(entry.placed + head.rank * CARD, head.card, CARD)
    entry.notes[head.rank] = note
    free(kept)  # only now, so that a child that is forked meanwhile cannot free it again
    entry.has_heard_remarks |= head.lengths[<int>REMARKS] != 0
    entry.notes_taken += 1
    return True


cdef char* put_waits(Head* head, const Entry* asked, char* end) noexcept nogil:
    """The other communicators in which this process may be waiting, or has given up waiting."""
    cdef Entry* entry = first
    cdef Wait wait
    memset(&wait, 0, sizeof(Wait))
    while entry != NULL:
        summary = &entry.log.summary
        head.calls += summary.number
        if entry != asked and (
            entry.waited_until or summary.state == ACTIVE and summary.finished < summary.number
        ):
            wait.seconds_ago = clock() - entry.waited_until if entry.waited_until else 0
            memcpy(wait.card, own_card(entry), CARD)
            end = put(head, ELSEWHERE, end, Blob(<char*>&wait, sizeof(Wait)))
        entry = entry.next
    return end


cdef char* put(Head* head, int part, char* end, Blob blob) noexcept nogil:
    if blob.length:
        memcpy(end, blob.data, blob.length)
    head.lengths[part] += blob.length
    return end + blob.length


cdef Blob answer(const Entry* entry, bint with_cards, int asker) noexcept nogil:
    """A length and the statement. Needs the mutex. Its data is NULL if memory ran out."""
    cdef Blob placed = Blob(entry.placed, entry.log.size * CARD)
    cdef size_t room = longest_report(entry.log.size) + entry.remarks.length + meetings.length
    cdef Entry* other = first
    while other != NULL:
        room, other = room + sizeof(Wait), other.next
    if with_cards:
        room += placed.length + entry.unplaced.length
    if asker != NOBODY:
        room += sizeof(Excerpt)
    cdef uint64_t* length = <uint64_t*>malloc(sizeof(uint64_t) + sizeof(Head) + room)
    if length == NULL:
        return Blob(NULL, 0)
    cdef Head* head = <Head*>(length + 1)
    cdef char* end = <char*>(head + 1)
    memset(head, 0, sizeof(Head))
    head.made_at = clock()
    head.rank, head.size = entry.log.summary.rank, entry.log.size
    memcpy(head.card, own_card(entry), CARD)
    if asker != NOBODY:
        write_excerpt(entry.log.book, asker, entry.log.summary.state != ACTIVE, <Excerpt*>end)
        head.lengths[<int>EXCERPT], end = sizeof(Excerpt), end + sizeof(Excerpt)
    head.lengths[<int>REPORT] = write_report(entry.log, end)
    end = put(head, REMARKS, end + head.lengths[<int>REPORT], entry.remarks)
    end = put(head, MEETINGS, put_waits(head, entry, end), meetings)
    if with_cards:
        end = put(head, UNPLACED, put(head, PLACED, end, placed), entry.unplaced)
    length[0] = end - <char*>head
    return Blob(<char*>length, end - <char*>length)


@cython.no_gc
cdef class ServedHistory:
    """While this object lives, the server gives the history to any client that has the key.

    `cards` has one for each rank. The key is the one on this rank's own.
    """

    cdef Entry entry
    cdef readonly History history

    def __cinit__(self, bytes cards not None, History history not None) -> None:
        global first
        if len(cards) != history.log.size * CARD:
            raise ValueError(f"{len(cards)} bytes are not the cards of {history.log.size} ranks")
        self.history, self.entry.log = history, &history.log
        self.entry.placed = <char*>malloc(len(cards))
        self.entry.notes = <Blob*>calloc(history.log.size, sizeof(Blob))
        if self.entry.notes == NULL or self.entry.placed == NULL:
            raise MemoryError
        memcpy(self.entry.placed, <char*>cards, len(cards))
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
            free(self.entry.notes[rank].data)
        free(self.entry.notes)
        free(self.entry.placed)
        free(self.entry.unplaced.data)
        free(self.entry.remarks.data)

    @property
    def notes_taken(self) -> int:
        return self.entry.notes_taken

    @property
    def has_heard_remarks(self) -> bool:
        pthread_mutex_lock(&mutex)  # so that it covers every note that has been counted
        cdef bint has_heard = self.entry.has_heard_remarks
        pthread_mutex_unlock(&mutex)
        return has_heard

    def set_remarks(self, bytes remarks not None) -> None:
        replace(&self.entry.remarks, remarks)

    def set_unplaced(self, bytes cards not None) -> None:
        replace(&self.entry.unplaced, cards)

    def count_as_waiting(self, double seconds) -> None:
        """For so much longer, although this rank has given up."""
        self.entry.waited_until = clock() + seconds

    cdef char* _slot(self, int rank) except NULL:
        if not 0 <= rank < self.entry.log.size:
            raise IndexError(rank)
        return self.entry.placed + rank * CARD

    def card(self, int rank) -> bytes:
        cdef Blob card = Blob(self._slot(rank), CARD)
        return read(&card)

    def place(self, int rank, bytes card not None) -> None:
        """Fills a blank. A card that came with its rank's own question is never replaced."""
        cdef char* slot = self._slot(rank)
        cdef bytes blank = bytes(CARD)
        pthread_mutex_lock(&mutex)
        if len(card) == CARD and not memcmp(slot, <char*>blank, CARD):
            memcpy(slot, <char*>card, CARD)
        pthread_mutex_unlock(&mutex)

    def statement(self) -> bytes:
        pthread_mutex_lock(&mutex)
        cdef Blob made = answer(&self.entry, False, NOBODY)
        pthread_mutex_unlock(&mutex)
        if made.data == NULL:
            raise MemoryError
        try:
            return made.data[sizeof(uint64_t):made.length]
        finally:
            free(made.data)

    def notes(self) -> list[bytes]:
        """The statement that came with each rank's latest question."""
        cdef Blob* notes = self.entry.notes
        cdef int rank
        return [read(&notes[rank]) for rank in range(self.entry.log.size) if notes[rank].length]


cdef bytes read(const Blob* blob):
    """Making bytes never starts a collection, which could free an entry and need the mutex."""
    pthread_mutex_lock(&mutex)
    try:
        return blob.data[:blob.length]
    finally:
        pthread_mutex_unlock(&mutex)
