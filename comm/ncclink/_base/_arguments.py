"""Checks on plain arguments: integers, devices and unique ids."""

import ctypes
import operator
import re
from typing import Any

INT_MAX = 2**31 - 1
ID_BYTES = 128


def show(value: object) -> str:
    """A short `repr` for messages."""
    if isinstance(value, int) and value.bit_length() > 256:  # Python refuses to write the longest
        return f"an int of {value.bit_length()} bits"
    if isinstance(value, int | float | str | None):
        return repr(value)[:80]
    return f"a {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")


def integer(caller: str, name: str, value: Any, low: int, high: int, cure: str = "") -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{caller}: {name} must be an int, not {show(value)}")
    number = operator.index(value)
    if not low <= number <= high:
        cure = cure or f"pass a value from {low} to {high}"
        raise ValueError(f"{caller}: {name}={number} is out of range; {cure}")
    return number


def address(caller: str, value: Any) -> int:
    if isinstance(value, ctypes.c_void_p):
        value = value.value or 0
    return integer(caller, "address", value, 1, 2**64 - 1, "pass a pointer that is not null")


def is_torch_non_member(group: object) -> bool:
    """Whether this is what torch's `new_group` returns on a rank that it leaves out."""
    return type(group) is int and group == -100


def size_and_rank(caller: str, size: Any, rank: Any) -> tuple[int, int]:
    count = integer(caller, "size", size, 1, INT_MAX, "pass the number of ranks, at least 1")
    cure = f"with size={count}, pass a rank from 0 to {count - 1}"
    return count, integer(caller, "rank", rank, 0, count - 1, cure)


def device_index(caller: str, device: Any) -> int | None:
    """Takes an int, "cuda:1", a torch device or a CuPy device. None means the current one."""
    if device is None:
        return None
    if isinstance(device, str) or isinstance(getattr(device, "type", None), str):
        match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
        if match is None:
            raise ValueError(f"{caller}: device={device!r} is not a GPU; pass 0 or 'cuda:0'")
        return int(match[1]) if match[1] else None
    index = getattr(device, "id", device)
    return integer(caller, "device", index, 0, INT_MAX, "pass a GPU's index, from 0")


def unique_id_bytes(caller: str, uid: Any) -> bytes:
    """Takes bytes, or CuPy 13's tuple, whose ints are signed on x86 and unsigned on ARM."""
    if isinstance(uid, tuple | list):
        data = bytes(integer(caller, "a byte of uid", item, -128, 255) & 0xFF for item in uid)
    elif hasattr(uid, "__bytes__"):
        data = bytes(uid)
    else:
        try:
            data = bytes(memoryview(uid))
        except TypeError:
            raise TypeError(
                f"{caller}: uid must be bytes, not {show(uid)}; pass what ncclink.unique_id() "
                "returned on one rank"
            ) from None
    if len(data) != ID_BYTES:
        raise ValueError(
            f"{caller}: uid has {len(data)} bytes, not {ID_BYTES}; pass all that "
            "ncclink.unique_id() returned, zero bytes included"
        )
    return data


def unique_ids(caller: str, uid: Any, size: int) -> list[bytes] | None:
    """None unless `uid` is a list of ids."""
    if not isinstance(uid, tuple | list) or not uid or hasattr(type(uid[0]), "__index__"):
        return None
    ids = [unique_id_bytes(caller, each) for each in uid]
    if len(ids) > size or len(set(ids)) != len(ids):
        raise ValueError(f"{caller}: pass different ids, and at most one for each of {size} ranks")
    return ids


def int64(caller: str, name: str, value: Any) -> int:
    return integer(caller, name, value, -(2**63), 2**63 - 1, "pass a small number")


def list_of_sizes(caller: str, name: str, given: Any) -> list[Any]:
    """An uneven call's sizes, from a sequence or an array. The entries are not checked."""
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(listed, list | tuple | range):
        raise TypeError(
            f"{caller}: {name} must be a list with an int for each rank, not {show(given)}"
        )
    return list(listed)
