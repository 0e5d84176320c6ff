"""Starts the backend's calls, on the streams that torch's NCCL backend would use.

A synchronous call goes on the current stream, and an asynchronous one on the group's side stream.
"""

cimport cython

from ..._arrays._kind cimport CONJUGATE, HOST, NEGATIVE, STRIDED, Array
from ..._arrays._reading cimport SHAPE_ONLY, kind_of, read_array
from ..._bindings._call cimport OP_BARRIER, OP_RECV, OP_SEND, Operation
from ..._bindings._cuda cimport Device
from ..._calls._collectives cimport collective, transfer
from ..._calls._group cimport current_group, open_groups
from ..._calls._tuning cimport Tuning
from ..._communicator cimport open_handle, tuning_of
from ..._handle._handle cimport Handle

import os
from collections.abc import Callable, Sequence

import torch

from ..._base._errors import ClosedError, NcclError, UnsupportedError
from ..._bindings._cuda import Event, open_device
from ..._bindings._devices import gpu_count
from ..._bindings._tables import COLLECTIVES
from ..._calls._group import group_for
from ..._calls._launch import hold_until_done, start_barrier
from ..._communicator import Communicator
from ..._config._config import CallConfig
from ..._config._use import from_other_library

cdef int MOST_TUNINGS = 64
cdef dict CODES = {name: each.code for name, each in COLLECTIVES.items()}
cdef tuple SMALL_INTEGERS = (torch.int8, torch.uint8)
cdef set SHRINKING = {name for name, each in COLLECTIVES.items() if each.cuts and not each.joins}


@cython.final
cdef class Request:
    """One call of the communicator. `x` or `out` may be a list, which stands for its joined parts.

    `rank` is the root or the peer. `sizes` has the lengths of the input's and the output's parts.
    `whole` names the collective that is made of this transfer with its root, and of others.
    """

    cdef str name, whole
    cdef Operation operation
    cdef object x, out, op, rank, sizes
    cdef int tag
    cdef Tuning tuning

    def __init__(
        self, str name, x: object, out: object, op: object = None, rank: int = 0,
        sizes: tuple[Sequence[int], Sequence[int]] | None = None, int tag=0, str whole=None,
    ) -> None:
        self.name, self.operation, self.x, self.out = name, <Operation><int>CODES[name], x, out
        self.op, self.rank, self.sizes, self.tag, self.whole = op, rank, sizes, tag, whole

    cdef bint is_transfer(self) noexcept:
        return self.operation == OP_SEND or self.operation == OP_RECV

    cdef int issue(self, Handle handle, stream) except -1:
        x, out, name = self.x, self.out, self.name
        if self.operation == OP_BARRIER:
            start_barrier(handle, x.data_ptr(), stream.cuda_stream)
        elif self.is_transfer():
            x = out if x is None else x
            if self.tuning is not None:
                self.tuning.applies_to(name, <int>self.operation, False)  # which warns
            transfer(handle, name, self.operation, x, self.rank, stream, True, self.tag)
        else:
            if (self.sizes is not None or name in SHRINKING) and x.ndim != 1:
                x = x.view(-1)  # torch cuts these by their number of elements, not along an axis
            collective(
                handle, self.tuning, name, self.operation, x, out, self.op, self.rank, self.sizes,
                stream, True,
            )
        return 0


cdef list listed(x):
    return [] if x is None else x if type(x) is list else [x]


cdef int require_apart(str caller, list outputs) except -1:
    """A group checks the memory that NCCL writes, but results may also arrive by a copy."""
    dense = [each for each in outputs if each.layout is torch.strided and each.numel()]
    # Of a strided tensor, only the first element is compared.
    spans = sorted([(t.data_ptr(), t.nbytes if t.is_contiguous() else t.itemsize) for t in dense])
    for (start, size), (after, _) in zip(spans, spans[1:]):
        if start and after < start + size:
            raise ValueError(f"{caller}: the output tensors overlap; pass separate ones")
    return 0


