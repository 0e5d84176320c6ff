"""Where a communicator's other ranks can be asked for their histories.

Each rank brings a card to the meeting, with an address and a secret. A child communicator is found
at the same addresses, under keys that its ranks derive from those secrets.
"""

import contextlib
import hashlib
import ipaddress
import secrets
import struct
from collections.abc import Collection
from typing import NamedTuple

from .._bindings import _nccl
from .._bindings._interfaces import running_interfaces
from .._config._environment import read_variables
from .._handle._handle import Handle
from .._handle._history import ACTIVE, CUT_OFF, TIMED_OUT, read_report, report_limit
from .._handle._records import Report
from .._rendezvous import CARD_BYTES
from . import _history_server
from ._history_client import Address, Silence, ask_all

_CARD = struct.Struct(f"!16sH{CARD_BYTES - 18}s")
_NCCLS_PREFERENCE = ("ib", "^docker,lo,virbr", "docker", "lo")
_MOST_ENDED = 16
# Ended ones too, for a while: a rank that gave up first must not look dead to the others.
_all_served: list[_history_server.ServedHistory] = []


class _Card(NamedTuple):
    address: Address
    secret: bytes


class Survey(NamedTuple):
    """A rank that is in neither cannot be told."""

    reports: dict[int, Report]
    silent: dict[int, Silence]
    is_overdue: bool  # some rank has waited a whole timeout, so being behind is a fault


def _own_host() -> str | None:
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


def own_card(size: int) -> bytes:
    """Blank if this process cannot listen, which only costs the diagnosis."""
    host = _own_host() if size > 1 else None
    if host is None:
        return bytes(CARD_BYTES)
    try:
        host, port = _history_server.listen(host)
    except OSError:
        return bytes(CARD_BYTES)
    packed = ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}").packed
    return _CARD.pack(packed, port, secrets.token_bytes(CARD_BYTES))


def _read_card(packed: bytes, port: int, secret: bytes) -> _Card | None:
    host = ipaddress.IPv6Address(packed)
    return _Card((str(host.ipv4_mapped or host), port), secret) if port else None


class Directory:
    """With `by_rank`, card i is rank i's. After a split we only know that each rank has one."""

    def __init__(self, handle: Handle, cards: list[bytes], own: bytes, by_rank: bool) -> None:
        self._cards, self._own, self._by_rank = cards, own, by_rank
        self._origin = repr(handle.origin).encode()
        self._served = _history_server.ServedHistory(
            self._key(_CARD.unpack(own)[2]), handle.history
        )
        _all_served.append(self._served)
        ended = [each for each in _all_served if each.history.state != ACTIVE]
        for served in ended[:-_MOST_ENDED]:
            with contextlib.suppress(ValueError):  # another thread was first
                _all_served.remove(served)

    @staticmethod
    def from_meeting(handle: Handle, cards: bytes) -> "Directory":
        listed = [cards[at : at + CARD_BYTES] for at in range(0, len(cards), CARD_BYTES)]
        return Directory(handle, listed, listed[handle.rank], True)

    def for_child(self, child: Handle, without: Collection[int] | None) -> "Directory":
        """`without` lists our ranks that the child lacks, and is None if we cannot know."""
        cards, by_rank = self._cards, self._by_rank and without is not None
        if by_rank and without:
            cards = [card for rank, card in enumerate(cards) if rank not in without]
        if without is not None and not without:  # those who join a grow have been to no meeting
            cards = cards + [bytes(CARD_BYTES)] * max(child.size - len(cards), 1)
        return Directory(child, cards, self._own, by_rank)

    def _key(self, secret: bytes) -> bytes:
        return hashlib.sha256(secret + self._origin).digest()[: _history_server.KEY_BYTES]

    def survey(self, own: bytes, size: int, timed_out: bool) -> Survey:
        """`own` is this rank's report."""
        cards = {
            place: _read_card(*_CARD.unpack(packed))
            for place, packed in enumerate(self._cards)
            if packed != self._own or not any(packed)
        }
        questions = {
            place: (card.address, _history_server.question(self._key(card.secret), own))
            for place, card in cards.items()
            if card is not None
        }
        outcomes = ask_all(questions, report_limit(size))
        answers = [each for each in outcomes.values() if isinstance(each, bytes)]
        reports = {each.rank: each for data in (*answers, own) if (each := read_report(data, size))}
        for rank in set(range(size)) - reports.keys():  # it may have stalled too, and then exited
            note = read_report(self._served.note_from(rank), size)
            if note is not None and note.state in (TIMED_OUT, CUT_OFF):
                reports[rank] = note
        is_overdue = timed_out or any(each.state == TIMED_OUT for each in reports.values())
        silences = {place: each for place, each in outcomes.items() if isinstance(each, Silence)}
        unheard = set(range(size)) - reports.keys()
        if self._is_cut_off(questions, silences):
            silent = {}
        elif self._by_rank:
            otherwise = dict.fromkeys(questions if is_overdue else (), Silence.UNEXPLAINED)
            silent = {
                rank: each for rank, each in (otherwise | silences).items() if rank in unheard
            }
        elif None in cards.values() or not (is_overdue or len(unheard) <= len(silences)):
            silent = {}
        else:
            kinds = set(silences.values())
            silent = dict.fromkeys(unheard, kinds.pop() if len(kinds) == 1 else Silence.UNEXPLAINED)
        return Survey(reports, silent, is_overdue)

    def _is_cut_off(
        self, questions: dict[int, tuple[Address, bytes]], silences: dict[int, Silence]
    ) -> bool:
        """If several machines are out of reach, and no other is within it, ours may be at fault."""
        own = _read_card(*_CARD.unpack(self._own))
        hosts = {place: address[0] for place, (address, _) in questions.items()}
        others = {place: host for place, host in hosts.items() if not own or host != own.address[0]}
        return len(set(others.values())) > 1 and all(
            silences.get(place) is Silence.UNREACHABLE for place in others
        )
