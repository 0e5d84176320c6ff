"""`cupyx.distributed`'s backend on our communicator."""

import sys
from typing import Any

from ._binding import nccl  # noqa: F401  (before cupyx, which would load an NCCL of its own)

# isort: split
import cupy
from cupyx.distributed import NCCLBackend
from cupyx.scipy import sparse

from .._base._arguments import integer, show
from .._base._errors import NcclError, UnsupportedError
from .._communicator import Communicator
from ._lent import LentError, lend


def _is_in_fortran_order(x: Any) -> bool:
    return isinstance(x, cupy.ndarray) and x.flags.f_contiguous and not x.flags.c_contiguous


def _cupy_array(caller: str, name: str, array: object) -> Any:
    if not isinstance(array, cupy.ndarray):
        raise TypeError(f"{caller}: {name} must be a CuPy array, not {show(array)}")
    return array


def _first(caller: str, name: str, array: Any, count: int) -> Any:
    """CuPy's calls may use only the start of an array."""
    if _cupy_array(caller, name, array).size < count:
        raise ValueError(
            f"{caller}: it needs {count} elements of {name}, which has {array.size}; pass a larger "
            "array"
        )
    # One that is not in C order is refused by the call.
    return array.reshape(-1)[:count] if array.size > count and array.flags.c_contiguous else array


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
        handle = self._comm._handle(function)
        handle.has_lent_calls = True
        if not isinstance(args[0], list | tuple) and not sparse.issparse(args[0]):
            try:
                self._move_dense(function, *args[:-1], stream=args[-1])
            except NcclError as error:
                raise LentError(error.code, str(error)) from None
        elif handle.nonblocking:  # CuPy does not wait for the groups that it makes of these
            raise UnsupportedError(
                f"{function}: CuPy cannot send sparse arrays on a nonblocking communicator; pass "
                "dense arrays, or use blocking=True"
            )
        else:
            super()._dispatch_arg_type(function, args)

    def _move_dense(self, name: str, x: Any, *others: Any, stream: object) -> None:
        """Makes our own call of it, with all its checks."""
        comm, size = self._source, self._n_devices
        _cupy_array(name, "the first argument", x)
        if name in ("all_gather", "reduce_scatter"):
            integer(name, "count", others[1], 0, sys.maxsize)
        for array in (x, *others[:1]):
            if _is_in_fortran_order(array):
                raise ValueError(
                    f"{name}: an array is in Fortran order, so its values would land in other "
                    "places on a rank that has C order; pass cupy.ascontiguousarray(array), or "
                    "array.T on every rank"
                )
        match name, others:
            case "all_reduce", (out, op):
                comm.all_reduce(x, _first(name, "out_array", out, x.size), op=op, stream=stream)
            case "reduce", (out, root, op):
                out = _first(name, "out_array", out, x.size) if root == self.rank else None
                comm.reduce(x, out, root=root, op=op, stream=stream)
            case "broadcast", (root,):
                comm.broadcast(x, root=root, stream=stream)
            case "reduce_scatter", (out, count, op):
                x, out = (
                    _first(name, "in_array", x, count * size),
                    _first(name, "out_array", out, count),
                )
                comm.reduce_scatter(
                    x.ravel() if x.flags.c_contiguous else x, out, op=op, stream=stream
                )
            case "all_gather", (out, count):
                x, out = (
                    _first(name, "in_array", x, count),
                    _first(name, "out_array", out, count * size),
                )
                comm.all_gather(x, out, stream=stream)
            case "send" | "recv", (peer,):
                getattr(comm, name)(x, peer, stream=stream)
            case "send_recv", (out, peer):
                peer = integer(name, "peer", peer, 0, size - 1)
                out = _cupy_array(name, "out_array", out)
                comm.sendrecv(x, out, dst=peer, src=peer, stream=stream)
            case "scatter" | "gather", (out, root):
                getattr(comm, name)(x, out, root=root, stream=stream)
            case "all_to_all", (out,):
                comm.all_to_all(x, out, stream=stream)
            case _:
                raise UnsupportedError(f"{name}: ncclink does not know this call of CuPy's")
