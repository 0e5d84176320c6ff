"""Rank 0's address: reading it, listening there and nowhere else, and reaching it."""

import contextlib
import errno
import ipaddress
import re
import socket
from typing import Any

from .._base._arguments import show
from .._base._errors import Error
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
    if _nccl.is_host():
        return "127.0.0.1"
    variables = {name: each.text for name, each in read_variables(_nccl.version()).items()}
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


def _resolve(master: Address, deadline: Deadline) -> list[Any]:
    """The socket addresses that rank 0 listens on. It waits for a name that is not known yet."""
    awaited = f"the name {master[0]} to resolve"
    while True:
        try:
            found = run_on_helper(
                lambda _: socket.getaddrinfo(*master, type=socket.SOCK_STREAM), deadline, awaited
            )
            break
        except socket.gaierror as error:
            deadline.pause(f"{awaited} ({error.strerror})")
    places: list[Any] = list(dict.fromkeys(each[4] for each in found))
    if _is_own_name(master[0]) and any(is_loopback(place[0]) for place in places):
        # Debian gives a machine's name to a loopback address, on that machine alone. The others
        # know the name by one of its real addresses, and nothing here tells us which.
        return [("::" if socket.has_dualstack_ipv6() else "0.0.0.0", master[1])]
    return places


def bind(master: Address, deadline: Deadline) -> list[socket.socket]:
    """A socket for each of this machine's addresses that `master` names. Port 0 takes a free one.

    A free port stays reserved until its socket is closed, or given `SO_REUSEADDR`.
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


def try_connecting(master: Address, deadline: Deadline) -> socket.socket | None:
    """One turn of waiting for rank 0."""
    host, port = master
    try:
        return socket.create_connection(master, _CONNECT_SECONDS)
    except OSError as error:
        is_name = re.fullmatch(r"[\d.]+|.*:.*|localhost", host) is None
        hint = f"; check that rank 0's machine does not resolve {host} to loopback, or elsewhere"
        is_refused = isinstance(error, ConnectionRefusedError)
        deadline.pause(
            f"rank 0 to listen at {host}:{port} ({error})" + hint * (is_name and is_refused)
        )
        return None
