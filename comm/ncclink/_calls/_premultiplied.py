"""`premul_sum`: a sum in which each rank first multiplies its values by a scalar of its own."""

import math
import numbers
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._arrays._views import View, checked_view, item_size
from .._base._arguments import show

_FLOAT_FORMATS = {2: "=e", 4: "=f", 8: "=d"}


class Factor(NamedTuple):
    place: bytes | int  # its value, or its address
    array: object
    streams: Callable[[], list[int]]  # only asked for when the call has no `stream=`


class PremulSum:
    def __init__(self, scalar: Any) -> None:
        self._scalar = scalar

    def __repr__(self) -> str:
        return f"premul_sum({show(self._scalar)})"

    def _factor_for(self, caller: str, dtype: str, device: int) -> Factor:
        if dtype == "bool":
            raise ValueError(f"{caller}: NCCL cannot compute {self!r} for x of type bool")
        if not isinstance(self._scalar, numbers.Real):
            view = checked_view(caller, "the scalar", self._scalar, device)
            if view.dtype != dtype:
                raise TypeError(f"{caller}: the scalar has the type {view.dtype}; pass {dtype}")
            return Factor(view.pointer, self._scalar, view.streams)
        try:
            return Factor(_pack(self._scalar, dtype), None, list)
        except (KeyError, OverflowError, ValueError):
            raise ValueError(
                f"{caller}: {self!r} cannot be given as {dtype}, the type of x; pass a number "
                "that fits, or an array of one element of that type"
            ) from None


def _pack(number: Any, dtype: str) -> bytes:
    if dtype == "bfloat16":
        (bits,) = struct.unpack("I", struct.pack("=f", number))
        nearest = bits if math.isnan(number) else bits + 0x7FFF + (bits >> 16 & 1)
        return struct.pack("H", nearest >> 16)
    if "int" not in dtype:
        return struct.pack(_FLOAT_FORMATS[item_size(dtype)], number)
    if number != int(number):
        raise ValueError(number)
    return int(number).to_bytes(item_size(dtype), sys.byteorder, signed=dtype.startswith("int"))


def premul_sum(scalar: object) -> PremulSum:
    """Returns an `op` that sums after each rank has multiplied its values by its own `scalar`.

    That is a real number which fits the array's type, or an array of one element of that type,
    which is read when the work runs. float8 needs the array, and bool has no such sum.
    """
    if not isinstance(scalar, numbers.Real) or isinstance(scalar, bool):
        try:
            view = View(scalar)
        except Exception:
            raise TypeError(
                f"premul_sum: scalar must be a real number or an array, not {show(scalar)}"
            ) from None
        if view.size != view.item_size:
            raise ValueError(f"premul_sum: scalar has the shape {view.shape}; pass one element")
    return PremulSum(scalar)
