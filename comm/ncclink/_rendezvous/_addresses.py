"""Rank 0's address: reading it, listening there and nowhere else, and reaching it."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
from functools import partial
from typing import Any

from .._base._arguments import show
from .._base._errors import Error, LibraryError
from .._base._waiting import Deadline, run_on_helper
from .._bindings import _nccl
from .._bindings._interfaces import running_interfaces
from .._config._environment import read_variables

_NCCLS_PREFERENCE = ("ib", "^docker,lo,virbr", "docker", "lo")
_NOT_THIS_MACHINES = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
_CONNECT_SECONDS = 1.0

Address = tuple[str, int]


class PortError(Error):
    """Rank 0's port is taken, or forbidden."""


def read_host(caller: str, name: str, given: object) -> str:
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


def own_host() -> str | None:
    """On the interface that NCCL chooses, where the ranks must be able to reach each other."""
    try:
        if _nccl.is_host():
            return "127.0.0.1"
        variables = {name: each.text for name, each in read_variables(_nccl.version()).items()}
    except LibraryError:  # ops on a torch group need no NCCL
        variables = dict(os.environ)
    is_ipv6 = {"AF_INET": False, "AF_INET6": True}.get(variables.get("NCCL_SOCKET_FAMILY", ""))
    interfaces, chosen = running_interfaces(), variables.get("NCCL_SOCKET_IFNAME")
    for rule in [chosen] if chosen else _NCCLS_PREFERENCE:
        is_exact = rule.removeprefix("^").startswith("=")
        names = tuple(each.partition(":")[0] for each in rule.lstrip("^=").split(",") if each)
        for name, host in interfaces:
            is_listed = name in names if is_exact else name.startswith(names)
            if is_listed != rule.startswith("^") and is_ipv6 in (None, ":" in host):
                return None if "%" in host else host  # a link's own address means nothing elsewhere
    return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_own_name(host: str) -> bool:
    given, own = (name.lower().partition(".")[0] for name in (host, socket.gethostname()))
    return given == own != "localhost"


def _is_name(host: str) -> bool:
    return re.fullmatch(r"[\d.]+|.*:.*|localhost", host, re.IGNORECASE) is None


def _resolve(master: Address, deadline: Deadline) -> list[Any]:
    """The socket addresses that rank 0 listens on. It waits for a name that is not known yet."""
    awaited, found = f"the name {master[0]} to resolve", None
    look_up = partial(socket.getaddrinfo, *master, type=socket.SOCK_STREAM)
    while not found:
        try:
            may_block = _is_name(master[0])
            found = (
                run_on_helper(lambda _: look_up(), deadline, awaited) if may_block else look_up()
            )
        except socket.gaierror as error:
            deadline.pause(f"{awaited} ({error.strerror})")
    places: list[Any] = list(dict.fromkeys(each[4] for each in found))
    if _is_own_name(master[0]) and any(is_loopback(place[0]) for place in places):
        # Debian gives a machine's name to a loopback address, on that machine alone. The others
        # know the name by one of its real addresses, and nothing here tells us which.
        return [("::" if socket.has_dualstack_ipv6() else "0.0.0.0", master[1])]
    return places


def bind(master: Address, deadline: Deadline) -> list[socket.socket]:
    """A listening socket for each of this machine's addresses that `master` names.

    With port 0 they do not listen, and only reserve a free port until they get `SO_REUSEADDR`.
    """
    (host, port), bound = master, list[socket.socket]()
    is_free_port = port == 0
    with contextlib.ExitStack() as unless_done:
        for address, _, *scope in (places := _resolve(master, deadline)):
            try:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                server = unless_done.enter_context(socket.socket(family))
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not is_free_port)
                if address == "::":
                    server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
                server.bind((address, port, *scope))
                if not is_free_port:
                    server.listen(socket.SOMAXCONN)
            except OSError as error:
                if error.errno not in _NOT_THIS_MACHINES:
                    raise PortError(error.strerror) from None
            else:
                bound.append(server)
                port = server.getsockname()[1]
        if not bound:
            raise ValueError(
                f"{deadline.caller}: rank 0 cannot listen at {host}, since {places[0][0]} is not "
                "an address of its machine; start rank 0 on that machine, or if the address is "
                "forwarded to this one, give rank 0 alone its own address, or 0.0.0.0 for all"
            )
        unless_done.pop_all()
    return bound


def reserve(host: str | None, deadline: Deadline) -> tuple[Address, list[socket.socket]]:
    """A free port, by default at this machine's address on NCCL's interface."""
    if (host := host or own_host()) is None:
        raise ValueError(
            f"{deadline.caller}: NCCL's interface has no address at which others can reach rank 0; "
            "set NCCL_SOCKET_IFNAME to one that has"
        )
    reserved = bind((host, 0), deadline)
    return (host, reserved[0].getsockname()[1]), reserved


def try_connecting(master: Address, deadline: Deadline) -> socket.socket | None:
    """One turn of waiting for rank 0."""
    host, port = master
    try:
        return socket.create_connection(master, _CONNECT_SECONDS)
    except OSError as error:
        hint = f"; check that rank 0's machine does not resolve {host} to loopback, or elsewhere"
        may_be_elsewhere = _is_name(host) and isinstance(error, ConnectionRefusedError)
        deadline.pause(f"rank 0 to listen at {host}:{port} ({error})" + hint * may_be_elsewhere)
        return None
