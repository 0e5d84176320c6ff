"""One round in which every rank hears every other, so that all go on or all raise.

Each rank sends a header of fixed size, then its message if it has one. Messages are JSON.
"""

import contextlib
import hashlib
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from .._base._errors import Error
from .._calls._channel import HEADER_BYTES, Channel
from .._handle._handle import Handle

MOST_BYTES = 128 << 20
_MAGIC = b"nclkref1"  # the last byte is the protocol's version
_HEADER = struct.Struct(f"<8s8s16sQ??{HEADER_BYTES - 42}x")
_MOST_LISTED, _LONGEST_LINE = 20, 500
_T = TypeVar("_T")


class Problems:
    """What this rank found wrong. It raises only once the others know, or they would wait."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.is_type_error = True
        self.cause: Exception | None = None

    def add(self, line: str, is_type_error: bool = False) -> None:
        self.lines.append(line[:_LONGEST_LINE])
        self.is_type_error &= is_type_error

    @contextlib.contextmanager
    def collected(self, caller: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_refusal = isinstance(error, TypeError | ValueError)
            text = str(error) if is_refusal else f"{type(error).__name__}: {error}"
            self.add(text.removeprefix(f"{caller}: "), isinstance(error, TypeError))
            self.cause = error


class Heard(NamedTuple):
    agreed: bool  # whether all had the same terms
    any_flag: bool
    messages: dict[int, Any]  # by rank, from those that had one


def abridged(lines: list[str]) -> list[str]:
    extra = len(lines) - _MOST_LISTED
    return lines[:_MOST_LISTED] + [f"and {extra} more"] * (extra > 0)


class Meeting:
    def __init__(self, channel: Channel, handle: Handle, caller: str, aftermath: str = "") -> None:
        """`aftermath` ends the message of any failure to communicate."""
        self._channel, self._handle, self._caller = channel, handle, caller
        self._aftermath = aftermath

    @contextlib.contextmanager
    def whole_call(self, problems: Problems) -> Iterator[None]:
        """Ctrl-C between two rounds leaves this rank out of step too."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                self._handle.mark_cut_short(self._caller, error)
            raise
        finally:
            problems.cause = None  # a cycle through its traceback would hold the values

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Around calls that the peers make too. A rank that leaves them early is out of step."""
        try:
            yield
        except BaseException as error:
            self._handle.mark_failed(error)
            self._handle.mark_cut_short(self._caller, error)
            if self._aftermath:
                if isinstance(error, Error | TimeoutError):
                    error.args = (f"{error}; {self._aftermath}",)
                else:
                    error.add_note(f"{self._caller}: {self._aftermath}")
            raise

    def hold(
        self, problems: Problems, terms: object = None, message: object = None, flag: bool = False
    ) -> Heard:
        """Raises on every rank if any has problems."""
        body = b"" if message is None else json.dumps(message, separators=(",", ":")).encode()
        if len(body) > MOST_BYTES:
            problems.add(
                f"the description takes {len(body)} bytes, and the limit is {MOST_BYTES}; use "
                "several calls, and send large data as arrays"
            )
        if problems.lines:
            body = json.dumps([problems.is_type_error, abridged(problems.lines)]).encode()
        digest = hashlib.blake2b(repr(terms).encode(), digest_size=16).digest()
        own = (_MAGIC, self._caller.encode(), digest, len(body), bool(problems.lines), flag)
        with self.in_step():
            headers = list(_HEADER.iter_unpack(self._channel.all_gather(_HEADER.pack(*own))))
        self._check(headers)
        complaints = [rank for rank, header in enumerate(headers) if header[4]]
        with self.in_step():
            bodies = {
                rank: self._channel.broadcast(body, headers[rank][3], rank)
                for rank in complaints or range(len(headers))
                if headers[rank][3]
            }
        messages = {rank: self.read(rank, json.loads, text) for rank, text in bodies.items()}
        if complaints:
            found = [self.read(rank, _read_problems, messages.get(rank)) for rank in complaints]
            lines = [
                f"on rank {rank}: {line}"
                for rank, (_, listed) in zip(complaints, found, strict=True)
                for line in listed
            ]
            raise self.refusal(lines, all(kind for kind, _ in found)) from problems.cause
        agreed = len({header[2] for header in headers}) == 1
        return Heard(agreed, any(header[5] for header in headers), messages)

    def _check(self, headers: list[tuple[Any, ...]]) -> None:
        for rank, (magic, caller, _, size, _, _) in enumerate(headers):
            if magic != _MAGIC:
                raise self.malformed(rank, "it is in another call, or of another ncclink version")
            if size > MOST_BYTES:
                raise self.malformed(rank, f"it has {size} bytes, and the limit is {MOST_BYTES}")
            if (name := caller.rstrip(b"\0").decode("ascii", "replace")) != self._caller:
                raise self.refusal([f"rank {rank} called {name!r} instead"])

    def read(self, rank: int, reader: Callable[[Any], _T], sent: Any) -> _T:
        """`reader` may fail in any way on what makes no sense. Every rank must run it."""
        try:
            return reader(sent)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise self.malformed(rank, f"{type(error).__name__}: {str(error)[:200]}") from None

    def malformed(self, rank: int, reason: str) -> Error:
        return Error(f"{self._caller}: the description from rank {rank} is malformed: {reason}")

    def refusal(self, lines: list[str], is_type_error: bool = False) -> Exception:
        listed = "".join(f"\n  {line}" for line in lines)
        return (TypeError if is_type_error else ValueError)(
            f"{self._caller}: refused on every rank, and nothing has changed:{listed}"
        )


def _read_problems(sent: Any) -> tuple[bool, list[str]]:
    is_type_error, lines = sent
    return bool(is_type_error), [str(line)[:_LONGEST_LINE] for line in lines[: _MOST_LISTED + 1]]
