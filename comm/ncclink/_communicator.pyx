"""`Communicator`: the public face of a handle."""

cimport cython

from ._bindings._call cimport OP_RECV, OP_SEND, Operation
from ._calls._collectives cimport collective, transfer
from ._calls._group cimport expose
from ._calls._profiling cimport is_profiling, profiled
from ._calls._tuning cimport Tuning
from ._handle._handle cimport Handle

from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Self, SupportsBytes, TypeAlias, TypeVar

from ._arrays._reading import NotAnArrayError
from ._base import _adapters, _arguments
from ._base._errors import ClosedError
from ._base._waiting import Deadline, Timeout
from ._bindings import _nccl, _newer
from ._bindings._tables import COLLECTIVES, Reduction
from ._calls import _exchange, _launch
from ._calls._group import refuse_inside_group
from ._calls._premultiplied import PremulSum
from ._handle._history import read_report
from ._handle._records import PastCall
from ._lifecycle import _children, _closing, _opening, _pausing
from ._lifecycle._registration import Registration
from ._rendezvous._invitations import by_invitation
from ._rendezvous._master import at_address
from ._rendezvous._mpi import MpiMeeting
from ._rendezvous._store import StoreMeeting
from ._transfer import _values
from ._watch._stalls import current_report


cdef extern from "collectives.h":
    const Operation OP_ALL_REDUCE, OP_BROADCAST, OP_REDUCE, OP_ALL_GATHER, OP_REDUCE_SCATTER
    const Operation OP_ALL_TO_ALL, OP_GATHER, OP_SCATTER

cdef tuple NAMES = tuple(COLLECTIVES)
Array = TypeVar("Array")
Value = TypeVar("Value")
Op: TypeAlias = Reduction | PremulSum
Sizes: TypeAlias = Collection[int] | None
Id: TypeAlias = bytes | bytearray | memoryview | SupportsBytes | Sequence[int]


def wrap(
    Handle handle not None, bint owns, lender: object = None, tuning: Any = None
) -> Communicator:
    """A view of `handle`. Exactly one view of a handle that we created `owns` it."""
    cdef Communicator comm = Communicator.__new__(Communicator)
    comm.handle, comm.owns, comm.lender, comm._tuning = handle, owns, lender, tuning
    comm.size, comm.rank, comm.device = handle.size, handle.rank, handle.device
    return comm


cpdef Handle open_handle(object comm, str caller):
    """The handle behind a usable communicator."""
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"{caller}: comm must be an ncclink.Communicator, not {_arguments.show(comm)}; "
            "ncclink.borrow makes one from another library's"
        )
    return (<Communicator>comm).open(caller)


cpdef Tuning tuning_of(object comm):
    """The config that it gives its calls, or None."""
    return (<Communicator?>comm)._tuning


def kept_by(comm: object, str caller) -> Any:
    """What `Handle.kept` has for a communicator, which may have failed or closed."""
    if not isinstance(comm, Communicator):
        open_handle(comm, caller)
    cdef Handle handle = (<Communicator>comm).handle
    if handle is None or handle.is_closed():
        return None
    return handle.kept.get(comm._origin or comm)


cdef inline tuple twice(sizes):
    return None if sizes is None else (sizes, sizes)


cdef object any_profile(str caller):
    return profiled(caller, None) if is_profiling() else nullcontext()


cdef object run_profiled(
    Handle handle, Tuning tuning, str caller, Operation operation, x, out, op, root, tuple lists,
    stream,
):
    with profiled(caller, x):
        return collective(handle, tuning, caller, operation, x, out, op, root, lists, stream, False)


