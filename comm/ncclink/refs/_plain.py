"""Plain data as JSON, which, unlike a pickle, cannot run code. A list is [type, contents]."""

import base64
from collections.abc import Callable
from typing import Any

from .._base._arguments import show

_MOST_LEVELS = 100


class NotPlain(TypeError):
    """The message is what was found."""


def encode(value: Any, level: int = 0) -> Any:
    kind = type(value)
    if level > _MOST_LEVELS:
        raise NotPlain(f"data that contains itself, or is over {_MOST_LEVELS} levels deep")
    if value is None or kind in (bool, str) or isinstance(value, float):
        return value
    if kind is int:  # Python limits the length of decimal numbers
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if kind is complex:
        return ["complex", [value.real, value.imag]]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if kind in (list, tuple):
        return [kind.__name__, [encode(item, level + 1) for item in value]]
    if kind is dict:
        return ["dict", [encode(each, level + 1) for pair in value.items() for each in pair]]
    raise NotPlain(show(value) if not isinstance(value, int | str) else f"a {kind.__qualname__}")


def _to_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(map(decode, items[::2]), map(decode, items[1::2]), strict=True))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "complex": lambda parts: complex(*map(float, parts)),
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "list": lambda items: list(map(decode, items)),
    "tuple": lambda items: tuple(map(decode, items)),
    "dict": _to_dict,
}


def decode(sent: Any) -> Any:
    if not isinstance(sent, list | dict):
        return sent
    kind, contents = sent
    return _DECODERS[kind](contents)
