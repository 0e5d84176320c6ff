/* How ranks find each other. Rank 0 listens on an abstract socket named after the id, and hands
 * an anonymous memory file to peers of the same user. Neither has a name in any file system, so
 * the kernel frees both however the ranks end. */
#include "host.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define ID_MAGIC 0x316b6e696c63636eull
#define RING_BUDGET (32 << 20)
#define REMEMBERED_IDS 256
#define MEMFD_CLOEXEC 1

typedef struct { int rank, size, max_ctas; } Hello;
typedef struct { ncclResult_t result; char text[MESSAGE_BYTES]; } Welcome;
typedef union { struct cmsghdr header; char space[CMSG_SPACE(sizeof(int))]; } Attachment;

typedef struct {
    Comm *comm;
    const Comm *canceller;
    Id id;
    struct sockaddr_un address;
} Meeting;

static _Atomic uint64_t spent[REMEMBERED_IDS];
static _Atomic unsigned spent_count;

static ncclResult_t system_failure(const char *what) {
    return fail(ncclSystemError, "the host library's %s failed: %s", what, strerror(errno));
}

ncclResult_t make_id(Id *id) {
    *id = (Id){.magic = ID_MAGIC, .creator = find_process(getpid())};
    if (getrandom(&id->token, sizeof id->token, 0) < 0) return system_failure("getrandom");
    return ncclSuccess;
}

/* Sizes the segment; its pages are only backed once they are touched. */
static ncclResult_t map_segment(Comm *comm, int memory) {
    size_t ranks = comm->size, pairs = ranks * ranks;
    comm->chunk_bytes = 64 * 1024;
    while (pairs * RING_CHUNKS * comm->chunk_bytes > RING_BUDGET) comm->chunk_bytes /= 2;
    size_t channels = sizeof(Segment) + ranks * sizeof(Member);
    size_t slots = channels + pairs * sizeof(Channel);
    size_t rings = slots + 2 * ranks * SLOT_BYTES;
    size_t bytes = rings + pairs * RING_CHUNKS * comm->chunk_bytes;

    if (comm->rank == 0 && ftruncate(memory, bytes) != 0) return system_failure("ftruncate");
    char *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (base == MAP_FAILED) return system_failure("mmap");
    madvise(base, bytes, MADV_DONTFORK);
    comm->segment_bytes = bytes;
    comm->channels = (Channel *)(base + channels);
    comm->slots = base + slots;
    comm->rings = base + rings;
    comm->segment = (Segment *)base;
    return ncclSuccess;
}

static ncclResult_t check_cancelled(const Meeting *meeting) {
    if (meeting->canceller->cancelled || meeting->canceller->stopping)
        return fail(ncclInternalError, "the communicator was aborted");
    if (interrupted()) return fail(ncclSystemError, "interrupted while waiting for ranks to join");
    return ncclSuccess;
}

/* NCCL's ranks meet inside the process that made the id, so that one must outlast the meeting. */
static ncclResult_t check_still_open(const Meeting *meeting) {
    TRY(check_cancelled(meeting));
    if (process_alive(meeting->id.creator)) return ncclSuccess;
    return fail(ncclRemoteError, "the process that made the unique id has exited");
}

static ncclResult_t await_readable(const Meeting *meeting, int socket) {
    struct pollfd waiter = {socket, POLLIN, 0};
    while (poll(&waiter, 1, CHECK_MS) <= 0) TRY(check_cancelled(meeting));
    return ncclSuccess;
}

/* Returns the pid at the other end, or 0 if it belongs to another user. */
static int trusted_pid(int socket) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return 0;
    return peer.uid == geteuid() ? peer.pid : 0;
}