@cython.final
cdef class Communicator:
    """An NCCL communicator, our own or borrowed. Every call is checked before it reaches NCCL.

    A collective queues its work on `stream`, by default the current stream of the array's library,
    and returns the array that it wrote. `out` needs the right type and number of elements, in any
    shape. Without it, a result that does not replace `x` is a new array. Parts are equal,
    unless `sizes` gives the length of each rank's along axis 0, as a list or an array that is the
    same on all ranks.

    An array must be contiguous, on this device, and no conjugate view. An output must not require
    grad while grad mode is on, and writing to a tensor that autograd has saved makes backward
    raise. Other libraries' arrays need `out` unless they have `__array_namespace__`. Those of JAX,
    TensorFlow and Arrow can only be inputs, and the CPU waits until they have been computed.

    `stream` is a torch or CuPy stream, an address, or an object with `__cuda_stream__`. Without it,
    `x` and `out` must agree on their current stream, and a Numba array follows the one that it is
    bound to. A call on a view of another library's memory is captured if either library's current
    stream is. Such a view, or an array that was captured with `stream`, then lives as long as the
    communicator.

    Whatever creates a communicator takes a `config` (anything that `Config.view` takes) and a
    `timeout` (seconds or a `timedelta`, by default ten minutes). That timeout also limits its later
    waits, unless they are given another. `device` is an index, "cuda:1", or a torch or CuPy device,
    and by default the current one.

    A `with` block closes it, or aborts it after an exception. If it is borrowed, `close` and
    `abort` only end your use of it, and its owner's keeps working.

    Threads may share it, and their calls take turns. In a forked child, it is already closed.
    """

    cdef object __weakref__
    cdef Handle handle  # None once a borrowed communicator is detached
    cdef object lender
    cdef bint owns
    cdef readonly Tuning _tuning
    cdef readonly object _origin  # what `with_config` made it from, whose references it shares
    cdef readonly int size
    """The number of ranks."""
    cdef readonly int rank
    """This rank."""
    cdef readonly int device
    """The index of the GPU."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "use Communicator.create, one of its from_ methods, ncclink.init or ncclink.borrow"
        )

    @staticmethod
    def create(
        size: int, rank: int, uid: Id | Sequence[Id], *, config: object = None,
        device: object = None, timeout: Timeout = None,
    ) -> Communicator:
        """Joins the `size` ranks that share `uid`, which comes from `unique_id`.

        A list of ids, made by different ranks and the same on all, speeds up a very large start.
        """
        size, rank = _arguments.size_and_rank("create", size, rank)
        ids = _arguments.unique_ids("create", uid, size)
        if ids is None:
            uid, start = _arguments.unique_id_bytes("create", uid), _nccl.init_rank
        else:
            _newer.require("create", "ncclCommInitRankScalable")
            uid, start = b"".join(ids), _newer.init_scalable
        handle = _opening.create("create", size, rank, uid, config, device, timeout, start)
        return wrap(handle, True)

    @staticmethod
    def create_all(
        devices: Iterable[object] | None = None, *, config: object = None, timeout: Timeout = None
    ) -> list[Communicator]:
        """Creates one communicator for each of `devices` (by default every GPU), in this process.

        One thread must make their collectives inside a `group`. Calls that wait for all ranks, such
        as `barrier` and `split`, need a thread each. You can close them in a loop.
        """
        return [wrap(handle, True) for handle in _opening.create_all(devices, config, timeout)]

    @staticmethod
    def join(
        size: int, rank: int, uid: Id, *, config: object = None, device: object = None,
        timeout: Timeout = None,
    ) -> Communicator:
        """Joins, as a new rank, a communicator whose ranks call `grow(size)`."""
        size, rank = _arguments.size_and_rank("join", size, rank)
        rank = _arguments.integer("join", "rank", rank, 1, size, "new ranks follow the others")
        uid = _arguments.unique_id_bytes("join", uid)
        return wrap(_children.join(size, rank, uid, config, device, timeout), True)

    @staticmethod
    def from_store(
        store: object, size: int, rank: int, *, name: str = "default", config: object = None,
        device: object = None, timeout: Timeout = None,
    ) -> Communicator:
        """Joins the `size` ranks that meet under `name` in a key-value store.

        `store` is a torch `Store`, or anything with `set(key, bytes)` and a `get(key)` that does
        not wait. A name can be used again, one meeting at a time.
        """
        caller = "from_store"
        size, rank = _arguments.size_and_rank(caller, size, rank)
        meeting = StoreMeeting(caller, store, size, rank, name)
        return wrap(_opening.create(caller, size, rank, meeting, config, device, timeout), True)

    @staticmethod
    def from_address(
        host: str, port: int, size: int, rank: int, *, name: str = "default",
        secret: str | None = None, config: object = None, device: object = None,
        timeout: Timeout = None,
    ) -> Communicator:
        """Joins the `size` ranks that meet at `host` and `port`, where rank 0 listens.

        A rank with another `name` or `secret` is turned away. `secret` defaults to NCCLINK_SECRET.
        A process of another torchrun or Slurm job is turned away too, and no outside process gets
        into a Slurm job, unless all ranks have a name of their own or a secret.
        """
        caller = "from_address"
        size, rank = _arguments.size_and_rank(caller, size, rank)
        meeting = at_address(host, port, size, rank, name, secret)
        return wrap(_opening.create(caller, size, rank, meeting, config, device, timeout), True)

    @staticmethod
    def from_invitation(
        text: str, size: int, rank: int, *, config: object = None, device: object = None,
        timeout: Timeout = None,
    ) -> Communicator:
        """Joins the `size` ranks that were given `text`, which rank 0 got from `invite`."""
        caller = "from_invitation"
        size, rank = _arguments.size_and_rank(caller, size, rank)
        meeting = by_invitation(text, size, rank)
        return wrap(_opening.create(caller, size, rank, meeting, config, device, timeout), True)

    @staticmethod
    def from_mpi(
        mpi_comm: object, *, config: object = None, device: object = None, timeout: Timeout = None
    ) -> Communicator:
        """Creates a communicator over the ranks of an mpi4py communicator."""
        meeting = MpiMeeting(mpi_comm)
        size, rank = meeting.size, meeting.rank
        return wrap(_opening.create("from_mpi", size, rank, meeting, config, device, timeout), True)

    @staticmethod
    def from_process_group(
        pg: object, *, config: object = None, device: object = None, timeout: Timeout = None
    ) -> Communicator:
        """Creates a new communicator over the ranks of a torch process group of any backend."""
        caller = "from_process_group"
        found = _adapters.hooks_for(pg).group_members(pg)
        if found is None:
            raise TypeError(
                f"{caller}: pg must be a torch ProcessGroup that this rank belongs to, not "
                f"{_arguments.show(pg)}; the default group is torch.distributed.group.WORLD"
            )
        store, size, rank = found
        meeting = StoreMeeting(caller, store, size, rank, caller)
        return wrap(_opening.create(caller, size, rank, meeting, config, device, timeout), True)

    @staticmethod
    def from_ptr(address: int, owner: object = None) -> Communicator:
        """Borrows the `ncclComm_t` at `address`, an int or a `c_void_p`, and keeps `owner` alive.
        """
        loan = _adapters.Loan(_arguments.address("from_ptr", address))
        cdef Handle handle = _opening.adopt("from_ptr", loan)
        if not handle.owned:  # other views, running calls and open groups need the owner too
            handle.owners[id(owner)] = owner
        return wrap(handle, False, owner)

    cdef inline Handle attached(self, str caller):
        cdef Handle handle = self.handle
        if handle is None:
            raise ClosedError(f"{caller}: this borrowed communicator is closed; borrow it again")
        if handle.refusal is not None:
            handle.require_open(caller)
        return handle

    cdef Handle unclosed(self, str caller):
        """For the calls that also serve a communicator that has failed, or is suspended."""
        if self.handle is None:
            self.attached(caller)
        self.handle.require_unclosed(caller)
        return self.handle

    cdef Handle open(self, str caller):
        cdef Handle handle = self.attached(caller)
        handle.require_open(caller)
        return handle

    cdef inline object run(self, Operation operation, x, out, op, root, tuple lists, stream):
        cdef str caller = <str>NAMES[<int>operation]
        cdef Handle handle = self.attached(caller)
        if is_profiling():
            return run_profiled(
                handle, self._tuning, caller, operation, x, out, op, root, lists, stream
            )
        return collective(
            handle, self._tuning, caller, operation, x, out, op, root, lists, stream, False
        )

    cdef inline int warn_of_config(self, str caller, Operation operation) except -1:
        return self._tuning is not None and self._tuning.applies_to(caller, <int>operation, False)

    cdef inline int move(self, Operation operation, x, peer, stream) except -1:
        cdef str caller = <str>NAMES[<int>operation]
        cdef Handle handle = self.attached(caller)
        self.warn_of_config(caller, operation)
        if is_profiling():
            with profiled(caller, x):
                return transfer(handle, caller, operation, x, peer, stream, False)
        return transfer(handle, caller, operation, x, peer, stream, False)

    @property
    def closed(self) -> bool:
        """Whether this object was closed, or the handle's owner has destroyed it."""
        return self.handle is None or self.handle.is_closed()

    def unsafe_get_ptr(self) -> int:
        """Returns the `ncclComm_t`, which is valid until its owner closes it.

        Calls through it are not in the history, so a stall no longer blames this rank for lateness.
        """
        return expose(self.open("unsafe_get_ptr"))

    def with_config(self, config: object) -> Communicator:
        """Returns a view whose collectives take `config`, a `CallConfig`. It needs NCCL 2.31.

        The view borrows this communicator, and works wherever one does. All ranks must give a
        collective the same config. It is copied, and replaces any that this object has.
        """
        cdef Handle handle = self.open("with_config")
        tuning = Tuning(handle, "with_config", config)
        cdef Communicator view = wrap(handle, False, self.lender, tuning)
        view._origin = self._origin or self
        return view

    def history(self) -> list[PastCall]:
        """Returns this rank's latest 256 calls, oldest first. It also works after a fault.

        Each has a `number`, `name`, `count`, `dtype`, and a `peer` or `root`. For a call with
        sizes, `count` is that of one row.
        """
        cdef Handle handle = self.attached("history") if self.handle is None else self.handle
        return [each.call for each in read_report(handle.history.report(), handle.size).calls]

    def diagnose(self) -> str:
        """Returns the report that a stall would have now: this rank's call, and who holds it up.

        Any thread may call it, also after a fault, and it changes nothing. It takes a few seconds
        if a rank is silent.
        """
        return current_report(self.attached("diagnose") if self.handle is None else self.handle)

    def all_reduce(
        self, x: Array, out: Array | None = None, *, op: Op = "sum", stream: object = None
    ) -> Array:
        """Reduces `x` over all ranks. The result goes to `out`, or else replaces `x`.

        Given a Python or NumPy number, it waits for the other ranks' numbers, and returns one, so
        it cannot be in a `group` or a capture. Numbers are reduced with Python's arithmetic, in the
        order of the ranks, so all get the same result. Integers stay exact, and their "avg" is a
        float only if it has a fraction. A sum of bools, NumPy's too, counts them, and "min" and
        "max" return a NaN. If all ranks pass another NumPy type, the result has that type, or
        raises `OverflowError` where an integer would wrap around.
        """
        try:
            return self.run(OP_ALL_REDUCE, x, out, op, 0, None, stream)
        except NotAnArrayError:
            if (out is not None or stream is not None) and not _values.is_number(x):
                raise
        with any_profile("all_reduce"):
            return _values.all_reduce(self.open("all_reduce"), self, x, out, op, stream)

    def broadcast(
        self, x: Array, out: Array | None = None, *, root: int, stream: object = None
    ) -> Array:
        """Copies the root's `x` to every rank's `out`, or else to its `x`."""
        return self.run(OP_BROADCAST, x, out, None, root, None, stream)

    def reduce(
        self, x: Array, out: Array | None = None, *, root: int, op: Op = "sum",
        stream: object = None,
    ) -> Array | None:
        """Reduces `x` into the root's `out`, or else its `x`. The other ranks get None."""
        return self.run(OP_REDUCE, x, out, op, root, None, stream)

    def all_gather(
        self, x: Array, out: Array | None = None, *, sizes: Sizes = None, stream: object = None
    ) -> Array:
        """Joins every rank's `x` along axis 0. `x` may be this rank's part of `out`."""
        return self.run(OP_ALL_GATHER, x, out, None, 0, twice(sizes), stream)

    def reduce_scatter(
        self, x: Array, out: Array | None = None, *, op: Op = "sum", sizes: Sizes = None,
        stream: object = None,
    ) -> Array:
        """Reduces `x`, cuts it along axis 0, and gives each rank its part.

        `out` may be this rank's part of `x`.
        """
        return self.run(OP_REDUCE_SCATTER, x, out, op, 0, twice(sizes), stream)

    def all_to_all(
        self, x: Array, out: Array | None = None, *, send_sizes: Sizes = None,
        recv_sizes: Sizes = None, stream: object = None,
    ) -> Array:
        """Cuts `x` along axis 0, sends part i to rank i, and joins the parts that arrive.

        For uneven parts, pass both the lengths of those to send and of those to receive.
        """
        lists = None if send_sizes is None and recv_sizes is None else (send_sizes, recv_sizes)
        return self.run(OP_ALL_TO_ALL, x, out, None, 0, lists, stream)

    def gather(
        self, x: Array, out: Array | None = None, *, root: int, sizes: Sizes = None,
        stream: object = None,
    ) -> Array | None:
        """Does what `all_gather` does, for the root alone. The other ranks get None."""
        return self.run(OP_GATHER, x, out, None, root, twice(sizes), stream)

    def scatter(
        self, x: Array | None, out: Array | None = None, *, root: int, sizes: Sizes = None,
        stream: object = None,
    ) -> Array:
        """Cuts the root's `x` along axis 0, and gives each rank its part.

        On other ranks `x` gives only the shape and type, and may be None if there is an `out`.
        With `sizes`, that `out` must then have the part's shape.
        """
        return self.run(OP_SCATTER, x, out, None, root, twice(sizes), stream)

    def send(self, x: object, peer: int, *, stream: object = None) -> None:
        """Sends `x` to rank `peer`. A send to this rank needs its `recv` in the same `group`."""
        self.move(OP_SEND, x, peer, stream)

    def recv(self, out: Array, peer: int, *, stream: object = None) -> Array:
        """Receives into `out` from rank `peer`, and returns it."""
        self.move(OP_RECV, out, peer, stream)
        return out

    def sendrecv(
        self, x: Array | None, out: Array | None = None, *, dst: int | None, src: int | None,
        stream: object = None,
    ) -> Array | None:
        """Sends `x` to rank `dst` while it receives into `out` from rank `src`, and returns `out`.

        A rank of None leaves that half out, and its array is not touched.
        """
        cdef Handle handle = self.open("sendrecv")
        self.warn_of_config("sendrecv", OP_SEND)
        with any_profile("sendrecv"):
            return _exchange.sendrecv(handle, x, out, dst, src, stream)

    def all_gather_object(self, value: Value) -> list[Value]:
        """Waits for every rank's `value`, and returns copies of them in the order of the ranks.

        A value is plain data, and may hold NumPy arrays and scalars, except those of objects or
        records. Nothing is pickled. The limit is 128 MiB of JSON for each rank, or 96 MiB of
        arrays. If one rank's value is refused, every rank raises, and the communicator stays
        usable. It cannot be in a `group` or a capture.
        """
        with any_profile("all_gather_object"):
            return _values.all_gather(self.open("all_gather_object"), self, value)

    def broadcast_object(self, value: Value | None, root: int = 0) -> Value:
        """Returns a copy of the root's `value`, which is as in `all_gather_object`.

        The other ranks' values are ignored. Every rank waits for all the others.
        """
        with any_profile("broadcast_object"):
            return _values.broadcast(self.open("broadcast_object"), self, value, root)

    def barrier(self, *, stream: object = None) -> None:
        """Blocks the host until every rank has called it and this rank's issued work is done.

        It raises `MismatchError` if the ranks' calls so far differ, as `close` does. It cannot be
        captured.
        """
        cdef Handle handle = self.open("barrier")
        refuse_inside_group("barrier")
        with any_profile("barrier"):
            _launch.barrier(handle, stream, Deadline("barrier", handle.timeout))

    def synchronize(self, timeout: Timeout = None) -> None:
        """Waits for the work issued on every stream, and raises NCCL's asynchronous error.

        On the default stream, and on streams that torch or CuPy created, it also waits for whatever
        you queued afterwards, as do `barrier` and `close`.
        """
        cdef Handle handle = self.open("synchronize")
        refuse_inside_group("synchronize")
        handle.synchronize(Deadline("synchronize", timeout, handle.timeout))

    def split(
        self, color: int | None, key: int | None = None, *, config: object = None,
        timeout: Timeout = None,
    ) -> Communicator | None:
        """Creates a communicator for the ranks of each `color`, ordered by `key` and then by rank.

        Every rank calls it, and one that passes None gets None. The child inherits this one's
        config unless you pass another. Both must be closed, as after `shrink` and `grow`.
        """
        child = _children.split(self.unclosed("split"), color, key, config, timeout)
        return None if child is None else wrap(child, True)

    def shrink(
        self, exclude: int | Iterable[int], *, abort: bool = False, config: object = None,
        timeout: Timeout = None,
    ) -> Communicator:
        """Creates a communicator without the ranks in `exclude`. Only the others call it.

        With `abort`, unfinished work is stopped first, and its arrays are left undefined. A rank
        that has had a timeout or an error does that in any case. With `split_share`, either every
        rank must have revoked the communicator or none.

        After a fault it first tells the ranks that it leaves out, whose own `shrink` then raises,
        also in other communicators that the survivors have not used since. Ranks that are out of
        reach cannot be told, so it raises unless the survivors outnumber them, here and in the
        largest communicator that is in use. In a tie, the side with the lowest rank goes on.
        """
        child = _children.shrink(self.unclosed("shrink"), exclude, abort, config, timeout)
        return wrap(child, True)

    def grow_id(self) -> bytes:
        """Returns the id with which new ranks `join` the next `grow`. One rank calls it.

        A `split` before that `grow` would spoil the id, and is refused.
        """
        return _children.grow_id(self.open("grow_id"))

    def grow(self, size: int, *, config: object = None, timeout: Timeout = None) -> Communicator:
        """Creates a communicator of `size` ranks: these, with their numbers, and those that `join`.
        """
        return wrap(_children.grow(self.open("grow"), size, config, timeout), True)

    def revoke(self, timeout: Timeout = None) -> None:
        """Stops running work but keeps the handle, for `shrink`, `split` or `close`.

        It needs no peer, and any thread may call it. Only the owner can revoke.
        """
        _pausing.revoke(self.unclosed("revoke"), timeout)

    def suspend(self, timeout: Timeout = None) -> None:
        """Waits for issued work, then frees most of NCCL's memory. Every rank calls it.

        It works for the owner, and on a group borrowed from torch's NCCL backend. Other calls raise
        until `resume`, and an owner's `close` resumes first. NCCL cannot suspend a communicator
        that has ever shared its resources.
        """
        _pausing.suspend(self.open("suspend"), timeout)

    def resume(self, timeout: Timeout = None) -> None:
        """Undoes `suspend`. Every rank calls it."""
        _pausing.resume(self.unclosed("resume"), timeout)

    def memory_stats(self) -> _pausing.MemoryStats:
        """Returns the `total`, `persistent` and `suspendable` bytes, and the flag `suspended`."""
        return _pausing.memory_stats(self.unclosed("memory_stats"))

    def register(self, x: object) -> Registration:
        """Registers the array `x`, so that NCCL can skip its own copies of it."""
        return Registration(self, self.open("register"), "register", x, None, None)

    def register_window(
        self, x: object, *, symmetric: bool = True, timeout: Timeout = None
    ) -> Registration:
        """Registers `x`, which comes from `empty`, as a window. Every rank calls it."""
        caller = "register_window"
        return Registration(self, self.open(caller), caller, x, int(bool(symmetric)), timeout)

    def close(self, timeout: Timeout = None) -> None:
        """Waits for issued work and destroys the handle. Every rank calls it.

        After NCCL has failed, or its work was stopped, this aborts instead.
        """
        cdef Handle handle = self.handle
        if self.owns:
            if handle.suspended:
                _pausing.resume_to_close(handle, timeout)
            if not handle.closed:
                _closing.close(handle, timeout)
        elif handle is not None:
            Deadline("close", timeout)  # refuses the same bad timeouts as an owner does
            for registration in handle.registrations[::-1]:
                if registration._view() is self:
                    registration.close()
            self.detach()
            if not handle.owned and handle.referee is not None:
                handle.referee.raise_if_unreported("close")

    def abort(self) -> None:
        """Stops running work and frees the handle, waiting ten minutes at most for NCCL.

        It needs no peer, and any thread may call it.

        Freeing waits for all the work on the GPU. So while another communicator may have unfinished
        work, this returns after a second, and the last `abort` waits for all. Where NCCL cannot use
        CUDA's virtual memory for the host, as with NCCL_CUMEM_HOST_ENABLE=0, an abort or a revoke
        also waits until the other ranks of the machine have made one, or have exited.

        Aborting also ends a `split`, `shrink` or `grow` that is still waiting. Before NCCL 2.22.3,
        their thread spins until the peer comes, as does that of a `create` that timed out. A failed
        child is freed when its parent ends, and never if the parent is borrowed.
        """
        if self.owns:
            _closing.abort(self.handle)
        else:
            self.detach()

    cdef int detach(self) except -1:
        cdef Handle handle = self.handle
        self.handle = self.lender = self._origin = None
        if handle is not None:
            handle.kept.pop(self, None)
        return 0

    def __enter__(self) -> Self:
        self.open("with")
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        unusable = self.owns and self.handle.refusal is not None and not self.handle.suspended
        if error_type is not None or unusable:
            self.abort()
            if error_type is None and self.handle.referee is not None:
                self.handle.referee.raise_if_unreported("close")
            return
        try:
            self.close()
        except BaseException:
            self.abort()
            raise

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds a communicator holds the same one."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled or copied; each process creates its own")

    def __repr__(self) -> str:
        state = "closed" if self.closed else "owned" if self.owns else "borrowed"
        if self._tuning is not None:
            state += f", with {self._tuning.config!r}"
        return f"<Communicator rank {self.rank} of {self.size}, device {self.device}, {state}>"
