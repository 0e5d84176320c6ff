"""`cupyx.distributed`'s backend on our communicator."""

from typing import Any

from ._binding import nccl  # noqa: F401  (before cupyx, which would load an NCCL of its own)

# isort: split
import cupy
from cupyx.distributed import NCCLBackend

from .._base._errors import UnsupportedError
from .._calls._group import group
from .._communicator import Communicator
from ._lent import lend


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
            with group():
                self.send(x, peer, stream)
                self.recv(out, peer, stream)
            return
        super()._dispatch_arg_type(function, args)
