"""`cupyx.distributed`'s backend on our communicator."""

from typing import Any

from ._binding import nccl  # noqa: F401  (before cupyx, which would load an NCCL of its own)

# isort: split
import cupy
from cupyx.distributed import NCCLBackend

from .._base._errors import UnsupportedError
from .._calls._group import group_for
from .._communicator import Communicator
from ._lent import lend


def _wrong_order(caller: str) -> ValueError:
    return ValueError(
        f"{caller}: an array is not contiguous in C order, so its values would land in other "
        "places; pass cupy.ascontiguousarray(array)"
    )


def _check_order(caller: str, x: Any, out: Any) -> None:
    """CuPy takes Fortran order too, and sends the memory as it lies."""
    both_fortran = x.flags.f_contiguous and out.flags.f_contiguous and x.shape == out.shape
    if not (both_fortran or (x.flags.c_contiguous and out.flags.c_contiguous)):
        raise _wrong_order(caller)


def _check_room(caller: str, x: Any, out: Any, reads: int, writes: int) -> None:
    if x.dtype != out.dtype:
        raise TypeError(f"{caller}: the arrays have the types {x.dtype} and {out.dtype}; pass one")
    if x.size < reads or out.size < writes:
        raise ValueError(
            f"{caller}: it reads {reads} elements and writes {writes}, but the arrays have "
            f"{x.size} and {out.size}; pass larger ones"
        )


class LentBackend(NCCLBackend):  # type: ignore[misc]
    def __init__(self, comm: Communicator) -> None:
        # The base would start a server and create a communicator.
        self._comm = lend(comm, "as_backend")
        self._source = comm
        self._n_devices, self.rank = comm.size, comm.rank
        self._use_mpi = False

    def barrier(self) -> None:
        self._comm._handle("barrier")
        self._source.barrier()

    def stop(self) -> None:
        """There is no server to stop, and the communicator belongs to its owner."""

    def _dispatch_arg_type(self, function: str, args: tuple[Any, ...]) -> None:
        """CuPy wraps four dense calls, and the sparse ones, in groups of its own. It neither
        waits for those on a nonblocking communicator nor ends them after an exception.
        """
        handle = self._comm._handle(function)
        if not isinstance(args[0], cupy.ndarray):
            if handle.nonblocking:
                raise UnsupportedError(
                    f"{function}: CuPy cannot send sparse arrays on a nonblocking communicator; "
                    "pass dense arrays, or use blocking=True"
                )
        elif function in ("scatter", "gather"):
            x, out, root, stream = args
            getattr(self._source, function)(x, out, root=root, stream=stream)
            return
        elif function == "all_to_all":
            x, out, stream = args
            self._source.all_to_all(x, out, stream=stream)
            return
        elif function == "send_recv":
            x, out, peer, stream = args
            self._check_contiguous(out)  # before the send is queued, which nothing can undo
            _check_order(function, x, out)
            if peer != self.rank and -out.nbytes < out.data.ptr - x.data.ptr < x.nbytes:
                raise ValueError(f"{function}: the arrays overlap; pass separate ones")
            with group_for(function):
                self.send(x, peer, stream)
                self.recv(out, peer, stream)
            return
        elif function == "all_reduce" or (function == "reduce" and args[2] == self.rank):
            _check_order(function, *args[:2])
            _check_room(function, args[0], args[1], args[0].size, args[0].size)
        elif function in ("reduce_scatter", "all_gather"):
            x, out, count = args[:3]
            if not (x.flags.c_contiguous and out.flags.c_contiguous):
                raise _wrong_order(function)
            whole = count * self._n_devices
            _check_room(
                function, x, out, *((count, whole) if "gather" in function else (whole, count))
            )
        super()._dispatch_arg_type(function, args)
