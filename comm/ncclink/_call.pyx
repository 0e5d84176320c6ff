"""Turns a `Call` into NCCL calls."""

from ._nccl cimport IN_PROGRESS, SUCCESS, nccl

cdef size_t[12] TYPE_BYTES = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1]


cdef size_t block_bytes(const Call* call) noexcept nogil:
    return call.count * TYPE_BYTES[call.type]


cdef int issue(const Call* call, int size, int rank) noexcept nogil:
    cdef void* comm = call.comm
    cdef void* stream = <void*>call.stream
    cdef Operation operation = call.operation
    if operation == ALL_REDUCE:
        return nccl.all_reduce(call.send, call.recv, call.count, call.type, call.op, comm, stream)
    if operation == BROADCAST:
        return nccl.broadcast(call.send, call.recv, call.count, call.type, call.root, comm, stream)
    if operation == REDUCE:
        return nccl.reduce(
            call.send, call.recv, call.count, call.type, call.op, call.root, comm, stream
        )
    if operation == ALL_GATHER:
        return nccl.all_gather(call.send, call.recv, call.count, call.type, comm, stream)
    if operation == REDUCE_SCATTER:
        return nccl.reduce_scatter(
            call.send, call.recv, call.count, call.type, call.op, comm, stream
        )
    if operation == SEND:
        return nccl.send(call.send, call.count, call.type, call.root, comm, stream)
    if operation == RECV:
        return nccl.recv(call.recv, call.count, call.type, call.root, comm, stream)
    if operation == ALL_TO_ALL and nccl.all_to_all != NULL:
        return nccl.all_to_all(call.send, call.recv, call.count, call.type, comm, stream)
    if operation == GATHER and nccl.gather != NULL:
        return nccl.gather(call.send, call.recv, call.count, call.type, call.root, comm, stream)
    if operation == SCATTER and nccl.scatter != NULL:
        return nccl.scatter(call.send, call.recv, call.count, call.type, call.root, comm, stream)
    return issue_as_transfers(call, size, rank)


cdef inline bint failed(int result) noexcept nogil:
    return result != SUCCESS and result != IN_PROGRESS


cdef int issue_as_transfers(const Call* call, int size, int rank) noexcept nogil:
    """All-to-all, gather or scatter on an NCCL that lacks them."""
    cdef size_t block = block_bytes(call)
    cdef size_t send_step = 0 if call.operation == GATHER else block
    cdef size_t recv_step = 0 if call.operation == SCATTER else block
    cdef void* stream = <void*>call.stream
    cdef int peer, ended
    cdef int result = nccl.group_start()
    if failed(result):
        return result
    for peer in range(size):
        if not failed(result) and flows(call, rank, peer):
            result = nccl.send(
                call.send + peer * send_step, call.count, call.type, peer, call.comm, stream
            )
        if not failed(result) and flows(call, peer, rank):
            result = nccl.recv(
                call.recv + peer * recv_step, call.count, call.type, peer, call.comm, stream
            )
    ended = nccl.group_end()
    return result if failed(result) else ended


cdef inline bint flows(const Call* call, int source, int destination) noexcept nogil:
    if call.operation == GATHER:
        return destination == call.root
    return call.operation == ALL_TO_ALL or source == call.root
