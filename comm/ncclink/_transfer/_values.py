"""Collectives of numbers and plain data, which live on the host and are returned at once.

Each is one round of an `Agreement`, so a value that cannot travel is refused on every rank. A short
value travels in the round's header. Ranks make the same NCCL calls whatever their values' types.

The history shows these calls as all-gathers and broadcasts of bytes.
"""

import functools
import json
import numbers
import operator
import struct
from collections.abc import Callable
from typing import Any

from .._base._adapters import hooks_if_imported
from .._base._arguments import integer, show
from .._base._errors import Error, MismatchError, UnsupportedError
from .._bindings import _cuda
from .._bindings._tables import not_a_reduction
from .._calls._channel import DEFAULT_BUCKET, Channel
from .._calls._shared_stream import chosen_stream
from .._handle._handle import Handle
from . import _plain
from ._agreement import MOST_BYTES, NOTE_BYTES, Agreement, abridged

# The first byte of a note says what follows. A float's JSON can be too long for one.
_FLOAT, _JSON, _LENGTH = b"f", b"j", b"l"
_STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    # The built-in ones would keep a NaN only if it came from rank 0.
    "min": lambda first, second: second if second < first or second != second else first,
    "max": lambda first, second: second if second > first or second != second else first,
}


class _Exchange:
    """One call, in which every rank learns every rank's value."""

    def __init__(self, handle: Handle, view: object, caller: str) -> None:
        self._handle, self._caller = handle, caller
        self.agreement = Agreement(handle, view, caller, None, "values")

    def run(self, value: object, call: str) -> list[Any]:
        """`call` describes the call and the arguments that all ranks must give alike."""
        problems, note, text = self.agreement.problems, b"", b""
        if not problems.lines:
            with problems.collected(self._caller):
                note, text = _write(value)
        try:
            if _cuda.device_count() and _cuda.is_capturing(chosen_stream(self._handle.device)):
                raise UnsupportedError(
                    f"{self._caller}: a value on the host makes the host wait, so a CUDA graph "
                    "cannot capture the call; move it out, or pass an array"
                )
            with self.agreement.whole_call(), self.agreement.turn() as channel:
                notes = self._notes_of_all(note, call)
                texts = self._long_texts(channel, notes, text)
        except (Error, TimeoutError) as error:
            if not problems.lines:
                raise
            # The peers could not be told, perhaps since they passed arrays. This is the cause.
            kind = TypeError if problems.is_type_error else ValueError
            raise kind(f"{self._caller}: {problems.lines[0]}") from error
        return [
            self.agreement.read(rank, _read, _JSON + texts[rank] if rank in texts else note)
            for rank, note in enumerate(notes)
        ]

    def _notes_of_all(self, note: bytes, call: str) -> list[bytes]:
        heard = self.agreement.round(call, note=note, is_last=True)
        if heard.agreed:
            return heard.notes
        calls = self.agreement.round(message=call, is_last=True).messages
        first_ranks = {str(each)[:100]: rank for rank, each in reversed(calls.items())}
        lines = sorted(f"rank {rank} called {each}" for each, rank in first_ranks.items())
        raise MismatchError(f"{self._caller}: {', but '.join(abridged(lines))}")

    def _long_texts(
        self, channel: Channel, notes: list[bytes], own: bytes
    ) -> dict[int, bytes | bytearray]:
        sizes = {
            rank: int.from_bytes(note[1:9])
            for rank, note in enumerate(notes)
            if note[:1] == _LENGTH
        }
        for rank, size in sizes.items():
            if size > MOST_BYTES:
                reason = f"it has {size} bytes, and the limit is {MOST_BYTES}"
                raise self.agreement.malformed(rank, reason)
        longest = max(sizes.values(), default=0)
        with self.agreement.in_step():
            if len(sizes) < 2 or longest * len(notes) > DEFAULT_BUCKET:
                return {rank: channel.broadcast(own, size, rank) for rank, size in sizes.items()}
            joined = channel.all_gather(own.ljust(longest))
        return {
            rank: joined[rank * longest : rank * longest + size] for rank, size in sizes.items()
        }


