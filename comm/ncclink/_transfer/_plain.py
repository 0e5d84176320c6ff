"""Plain data as JSON, which, unlike a pickle, cannot run code. A list is [type, contents]."""

import base64
import json
from collections.abc import Callable
from typing import Any

from .._base._adapters import NumpyValue, hooks_if_imported, hooks_of
from .._base._arguments import show

_MOST_LEVELS = 100
_STEP = 1 << 16


class NotPlain(TypeError):
    """The message is what was found."""


def _numpy_value(value: object) -> NumpyValue | None:
    return hooks_if_imported("numpy").numpy_value(value)


def least_bytes(
    value: Any, limit: int, known: dict[int, int], level: int = 0, with_numpy: bool = False
) -> int:
    """About the length of its JSON, and no more. It builds none, and stops beyond `limit`.

    `known` has the large objects that were measured already, since data can repeat them.
    """
    kind = type(value)
    if level > _MOST_LEVELS:
        raise NotPlain(f"data that contains itself, or is over {_MOST_LEVELS} levels deep")
    if isinstance(value, float):
        return len(repr(float(value)))
    if kind is int:
        bits: int = value.bit_length()
        return len(str(value)) if bits < 64 else bits // 4
    if kind is bytes:
        return len(value) * 4 // 3
    if kind not in (str, list, tuple, dict):
        return max(4, value.nbytes * 4 // 3) if with_numpy and _numpy_value(value) else 4
    if id(value) in known or len(value) * (1 if kind is str else 2) > limit:
        return known.get(id(value), limit + 1)
    if kind is str:
        steps = range(0, len(value), _STEP)
        size = 2 + sum(len(json.dumps(value[at : at + _STEP])) - 2 for at in steps)
    else:
        size = 10
        for items in (value, value.values()) if kind is dict else (value,):
            for item in items:
                size += 1 + least_bytes(item, limit - size, known, level + 1, with_numpy)
                if size > limit:
                    return size
    if size > 1000:
        known[id(value)] = size
    return size


def encode(value: Any, with_numpy: bool = False) -> Any:
    """Measure it first, which refuses data that has no end."""
    kind = type(value)
    if value is None or kind in (bool, str, float):
        return value
    if kind is int:  # Python limits the length of decimal numbers
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if kind is complex:
        return ["complex", [value.real, value.imag]]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if kind in (list, tuple):
        return [kind.__name__, [encode(item, with_numpy) for item in value]]
    if kind is dict:
        return ["dict", [encode(each, with_numpy) for pair in value.items() for each in pair]]
    if with_numpy and (found := _numpy_value(value)):
        return ["numpy", [found.dtype, found.shape, base64.b64encode(value.tobytes()).decode()]]
    if isinstance(value, float):
        return value
    raise NotPlain(show(value) if not isinstance(value, int | str) else f"a {kind.__qualname__}")


def _to_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(map(decode, items[::2]), map(decode, items[1::2]), strict=True))


def _to_numpy(parts: list[Any]) -> Any:
    dtype, shape, text = parts
    return hooks_of("numpy").rebuild(dtype, shape, base64.b64decode(text, validate=True))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "complex": lambda parts: complex(*map(float, parts)),
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "list": lambda items: list(map(decode, items)),
    "tuple": lambda items: tuple(map(decode, items)),
    "dict": _to_dict,
    "numpy": _to_numpy,
}


def decode(sent: Any) -> Any:
    if not isinstance(sent, list | dict):
        return sent
    kind, contents = sent
    return _DECODERS[kind](contents)
