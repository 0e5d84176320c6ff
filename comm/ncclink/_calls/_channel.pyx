"""Moves raw bytes over a communicator, with no array library.

On NCCL its bucket is device memory and its work goes on a stream of its own, with a second for
copies that run beside it. On the host library the bucket is plain memory, and every call is
complete when it returns.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memmove

from .._bindings._call cimport OP_ALL_GATHER, OP_BROADCAST, Call, Operation, ncclSum
from .._bindings._nccl cimport nccl
from .._handle._handle cimport Handle
from ._launch cimport empty_call, launch_now

import mmap
from collections.abc import Iterable
from typing import Self

from .._base._errors import Error
from .._base._waiting import Deadline
from ._group import refuse_inside_group

DEFAULT_BUCKET = 8 << 20
# Every protocol opens with an all-gather of this size, so ranks in different ones can tell.
HEADER_BYTES = 64


cdef size_t address_of(memory) except? 0:
    cdef Py_buffer view
    PyObject_GetBuffer(memory, &view, PyBUF_SIMPLE)
    cdef size_t address = <size_t>view.buf
    PyBuffer_Release(&view)
    return address


@cython.final
cdef class Channel:
    """A context manager that holds the handle's lock, so that its calls stay together."""

    def __init__(
        self, Handle handle not None, str caller, host_memory: object = None,
        seconds: float | None = None,
    ) -> None:
        """`seconds` limits each wait, in place of the handle's timeout."""
        self.handle, self.caller, self.host_memory = handle, caller, host_memory
        self.deadline = None if seconds is None else Deadline(caller, seconds)
        self.on_gpu = not nccl.is_host

    def __enter__(self) -> Self:
        refuse_inside_group(self.caller)
        if self.on_gpu:
            if self.handle.gpu is None:
                raise Error(f"{self.caller}: the CUDA driver could not be loaded")
            self.scratch = self.handle.gpu.take_scratch()
            self.stream = self.scratch[0]
        self.handle.acquire(self.caller, self.deadline)
        self.usual_timeout = self.handle.timeout
        if self.deadline is not None and self.deadline.seconds != self.usual_timeout:
            self.handle.set_timeout(self.deadline.seconds)
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if self.on_gpu and self.handle.refusal is None:  # or NCCL may still be using them
            if self.side_scratch is not None:
                self.handle.gpu.return_scratch(self.side_scratch)
            self.handle.gpu.return_scratch(self.scratch)
            if self.buffer is not None:
                self.handle.gpu.return_buffer(self.buffer)
        if self.handle.timeout != self.usual_timeout:
            self.handle.set_timeout(self.usual_timeout)
        self.handle.lock.release()

    def reserve(self, size_t size) -> None:
        """Makes the bucket at least this large. No work on it may be unfinished."""
        if size <= self.capacity:
            return
        if self.on_gpu:
            if self.buffer is not None:
                self.handle.gpu.return_buffer(self.buffer)
            self.buffer, self.capacity = None, 0
            deadline = Deadline(self.caller, self.handle.timeout)
            self.buffer = self.handle.gpu.take_buffer(max(size, DEFAULT_BUCKET), deadline)
            self.bucket, self.capacity = self.buffer
            return
        if self.host_memory is None or <size_t>len(self.host_memory) < size:
            self.host_memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.bucket, self.capacity = address_of(self.host_memory), len(self.host_memory)

    cpdef int copy(self, size_t target, size_t source, size_t size) except -1:
        """On a GPU, `wait` before touching host memory: this would wait with no time limit."""
        if self.on_gpu:
            return self.handle.gpu.copy(target, source, size, self.stream)
        memmove(<void*>target, <void*>source, size)
        return 0

    cdef size_t side_stream(self) except 0:
        if self.side_scratch is None:
            self.side_scratch = self.handle.gpu.take_scratch()
        return self.side_scratch[0]

    cdef int stage(self, size_t target, size_t source, size_t size) except -1:
        """A `copy` that runs beside the calls. Only `wait` orders the two."""
        if self.on_gpu:
            return self.handle.gpu.copy(target, source, size, self.side_stream())
        memmove(<void*>target, <void*>source, size)
        return 0

    def follow(self, streams: Iterable[int]) -> None:
        """Puts later staging after what `streams` hold now."""
        for stream in streams if self.on_gpu else ():
            self.handle.gpu.order(stream, self.side_stream())

    def lead(self, streams: Iterable[int]) -> None:
        """Puts later work on `streams` after our staging."""
        for stream in streams if self.on_gpu else ():
            self.handle.gpu.order(self.side_stream(), stream)

    cpdef int issue(
        self, int operation, size_t send, size_t recv, size_t count, int root, object owner,
        int nccl_type=1,  # bytes
        bint is_tuned=True,
    ) except -1:
        """`operation` is the code of a collective, and `owner` keeps the memory alive."""
        cdef Call call = empty_call(self.stream)
        call.operation, call.send, call.recv = <Operation>operation, <char*>send, <char*>recv
        call.count, call.type, call.op, call.root = count, nccl_type, ncclSum, root
        call.on_stream = self.on_gpu
        if is_tuned and self.tuning is not None:
            self.tuning.apply(self.caller, &call)
        return launch_now(self.handle, self.caller, &call, owner, self.host_memory, True)

    def wait(self) -> None:
        if self.on_gpu:
            self.handle.work.note_from_any_device(self.stream, None, None)
            if self.side_scratch is not None:
                self.handle.work.note_from_any_device(self.side_stream(), None, None)
            self.handle.synchronize(Deadline(self.caller, self.handle.timeout))

    def upload(self, bytes data not None, size_t offset=0) -> None:
        self.copy(self.bucket + offset, address_of(data), len(data))

    def download(self, size_t size) -> bytearray:
        data = bytearray(size)
        self.download_to(address_of(data), size)
        return data

    cdef int download_to(self, size_t target, size_t size) except -1:
        self.wait()
        self.copy(target, self.bucket, size)
        self.wait()
        return 0

    def all_gather(self, bytes own not None) -> bytearray:
        cdef size_t size = len(own), ranks = self.handle.size, offset = size * self.handle.rank
        self.reserve(size * ranks)
        self.upload(own, offset)
        self.issue(OP_ALL_GATHER, self.bucket + offset, self.bucket, size, 0, None, 1, False)
        return self.download(size * ranks)

    def broadcast(self, bytes own not None, size_t size, int root) -> bytes | bytearray:
        """The root's `own`, which has `size` bytes."""
        cdef bint is_root = root == self.handle.rank
        if is_root and <size_t>len(own) != size:
            raise ValueError(f"{self.caller}: the message does not have {size} bytes")
        message = own if is_root else bytearray(size)
        cdef size_t start = address_of(message), done = 0, piece
        if not self.on_gpu:
            self.issue(OP_BROADCAST, start, start, size, root, message, 1, False)
            return message
        self.reserve(1)
        while done < size:
            piece = min(size - done, <size_t>DEFAULT_BUCKET)
            if is_root:
                self.copy(self.bucket, start + done, piece)
            self.issue(OP_BROADCAST, self.bucket, self.bucket, piece, root, None, 1, False)
            if is_root:
                self.wait()
            else:
                self.download_to(start + done, piece)
            done += piece
        return message