@cython.final
cdef class Batch:
    """The requests that start together. Most batches are one call of the user's."""

    cdef readonly Launcher launcher
    cdef readonly str caller
    cdef readonly list unstarted, inputs, results
    cdef list storages  # held until a stream has been made to wait for the side stream
    cdef list staged  # the copies that NCCL uses in place of the user's tensors
    cdef list listeners
    cdef readonly object end  # an event on the side stream, or None if the work is not there
    cdef readonly object failure
    cdef readonly bint on_gpu

    def __cinit__(self, Launcher launcher not None, str caller) -> None:
        self.launcher, self.caller = launcher, caller
        self.unstarted, self.inputs, self.results, self.storages = [], [], [], []
        self.staged, self.listeners = [], []

    def add(self, requests: Sequence[Request], config: object = None) -> list[torch.Tensor]:
        """Returns the tensors that stand for them in a profile. `config` is torch's `config=`."""
        cdef Launcher launcher = self.launcher
        cdef Tuning tuning = launcher.tuning
        if config is not None:
            tuning = launcher.tuning_for(self.caller, config)
        cdef list inputs = [], outputs = []
        for request in requests:
            inputs += listed((<Request?>request).x)
            outputs += listed((<Request>request).out)
            (<Request>request).tuning = tuning
        if len(outputs) > 1:
            require_apart(self.caller, outputs)
        self.unstarted += requests
        self.inputs += inputs
        self.results += outputs
        return inputs or outputs

    def start(self, bint is_async=True) -> None:
        """Starts the requests that have not started yet."""
        if not self.unstarted:
            return
        cdef list requests = self.unstarted, copies = []
        self.unstarted = []
        try:
            self.launcher.begin(self.caller)
            for request in requests:
                self.stage(request, copies)
            if is_async and self.on_gpu:
                self.issue_aside(requests, copies)
            else:
                self.issue(requests, None)
                copy_back(copies)
                self.staged.clear()
        except BaseException as error:
            self.failure = error
            self.launcher.after_failure(error)
            raise
        finally:
            while self.listeners:
                self.listeners.pop()(self)

    def when_started(self, listener: Callable[[Batch], object]) -> None:
        if self.unstarted:
            self.listeners.append(listener)
        else:
            listener(self)

    cdef bint is_plain(self, str name, x) except -1:
        """Whether NCCL can use its memory as it is. It also notes a tensor on the GPU."""
        cdef Array array
        read_array(self.caller, name, x, SHAPE_ONLY, self.launcher.handle.device, &array)
        self.on_gpu |= array.device != HOST
        return array.flaw != STRIDED and array.flaw != CONJUGATE and array.flaw != NEGATIVE

    cdef int stage(self, Request request, list copies) except -1:
        """Gives the request plain memory, and lists the results that must be copied out of it."""
        x, out = request.x, request.out
        if type(x) is list:
            parts = [part.detach().reshape(-1) for part in x]
            whole = parts[0].new_empty(sum(map(len, parts)))
            request.x = torch.cat(parts, out=whole)  # with `out`, autocast leaves it alone
        if x is not None and not self.is_plain("x", request.x):
            request.x = request.x.detach().resolve_conj().resolve_neg().contiguous()
        cdef bint widens = request.op == "avg" and request.x.dtype in SMALL_INTEGERS
        widens = widens and request.x.dtype == out.dtype  # their sum would overflow
        if widens:
            request.x = request.x.to(torch.int32)
        if type(out) is list:
            lengths = [part.numel() for part in out]
            if request.x.ndim > 1 and any([part.shape != x.shape for part in out]):
                request.x = request.x.view(-1)  # so that the ranks' shapes are not compared
            request.out = out[0].new_empty(sum(lengths))
            copies += zip(out, request.out.split_with_sizes(lengths))
        elif out is x:
            request.out = request.x
        elif out is not None and (not self.is_plain("out", out) or widens):
            request.out = out.new_empty(out.shape, dtype=torch.int32 if widens else None)
        if request.x is not x:
            self.staged.append(request.x)
        if request.out is not out:
            self.staged.append(request.out)
            if type(out) is not list:
                copies.append((out, request.out))
        return 0

    cdef int issue(self, list requests, stream) except -1:
        cdef Handle handle = self.launcher.handle
        cdef Request request = requests[0]
        # A transfer needs a group to reach this rank itself.
        if len(requests) == 1 and not (request.is_transfer() and request.rank == handle.rank):
            request.issue(handle, stream)
        else:
            with group_for(self.caller):
                for request in requests:
                    request.issue(handle, stream)
        for request in requests:
            if request.whole is not None:
                handle.history.ledger.add_whole(CODES[request.whole], request.rank)
        return 0

    cdef int issue_aside(self, list requests, list copies) except -1:
        cdef Launcher launcher = self.launcher
        cdef Request request
        if launcher.side is None:
            launcher.make_side_stream()
        launcher.gpu.order(self.current_stream(), launcher.side_address)
        for request in requests:
            for tensor in listed(request.x) + listed(request.out):
                self.storages.append(tensor.untyped_storage())
        try:
            self.issue(requests, launcher.side)
            if copies:
                self.storages += [out.untyped_storage() for out, _ in copies]
                with torch.cuda.stream(launcher.side):
                    copy_back(copies)
        finally:
            self.end = launcher.side_end = Event(launcher.gpu, launcher.side_address)
            # A wait empties the list, but the user may drop the work or its group without one.
            hold_until_done(launcher.handle, launcher.side_address, self.storages)
        return 0

    cdef size_t current_stream(self) except? 0:
        cdef Array array
        cdef size_t stream = 0
        x, array.device = (self.inputs or self.results)[0], self.launcher.handle.device
        kind_of(self.caller, "x", x).own_stream(x, &array, &stream)
        return stream

    def join(self) -> None:
        """Puts the current stream's later work after this batch's, and lets go of its memory."""
        if self.end is not None:
            self.end.order(self.current_stream())
            # The copies' memory returns to the stream that made them, which may not be this one.
            for copy in self.staged:
                copy.record_stream(torch.cuda.current_stream(copy.device))
            self.storages.clear()
            self.staged.clear()
        if self.results:  # otherwise, as for a send, a later `get_future` needs them
            self.inputs.clear()

    def stream_at_end(self) -> torch.cuda.Stream:
        """A stream that waits for this batch, and not for the side stream's later work."""
        if self.end is None:
            return torch.cuda.current_stream(self.launcher.handle.device)
        if self.end is self.launcher.side_end:
            return self.launcher.side
        # torch's streams come from two shared pools. Few programs use that of high priority.
        stream = torch.cuda.Stream(self.launcher.handle.device, -1)
        self.end.order(stream.cuda_stream)
        return stream