static void send_welcome(int socket, ncclResult_t result, int memory) {
    Welcome welcome = {.result = result};
    Attachment attachment = {.header = {.cmsg_len = CMSG_LEN(sizeof memory),
                                        .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec body = {&welcome, sizeof welcome};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    if (result == ncclSuccess) {
        memcpy(CMSG_DATA(&attachment.header), &memory, sizeof memory);
        message.msg_control = &attachment;
        message.msg_controllen = sizeof attachment;
    } else {
        strcpy(welcome.text, thread_error());
    }
    sendmsg(socket, &message, MSG_NOSIGNAL);
}

static ncclResult_t admit(const Meeting *meeting, int socket, int pid) {
    Comm *comm = meeting->comm;
    Hello hello;
    TRY(await_readable(meeting, socket));
    if (recv(socket, &hello, sizeof hello, 0) != sizeof hello)
        return fail(ncclRemoteError, "a peer left while the ranks were joining");
    if (hello.size != comm->size)
        return fail(ncclInvalidUsage, "the ranks disagree on their number: rank 0 says %d and "
                                      "rank %d says %d", comm->size, hello.rank, hello.size);
    Member *member = &comm->segment->members[(unsigned)hello.rank % comm->size];
    if (member->max_ctas)
        return fail(ncclInvalidUsage, "two callers both claim rank %d", hello.rank);
    member->max_ctas = hello.max_ctas;
    member->process = find_process(pid);
    return ncclSuccess;
}

/* sockets[0] is the listener; the others are filled in as peers arrive. */
static ncclResult_t gather_peers(const Meeting *meeting, struct pollfd *sockets, int *count) {
    while (*count < meeting->comm->size) {
        if (poll(sockets, *count, CHECK_MS) <= 0) {
            TRY(check_still_open(meeting));
            continue;
        }
        if (!sockets[0].revents)
            return fail(ncclRemoteError, "a peer left while the ranks were joining");
        int socket = accept4(sockets[0].fd, NULL, NULL, SOCK_CLOEXEC);
        if (socket < 0) return system_failure("accept");
        int pid = trusted_pid(socket);
        if (!pid) {
            close(socket);
            continue;
        }
        sockets[(*count)++] = (struct pollfd){socket, POLLIN, 0};
        TRY(admit(meeting, socket, pid));
    }
    return ncclSuccess;
}

static ncclResult_t lead(const Meeting *meeting, int listener) {
    Comm *comm = meeting->comm;
    if (listen(listener, MAX_RANKS) != 0) return system_failure("listen");
    int memory = syscall(SYS_memfd_create, "ncclink-host", MEMFD_CLOEXEC);
    if (memory < 0) return system_failure("memfd_create");

    struct pollfd sockets[MAX_RANKS] = {{listener, POLLIN, 0}};
    int count = 1;
    ncclResult_t result = map_segment(comm, memory);
    if (result == ncclSuccess) {
        comm->segment->members[0].max_ctas = comm->settings.max_ctas;
        comm->segment->members[0].process = find_process(getpid());
        result = gather_peers(meeting, sockets, &count);
    }
    for (int i = 1; i < count; i++) {
        send_welcome(sockets[i].fd, result, memory);
        close(sockets[i].fd);
    }
    close(memory);
    return result;
}

static ncclResult_t follow(const Meeting *meeting, int socket) {
    Comm *comm = meeting->comm;
    for (int nap_us = 50;
         connect(socket, (struct sockaddr *)&meeting->address, sizeof meeting->address) != 0;
         nap_us *= nap_us < CHECK_MS * 500 ? 2 : 1) {
        if (errno != ECONNREFUSED && errno != EINTR) return system_failure("connect");
        TRY(check_still_open(meeting));
        usleep(nap_us);
    }
    if (!trusted_pid(socket))
        return fail(ncclInvalidUsage, "rank 0 belongs to another user or container");
    Hello hello = {comm->rank, comm->size, comm->settings.max_ctas};
    send(socket, &hello, sizeof hello, MSG_NOSIGNAL);
    TRY(await_readable(meeting, socket));

    Welcome welcome;
    Attachment attachment;
    struct iovec body = {&welcome, sizeof welcome};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1, .msg_control = &attachment,
                             .msg_controllen = sizeof attachment};
    if (recvmsg(socket, &message, MSG_CMSG_CLOEXEC) != sizeof welcome)
        return fail(ncclRemoteError, "peer rank 0 left while the ranks were joining");
    if (welcome.result != ncclSuccess) return fail(welcome.result, "%s", welcome.text);
    if (!message.msg_controllen) return fail(ncclSystemError, "too many open files");
    int memory;
    memcpy(&memory, CMSG_DATA(&attachment.header), sizeof memory);
    ncclResult_t result = map_segment(comm, memory);
    close(memory);
    return result;
}

/* Aborting `canceller` ends the wait: it is `comm` itself, or the parent in a split. */
ncclResult_t join(Comm *comm, Id id, const Comm *canceller) {
    if (id.magic != ID_MAGIC)
        return fail(ncclInvalidArgument, "the unique id was not made by the host library");
    if (!comm->settings.has_network)
        return fail(ncclInvalidUsage, "unknown network name; the host library has only Socket");
    uint64_t claim = id.token + comm->rank;
    for (int i = 0; i < REMEMBERED_IDS; i++)
        if (spent[i] == claim) return fail(ncclRemoteError, "the unique id was already used");

    Meeting meeting = {comm, canceller, id, {.sun_family = AF_UNIX}};
    sprintf(meeting.address.sun_path + 1, "ncclink-%016llx", (unsigned long long)id.token);
    TRY(check_still_open(&meeting));
    int own = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (own < 0) return system_failure("socket");
    /* A second rank 0 cannot bind. It follows, and the first then refuses them both. */
    bool leads = comm->rank == 0 &&
                 bind(own, (struct sockaddr *)&meeting.address, sizeof meeting.address) == 0;
    ncclResult_t result = leads ? lead(&meeting, own) : follow(&meeting, own);
    close(own);
    if (result == ncclSuccess) {
        comm->token = id.token;
        spent[spent_count++ % REMEMBERED_IDS] = claim;
    } else if (comm->segment) {
        munmap(comm->segment, comm->segment_bytes);
        comm->segment = NULL;
    }
    return result;
}
