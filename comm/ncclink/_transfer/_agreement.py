"""How the ranks agree on a transfer, so that either all go on or all raise.

They do so in rounds. In a round, each rank sends all others a header of fixed size, and then its
message if it has one. Messages are JSON.
"""

import contextlib
import hashlib
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from .._base._errors import Error
from .._base._waiting import Deadline, Timeout
from .._calls._channel import HEADER_BYTES, Channel
from .._handle._handle import Handle
from . import _plain

MOST_BYTES = 128 << 20
_MAGIC = b"nclkref3"  # the last byte is the protocol's version
NOTE_BYTES = HEADER_BYTES - 42  # the end of a header, which a call may fill
_HEADER = struct.Struct(f"<8s8s16sQ??{NOTE_BYTES}x")
_MOST_LISTED, _LONGEST_LINE = 20, 500
_SUM_BYTES = 16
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
            self.add_error(caller, error)

    def add_error(self, caller: str, error: Exception) -> None:
        is_refusal = isinstance(error, TypeError | ValueError)
        text = str(error) if is_refusal else f"{type(error).__name__}: {error}"
        self.add(text.removeprefix(f"{caller}: "), isinstance(error, TypeError))
        self.cause = error


class Heard(NamedTuple):
    agreed: bool  # whether all had the same terms
    digest: bytes  # of this rank's terms
    any_flag: bool
    messages: dict[int, Any]  # by rank, from those that had one
    notes: list[bytes]  # by rank


def abridged(lines: list[str]) -> list[str]:
    extra = len(lines) - _MOST_LISTED
    return lines[:_MOST_LISTED] + [f"and {extra} more"] * (extra > 0)


class Budget:
    """Refuses a message that would be too long, before it is built."""

    def __init__(self) -> None:
        self._left = MOST_BYTES

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(
                f"the description is too long, and the limit is {MOST_BYTES} bytes; use several "
                "calls, and send large data as arrays"
            )

    def measure(self, value: object) -> None:
        self.spend(_plain.least_bytes(value, self._left, {}))

    def encode(self, value: object) -> Any:
        self.measure(value)
        return _plain.encode(value)


class Kept:
    """What lives from one call to the next, until the communicator closes."""

    def __init__(self) -> None:
        self.host_memory: object = None  # the bucket, whose pages are slow to fault in again
        self.refs: Any = None
        self.plans: dict[str, tuple[bytes | None, Any]] = {}  # see `PlanCache`


