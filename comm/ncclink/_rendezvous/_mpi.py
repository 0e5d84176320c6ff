"""Meets over an mpi4py communicator."""

import sys
from typing import Any

from .._base._arguments import ID_BYTES, show
from .._base._waiting import Deadline
from .._bindings import _nccl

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

    def __call__(self, deadline: Deadline, card: bytes) -> bytes:
        cards = bytearray(len(card) * self.size)
        self._complete(self._comm.Iallgather(card, cards), (card, cards), deadline)
        uid = bytearray(_nccl.unique_id() if self.rank == 0 else ID_BYTES)
        self._complete(self._comm.Ibcast(uid, 0), uid, deadline)
        return bytes(uid + cards)

    def _complete(self, request: Any, buffers: object, deadline: Deadline) -> None:
        try:
            while not request.Test():
                deadline.pause(f"all {self.size} ranks of mpi_comm to call from_mpi")
        except BaseException:
            _unfinished.append((request, buffers))
            raise
