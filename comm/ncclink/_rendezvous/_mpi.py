"""Meets over an mpi4py communicator."""

import array
import itertools
import sys
from typing import Any

from .._base._arguments import show
from .._base._errors import Error
from .._base._waiting import Deadline
from ._outcome import LONGEST_ENTRY, Outcome, conclude, longest_outcome, read_outcome

_unfinished: list[object] = []  # MPI cannot cancel a collective, and may still write its buffers


class MpiMeeting:
    def __init__(self, comm: Any) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or not isinstance(comm, mpi.Comm):
            raise TypeError(
                f"from_mpi: mpi_comm must be an mpi4py communicator, not {show(comm)}; pass "
                "MPI.COMM_WORLD for all ranks"
            )
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise ValueError("from_mpi: MPI is not initialised, or has been finalised")
        if not comm or comm.Is_inter():
            raise ValueError(
                "from_mpi: mpi_comm is null or an intercommunicator; pass one that has this rank "
                "and all its peers"
            )
        self._comm, self.size, self.rank = comm, comm.Get_size(), comm.Get_rank()

    def __call__(self, deadline: Deadline, entry: bytes) -> Outcome:
        entries = self._gather(entry, deadline)
        packed = conclude(entries).packed() if self.rank == 0 else b""
        length = array.array("i", [len(packed)])
        self._complete(self._comm.Ibcast(length, 0), length, deadline)
        if not 0 <= length[0] <= longest_outcome(self.size):
            raise _out_of_step()
        data = bytearray(packed or length[0])
        self._complete(self._comm.Ibcast(data, 0), data, deadline)
        if (outcome := read_outcome(bytes(data), self.size)) is None:
            raise _out_of_step()
        return outcome

    def _gather(self, entry: bytes, deadline: Deadline) -> list[bytes]:
        """Returns every rank's entry on rank 0, and none elsewhere."""
        own = array.array("i", [len(entry)])
        lengths = array.array("i", [0] * (self.size if self.rank == 0 else 0))
        self._complete(self._comm.Igather(own, lengths, 0), (own, lengths), deadline)
        if not all(0 <= length <= LONGEST_ENTRY for length in lengths):
            raise _out_of_step()
        data = bytearray(sum(lengths))
        into = [data, list(lengths)] if self.rank == 0 else None
        self._complete(self._comm.Igatherv(entry, into, 0), (entry, into), deadline)
        ends = itertools.accumulate(lengths, initial=0)
        return [bytes(data[start:end]) for start, end in itertools.pairwise(ends)]

    def _complete(self, request: Any, buffers: object, deadline: Deadline) -> None:
        try:
            while not request.Test():
                deadline.pause(f"all {self.size} ranks of mpi_comm to call from_mpi")
        except BaseException:
            _unfinished.append((request, buffers))
            raise


def _out_of_step() -> Error:
    return Error(
        "from_mpi: another rank is in a different call on mpi_comm; call from_mpi on all of them, "
        "with the same ncclink"
    )
