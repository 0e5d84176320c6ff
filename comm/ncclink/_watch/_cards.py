"""A card says where one rank of one communicator can be asked, and with which key."""

import hashlib
import ipaddress
import os
import secrets
import struct

from .._base._errors import LibraryError
from .._bindings import _nccl
from .._bindings._interfaces import running_interfaces
from .._config._environment import read_variables
from . import _history_server
from ._history_client import Address
from ._history_server import KEY_BYTES

_CARD = struct.Struct(f"!16sH{KEY_BYTES}s")
BLANK = bytes(_CARD.size)  # for a rank that cannot be asked
_NCCLS_PREFERENCE = ("ib", "^docker,lo,virbr", "docker", "lo")


def _own_host() -> str | None:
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


def own_card(size: int) -> bytes:
    """Blank if this process cannot listen, which only costs the diagnosis."""
    host = _own_host() if size > 1 else None
    if host is None:
        return BLANK
    try:
        host, port = _history_server.listen(host)
    except OSError:
        return BLANK
    packed = ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}").packed
    return _CARD.pack(packed, port, secrets.token_bytes(KEY_BYTES))


def address_of(card: bytes) -> Address:
    """It is the same on all the cards of one process."""
    packed, port, _ = _CARD.unpack(card)
    host = ipaddress.IPv6Address(packed)
    return str(host.ipv4_mapped or host), port


def derive(card: bytes, occasion: object) -> bytes:
    """The same rank's card in the child that is made on this occasion."""
    if card == BLANK:
        return BLANK
    key = hashlib.sha256(card + repr(occasion).encode()).digest()[:KEY_BYTES]
    return card[:-KEY_BYTES] + key


def listed(cards: bytes) -> list[bytes]:
    return [cards[at : at + _CARD.size] for at in range(0, len(cards) - _CARD.size + 1, _CARD.size)]