class Agreement:
    """The rounds of one call. `view` is the communicator that the user made the call on."""

    def __init__(
        self, handle: Handle, view: Any, caller: str, timeout: Timeout, protocol: str = ""
    ) -> None:
        """All ranks must give the same `protocol`, by default `caller`. `send` and `receive` share
        one, since they are the two ends of one transfer.
        """
        self._handle, self._caller, self._protocol = handle, caller, protocol or caller
        self.problems = Problems()
        self.aftermath = ""  # ends the message of any failure to communicate
        self.is_awaited = False  # whether the peers will go on to another round of this call
        self.state = "nothing has changed"  # what a refusal says about the user's data
        self.kept: Kept = handle.kept.setdefault(view._origin or view, Kept())
        self._tuning = view._tuning
        if handle.closed:  # by another thread, a moment ago
            handle.kept.clear()
        self._seconds = handle.timeout
        with self.problems.collected(caller):
            self._seconds = Deadline(caller, timeout, handle.timeout).seconds

    @contextlib.contextmanager
    def turn(self) -> Iterator[Channel]:
        """Holds the communicator, for rounds and transfers."""
        self._channel = Channel(self._handle, self._caller, self.kept.host_memory, self._seconds)
        self._channel.tuning = self._tuning
        with self._channel:
            yield self._channel
            self.kept.host_memory = self._channel.host_memory

    @contextlib.contextmanager
    def whole_call(self) -> Iterator[None]:
        """The peers go on to the next round, whatever happens here between two.

        So they hear of an error in that round, and a Ctrl-C marks the handle.
        """
        try:
            yield
        except Exception as error:
            if self.is_awaited and self._handle.refusal is None:
                self.problems.add_error(self._caller, error)
                self.withdraw()
            raise
        except BaseException as error:
            self._handle.mark_cut_short(self._caller, error)
            raise
        finally:
            self.problems.cause = None  # a cycle through its traceback would hold the values

    def withdraw(self) -> None:
        """Leaves the call with this rank's problems, which the peers raise in their next round."""
        try:
            with self.turn():
                self.round()
        except (Error, TimeoutError) as error:
            self._handle.mark_cut_short(self._caller, error)
        except (TypeError, ValueError):  # which the peers get too
            pass

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Around calls that the peers make too. A rank that leaves them early is out of step."""
        try:
            yield
        except BaseException as error:
            self._handle.mark_failed(error)
            self._handle.mark_cut_short(self._caller, error)
            if self.aftermath:
                if isinstance(error, Error | TimeoutError):
                    error.args = (f"{error}; {self.aftermath}",)
                else:
                    error.add_note(f"{self._caller}: {self.aftermath}")
            raise

    def round(
        self,
        terms: object = None,
        message: object = None,
        flag: bool = False,
        is_last: bool = False,
        note: bytes = b"",
    ) -> Heard:
        """Compares `terms`, and shares `message` and `flag`. All raise if any rank has problems.

        `is_last` says that no round follows this one, unless some rank has set `flag`. A `note`
        travels in the header, so sharing it takes no further call.
        """
        problems, body, digest = self.problems, b"", b""
        self.is_awaited = False
        with problems.collected(self._caller):
            digest = hashlib.blake2b(repr(terms).encode(), digest_size=16).digest()
            if message is not None and not problems.lines:
                body = json.dumps(message, separators=(",", ":")).encode()
                Budget().spend(len(body))
        if problems.lines:
            body = json.dumps([problems.is_type_error, abridged(problems.lines)]).encode()
        own = (_MAGIC, self._protocol.encode(), digest, len(body), bool(problems.lines), flag)
        with self.in_step():
            start = _HEADER.pack(*own)[:-NOTE_BYTES]
            joined = bytes(self._channel.all_gather(start + note.ljust(NOTE_BYTES, b"\0")))
        headers = list(_HEADER.iter_unpack(joined))
        self._check(headers)
        complaints = [rank for rank, header in enumerate(headers) if header[4]]
        with self.in_step():
            bodies = {
                rank: self._channel.broadcast(body, headers[rank][3], rank)
                for rank in complaints or range(len(headers))
                if headers[rank][3]
            }
        any_flag = any(header[5] for header in headers)
        self.is_awaited = not complaints and (any_flag or not is_last)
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
        ends = range(HEADER_BYTES, len(joined) + 1, HEADER_BYTES)
        notes = [joined[end - NOTE_BYTES : end] for end in ends]
        return Heard(agreed, digest, any_flag, messages, notes)

    def cancels(self, number: int) -> bool:
        """A round that tells whether the ranks' numbers add up to zero, modulo 2**128."""
        modulus = 1 << 8 * _SUM_BYTES
        self.round()
        with self.in_step():
            heard = self._channel.all_gather((number % modulus).to_bytes(_SUM_BYTES))
            starts = range(0, len(heard), _SUM_BYTES)
            return sum(int.from_bytes(heard[at : at + _SUM_BYTES]) for at in starts) % modulus == 0

    def _check(self, headers: list[tuple[Any, ...]]) -> None:
        for rank, (magic, caller, _, size, _, _) in enumerate(headers):
            if magic != _MAGIC:
                raise self.malformed(rank, "it is in another call, or of another ncclink version")
            if size > MOST_BYTES:
                raise self.malformed(rank, f"it has {size} bytes, and the limit is {MOST_BYTES}")
            if (name := caller.rstrip(b"\0").decode("ascii", "replace")) != self._protocol:
                raise self.refusal([f"rank {rank} called {name!r} instead"])

    def read(self, rank: int, reader: Callable[[Any], _T], sent: Any) -> _T:
        """Parses a peer's message, and names that peer if `reader` fails. Every rank must call it,
        so that all raise alike.
        """
        try:
            return reader(sent)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise self.malformed(rank, f"{type(error).__name__}: {str(error)[:200]}") from None

    def malformed(self, rank: int, reason: str) -> Error:
        self.is_awaited = False
        return Error(f"{self._caller}: the description from rank {rank} is malformed: {reason}")

    def refusal(self, lines: list[str], is_type_error: bool = False) -> Exception:
        """For what every rank has found alike."""
        self.is_awaited = False
        listed = "".join(f"\n  {line}" for line in lines)
        return (TypeError if is_type_error else ValueError)(
            f"{self._caller}: refused on every rank, and {self.state}:{listed}"
        )


def _read_problems(sent: Any) -> tuple[bool, list[str]]:
    is_type_error, lines = sent
    return bool(is_type_error), [str(line)[:_LONGEST_LINE] for line in lines[: _MOST_LISTED + 1]]