cdef int copy_back(list copies) except -1:
    for out, staged in copies:
        out.detach().copy_(staged.view(out.shape))
    return 0


@cython.final
cdef class Launcher:
    """The backend's hold on its communicator, which is None once the group has ended."""

    cdef public object comm
    cdef readonly Handle handle
    cdef readonly bint owns, waits_block
    cdef readonly size_t launches
    cdef public bint has_reported_error  # through a future of `get_future_result`
    cdef Tuning tuning  # that of a lent view
    cdef dict tunings  # by the text of a `config=`, since checking one is slow
    cdef Device gpu
    cdef object side, side_end
    cdef size_t side_address
    cdef int priority
    cdef object __weakref__

    def __init__(self, comm: Communicator, bint owns, bint high_priority) -> None:
        self.comm, self.handle = comm, open_handle(comm, "torch.distributed")
        self.tuning, self.tunings = tuning_of(comm), {}
        self.owns, self.priority = owns, -1 if high_priority else 0
        setting = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").lower()
        self.waits_block = setting in ("1", "y", "yes", "t", "true")  # as torch reads it

    def open(self, str caller) -> Communicator:
        if self.comm is None:
            raise ClosedError(f"{caller}: this process group was destroyed")
        open_handle(self.comm, caller)
        return self.comm

    cpdef int begin(self, str caller) except -1:
        self.open(caller)
        if open_groups and current_group() is not None:
            raise UnsupportedError(
                f"{caller}: torch.distributed cannot run inside `with ncclink.group()`, since its "
                "copies and events would come before the work; move the call out, or use "
                "batch_isend_irecv"
            )
        self.launches += 1
        return 0

    cdef Tuning tuning_for(self, str caller, config):
        """torch has turned the user's config into a dict."""
        key = repr(config)
        if (tuning := self.tunings.get(key)) is None:
            tuning = Tuning(self.handle, caller, from_other_library(CallConfig, "torch", config))
            if len(self.tunings) >= MOST_TUNINGS:  # as when each step has a tag of its own
                self.tunings.clear()
            self.tunings[key] = tuning
        return tuning

    def after_failure(self, error: BaseException) -> None:
        """With blocking waits no watchdog ends a stuck kernel, so torch's backend aborts here."""
        is_fatal = isinstance(error, (TimeoutError, NcclError)) and self.handle.refusal is not None
        if is_fatal and self.waits_block and self.owns and self.comm is not None:
            self.comm.abort()

    cdef int make_side_stream(self) except -1:
        gpu_count()  # binds the driver, which the host library may have started without
        self.gpu = open_device(self.handle.device)
        side = torch.cuda.Stream(self.handle.device, self.priority)
        self.side_address, self.side = side.cuda_stream, side
        return 0
