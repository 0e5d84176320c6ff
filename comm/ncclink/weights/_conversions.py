"""Which type each tensor of a source travels as."""

from collections.abc import Callable, Iterable
from typing import Any

from .._arrays._views import item_size
from .._base import _adapters
from .._transfer._agreement import Problems
from ._descriptions import Held


def _is_floating(dtype: str) -> bool:
    is_packed = dtype.endswith("_x2")
    return dtype.startswith(("float", "bfloat")) and not is_packed and item_size(dtype) > 0


def _name_of(dtype: Any) -> str:
    """From torch's, NumPy's or CuPy's type, or its name."""
    return getattr(dtype, "__name__", None) or str(dtype)[:80].removeprefix("torch.")


class Conversions:
    """From the argument `dtype`, which is None, one type, or a function of the name."""

    def __init__(self, dtype: Any) -> None:
        self.single: str | None = None
        self._function: Callable[[str], object] | None = None
        self._asked: dict[str, str | None] = {}
        if callable(dtype) and not isinstance(dtype, type):  # NumPy's types are classes
            self._function = dtype
        elif dtype is not None:
            self.single = _name_of(dtype)
            if not _is_floating(self.single):
                raise TypeError(
                    "dtype must be a floating-point type, such as torch.bfloat16, or a function of "
                    f"the name, not {str(dtype)[:80]}"
                )

    def ask(self, names: Iterable[str]) -> None:
        """For each batch, since the function's answers can change from one call to the next."""
        if self._function is not None:
            answers = ((name, self._function(name)) for name in names)
            self._asked = {name: None if each is None else _name_of(each) for name, each in answers}

    def form(self) -> object:
        return self.single, self._asked

    def apply(self, name: str, held: Held, problems: Problems) -> Held:
        """`held` describes the tensor in its own type."""
        own, library = held.spec.dtype, held.spec.library
        wanted = self.single or self._asked.get(name)
        if wanted is None or wanted == own:
            return held
        if not _is_floating(wanted):
            problems.add(
                f"dtype({name!r}) must return a floating-point type or None, not {wanted}",
                is_type_error=True,
            )
            return held
        if self.single:  # narrower values have a scale beside them, or are chosen to be narrow
            converts = _is_floating(own) and item_size(own) > 1
        else:
            converts = _is_floating(own) or own in ("int8", "uint8")
        if not converts:
            return held
        if library is None:
            problems.add(f"source[{name!r}] is no torch, CuPy or NumPy array, so it keeps its type")
        else:
            _adapters.hooks_of(library).dtype_named(wanted)  # which it may lack
        if self.single and (held.is_buffer or _adapters.is_extra_state(name)):
            return held._replace(other_type=wanted)
        spec = held.spec._replace(dtype=wanted)
        return held._replace(spec=spec, own_type=own, other_type=own if self.single else None)
