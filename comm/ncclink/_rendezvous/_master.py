"""Meets at an address: in torch's store if that has the port, or else over our own socket."""

import contextlib
import ipaddress
import os
import re
import sys
from functools import partial

from .._base._adapters import hooks_of
from .._base._arguments import integer, show
from .._base._waiting import Deadline, run_on_helper
from . import Meeting, _tcp
from ._hello import DEFAULT_NAME, LONGEST_NAME, Hello
from ._launchers import read_job, read_port
from ._store import StoreMeeting


def _read_host(caller: str, name: str, given: object) -> str:
    """A name that does not resolve yet may do so later, so only its form is checked."""
    if not isinstance(given, str):
        raise TypeError(f"{caller}: {name} must be a str, not {show(given)}")
    host = given.strip()
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(re.sub(r"^\[(.*)\]$", r"\1", host)))
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", host):
        raise ValueError(
            f"{caller}: {name}={given!r} is not a host name or an IP address; give it alone, with "
            "no port, scheme or quotes"
        )
    return host


def at_address(host: object, port: object, size: int, rank: int, name: object) -> Meeting:
    caller = "from_address"
    master = _read_host(caller, "host", host), integer(caller, "port", port, 1, 65535)
    if not isinstance(name, str):
        raise TypeError(f"{caller}: name must be a str, not {show(name)}")
    if len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"{caller}: name is too long; pass at most {LONGEST_NAME} bytes")
    return partial(_tcp.meet, master, Hello(size, rank, name, read_job()))


def torch_world() -> object:
    """torch's default group, if it exists."""
    distributed = sys.modules.get("torch.distributed")
    exists = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if distributed and exists else None


def at_master(size: int, rank: int) -> Meeting:
    port = read_port(size)
    master = _read_host("init", "MASTER_ADDR", os.environ["MASTER_ADDR"]), port
    agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not agent_serves and torch_world() is None:
        return partial(_tcp.meet, master, Hello(size, rank, DEFAULT_NAME, read_job()))
    serves, kept = rank == 0 and not agent_serves, []

    def meet(deadline: Deadline, card: bytes) -> bytes:
        if not serves:
            _tcp.connect(master, deadline).close()
        # torch's own wait ignores Ctrl-C, and has no end if the server is silent.
        store = run_on_helper(
            lambda _: hooks_of("torch").master_store(master, serves, deadline.remaining()),
            deadline,
            f"torch's store to answer at {master[0]}:{port}",
        )
        kept.append(store)  # rank 0's must last until all ranks have joined
        return StoreMeeting("init", store, size, rank, "init")(deadline, card)

    return meet
