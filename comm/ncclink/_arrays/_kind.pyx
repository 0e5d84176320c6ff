"""What the core must know about one type of array."""

import contextlib
from typing import Any

from .._base import _adapters


class Unreadable(Exception):
    """An array cannot describe itself. The message goes on from the argument's name."""


cdef class Resizable:
    """Keeps a storage, whose memory can still be moved."""

    def place(self) -> tuple[int, int]:
        return self.storage.data_ptr(), self.storage.nbytes()


cdef class ArrayKind:
    """The C methods serve every call. Adapters override the Python ones, which serve few."""

    library = None  # its top module, if its adapter has `allocate` and `dtype_named`
    partner = None  # the library whose memory its arrays can be views of
    contiguous_cure = "a C-contiguous copy of {}"

    cdef int read(self, x, Array* array) except -1:
        raise NotImplementedError

    cdef int needs_grad(self, x) except -1:
        return 0

    cdef int own_stream(self, x, Array* array, size_t* stream) except -1:
        """COMPLETE is for an input that needs no stream, and leaves `stream` as it is."""
        found = self.current_stream(x, array.device)
        if found is None:
            return CANNOT_TELL
        stream[0] = found
        return ON_STREAM

    cdef bint is_foreign(self, x) except -1:
        """Whether `x` only wraps memory that another library owns, and may work on."""
        return False

    cdef int guard(self, x, Array* array, size_t stream) except -1:
        """Keeps the memory from being handed out again before the work on `stream` has ended.

        `own_stream` has just found that stream, but `x` may have been allocated on another. Where
        the library cannot see to it, this returns TO_HOLD or FOREIGN, and the caller must hold `x`.
        """
        return GUARDED

    cdef int partner_stream(self, Array* array, size_t* stream) except -1:
        """As `own_stream`, for the partner."""
        if self.partner_kind is None:
            self.partner_kind = _adapters.hooks_if_imported(self.partner).kind_on_gpu()
            if self.partner_kind is None:
                return CANNOT_TELL
        return self.partner_kind.own_stream(None, array, stream)

    cdef int must_hold(self, x, Array* array, stream, size_t pointer) except -1:
        """Whether we must keep `x` alive for work on a stream that the caller chose."""
        return 1  # cheaper than asking whether that stream is the array's own

    cdef object keeper(self, x, bint is_put_off):
        """What must be held for its memory to stay. `is_put_off` if the call does not start now."""
        return x

    cdef int note_written(self, x) except -1:
        return 0

    cdef tuple shape_of(self, x):
        return self.shape(x)

    def current_stream(self, x: Any, device: int) -> int | None:
        return None

    def stream_object(self, device: int) -> object:
        """The library's object for its current stream, if it has one."""
        return None

    def shape(self, x: Any) -> tuple[int, ...]:
        return tuple(x.shape)

    def strides(self, x: Any) -> Any:
        return getattr(x, "strides", None)

    def type_name(self, x: Any) -> str:
        return str(getattr(x, "dtype", "unknown"))

    def empty(self, x: Any, shape: tuple[int, ...]) -> Any:
        """A new array like `x`, or None if its library offers no way to make one."""
        if not hasattr(x, "__array_namespace__"):
            return None
        return x.__array_namespace__().empty(shape, dtype=x.dtype, device=x.device)

    def ready_on_default_stream(self, x: Any) -> None:
        """For an array that cannot tell its stream: has the default one wait for its values."""

    def on_device_of(self, x: Any) -> contextlib.AbstractContextManager[object]:
        """A context in which the library's operations on `x` go to the stream of its device."""
        return contextlib.nullcontext()

    def assign(self, target: Any, source: Any) -> None:
        with self.on_device_of(target):
            target[...] = source

    def note_overwritten(self, arrays: list[Any]) -> None:
        """Tells the library that the memory of these arrays was written behind its back."""

    def drop_caches(self) -> None:
        """Ends the library's use of what it has derived from arrays, and does not check."""
