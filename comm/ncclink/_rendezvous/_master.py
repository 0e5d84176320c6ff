"""Meets at an address: in torch's store if that has the port, or else over our own socket."""

import contextlib
import os
import sys
from functools import partial

from .._base._adapters import hooks_of
from .._base._arguments import integer, show
from .._base._waiting import Deadline, run_on_helper
from . import _tcp
from ._addresses import Address, PortError, bind, read_host, try_connecting
from ._hello import DEFAULT_NAME, LONGEST_NAME, Hello
from ._launchers import RUN_ID, read_job, read_port
from ._outcome import Meeting, Outcome
from ._secrets import read_secret
from ._store import StoreMeeting


def at_address(
    host: object, port: object, size: int, rank: int, name: object, secret: object
) -> Meeting:
    caller = "from_address"
    master = read_host(caller, "host", host), integer(caller, "port", port, 1, 65535)
    if not isinstance(name, str):
        raise TypeError(f"{caller}: name must be a str, not {show(name)}")
    if len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"{caller}: name is too long; pass at most {LONGEST_NAME} bytes")
    return partial(
        _tcp.meet, master, Hello(size, rank, name, read_job()), read_secret(caller, secret)
    )


def torch_world() -> object:
    """torch's default group, if it exists."""
    distributed = sys.modules.get("torch.distributed")
    exists = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if distributed and exists else None


def at_master(size: int, rank: int, secret: bytes) -> Meeting:
    port, job = read_port(size), read_job((size, rank))
    master = read_host("init", "MASTER_ADDR", os.environ["MASTER_ADDR"]), port
    agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not agent_serves and torch_world() is None:
        return partial(_tcp.meet, master, Hello(size, rank, DEFAULT_NAME, job), secret)
    # Jobs that come to one store do not see each other. Those of torchrun's may span Slurm jobs.
    job_id = job.get(RUN_ID) if agent_serves else next(iter(job.values()), None)
    name, kept = f"init/{job_id}" if job_id else "init", []

    def meet(deadline: Deadline, entry: bytes) -> Outcome:
        store = _open_store(master, rank == 0 and not agent_serves, deadline)
        kept.append(store)  # rank 0's must last until all ranks have joined
        return StoreMeeting("init", store, size, rank, name, secret)(deadline, entry)

    return meet


def _open_store(master: Address, serves: bool, deadline: Deadline) -> object:
    torch = hooks_of("torch")
    if serves:
        # If the port is taken, it may be by a store of this process, which torch shares with us.
        with contextlib.suppress(PortError):
            listener, *others = bind(master, deadline)
            for each in others:
                each.close()
            return torch.store_on(*master, listener.detach())
    else:
        while (connection := try_connecting(master, deadline)) is None:
            pass
        connection.close()
    # torch's own wait ignores Ctrl-C, and has no end if the server is silent.
    return run_on_helper(
        lambda _: torch.master_store(master, serves, deadline.remaining()),
        deadline,
        f"torch's store to answer at {master[0]}:{master[1]}",
    )