def _write(value: object) -> tuple[bytes, bytes]:
    """The note, and the JSON if it must follow separately."""
    if type(value) is float:
        return _FLOAT + struct.pack("<d", value), b""
    try:
        fits = _plain.least_bytes(value, MOST_BYTES, {}, with_numpy=True) <= MOST_BYTES
        sent = _plain.encode(value, with_numpy=True) if fits else None
    except _plain.NotPlain as found:
        raise TypeError(
            f"the value holds {found}, which cannot travel; pass None, numbers, strings, bytes, "
            "NumPy arrays, and lists, tuples and dicts of them"
        ) from None
    text = json.dumps(sent, separators=(",", ":")).encode()
    if not fits or len(text) > MOST_BYTES:
        raise ValueError(
            f"the value is too large, and the limit is {MOST_BYTES >> 20} MiB as JSON; pass large "
            "data to the calls that take arrays"
        )
    if len(text) < NOTE_BYTES:
        return (_JSON + text).ljust(NOTE_BYTES), b""
    return _LENGTH + len(text).to_bytes(8), text


def _read(note: bytes) -> Any:
    if note[:1] == _FLOAT:
        return struct.unpack_from("<d", note, 1)[0]
    return _plain.decode(json.loads(note[1:]))


def is_number(x: object) -> bool:
    if type(x) in (bool, int, complex) or isinstance(x, float):
        return True
    found = hooks_if_imported("numpy").numpy_value(x)
    return found is not None and found.is_number


def _as_python(x: Any) -> Any:
    if not is_number(x):
        raise TypeError(f"x must be an array or a number, not {show(x)}")
    return x.item() if hasattr(x, "item") else x


def all_reduce(
    handle: Handle, view: object, x: object, out: object, op: Any, stream: object
) -> Any:
    """Every rank reduces all the numbers itself, in the ranks' order, so all get one result."""
    exchange = _Exchange(handle, view, "all_reduce")
    with exchange.agreement.problems.collected("all_reduce"):
        is_real = isinstance(_as_python(x), numbers.Real)
        if out is not None or stream is not None:
            raise TypeError("x is a number, so the result is returned at once; omit out and stream")
        if not isinstance(op, str) or op not in _STEPS:
            raise not_a_reduction("all_reduce", op)
        if op in ("min", "max") and not is_real:
            raise ValueError(f"op='{op}' cannot order complex numbers; pass abs(x) or x.real")
    values = exchange.run(x, f"all_reduce(number, op={show(op)})")
    items = [exchange.agreement.read(rank, _as_python, each) for rank, each in enumerate(values)]
    try:
        return _with_type_of(values, _reduce(items, op))
    except OverflowError as error:
        raise OverflowError(f"all_reduce: the result of op='{op}' overflows: {error}") from None


def _reduce(items: list[Any], op: str) -> Any:
    result = functools.reduce(_STEPS[op], items)
    if op != "avg":
        return result
    is_whole = isinstance(result, int) and result % len(items) == 0
    return result // len(items) if is_whole else result / len(items)


def _with_type_of(values: list[Any], result: Any) -> Any:
    """A NumPy type that all ranks passed is kept, unless it would drop a fraction or a count."""
    kind = type(values[0])
    if not hasattr(kind, "item") or any(type(each) is not kind for each in values):
        return result
    if type(result) is not type(values[0].item()):
        return result
    typed = kind(result)
    if type(typed.item()) is int and typed.item() != result:  # NumPy 1 and ml_dtypes wrap around
        raise OverflowError(f"{kind.__name__} cannot hold it")
    return typed


def all_gather(handle: Handle, view: object, value: object) -> list[Any]:
    return _Exchange(handle, view, "all_gather_object").run(value, "all_gather_object(value)")


def broadcast(handle: Handle, view: object, value: object, root: Any) -> Any:
    caller, size = "broadcast_object", handle.size
    exchange, source = _Exchange(handle, view, caller), None
    with exchange.agreement.problems.collected(caller):
        cure = f"the communicator has {size} ranks, so pass 0 to {size - 1}"
        source = integer(caller, "root", root, 0, size - 1, cure)
    own = value if source == handle.rank else None
    return exchange.run(own, f"{caller}(value, root={source})")[source or 0]
