"""A card says where one rank of one communicator can be asked, and with which key."""

import hashlib
import ipaddress
import secrets
import struct

from .._rendezvous._addresses import Address, own_host
from . import _history_server
from ._history_server import KEY_BYTES

_CARD = struct.Struct(f"!16sH{KEY_BYTES}s")
BLANK = bytes(_CARD.size)  # for a rank that cannot be asked
NOWHERE = b"\xff" * 16 + bytes(2)  # in place of the address, where ranks cannot ask each other


def own_card(size: int) -> bytes:
    """Blank if this process cannot listen, which only costs the diagnosis."""
    host = own_host() if size > 1 else None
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
