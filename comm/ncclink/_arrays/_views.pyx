"""An array as plain facts about its memory, for Python code that moves bytes."""

cimport cython

from .._bindings._call cimport DType
from ._dtypes cimport from_name
from ._kind cimport HOST, NO_MEMORY, ON_STREAM, SOUND, Array, ArrayKind
from ._reading cimport INPUT, kind_of, read_array

from collections.abc import Iterable

from ._kind import Unreadable

cdef dict dtype_names = {}


def item_size(str dtype) -> int:
    """In bytes, or 0 for a type that NCCL cannot carry."""
    cdef const DType* found = from_name(dtype)
    return 0 if found == NULL else found.itemsize


# No array refers to its view, and tracking thousands would set off full collections.
@cython.no_gc
@cython.final
cdef class View:
    """Raises TypeError for what is no array, and `Unreadable` for one that cannot be moved."""

    cdef Array described
    cdef readonly object array
    cdef readonly ArrayKind kind
    cdef readonly str dtype
    cdef readonly tuple shape
    cdef readonly size_t pointer, size, item_size  # the sizes are in bytes
    cdef readonly int device
    cdef readonly bint on_host, is_plain, has_memory, read_only

    def __cinit__(self, x: object) -> None:
        cdef Array* array = &self.described
        self.array, self.kind = x, kind_of("view", "x", x)
        self.kind.read(x, array)
        array.is_written = False
        if array.dtype == NULL:
            raise Unreadable(f"has the type {self.kind.type_name(x)}, which NCCL cannot carry")
        self.dtype = dtype_names.get(<size_t>array.dtype)
        if self.dtype is None:
            self.dtype = dtype_names[<size_t>array.dtype] = array.dtype.name.decode()
        self.shape = self.kind.shape(x)
        self.pointer, self.item_size = <size_t>array.data, array.dtype.itemsize
        self.size = array.size * self.item_size
        self.device, self.on_host = array.device, array.device == HOST
        self.has_memory = not array.size or (array.data != NULL and array.flaw != NO_MEMORY)
        self.is_plain, self.read_only = array.flaw == SOUND, array.read_only

    def own_stream(self) -> int | None:
        """The stream on which its library works on it, or None."""
        cdef size_t stream = 0
        if self.on_host or self.kind.own_stream(self.array, &self.described, &stream) != ON_STREAM:
            return None
        return stream


def layouts(views: Iterable[View]) -> list[object]:
    """Equal for as long as the arrays have the same form, in the same memory."""
    cdef View view
    cdef list found = []
    for view in views:
        found += (view.pointer, view.dtype, view.shape, view.kind, view.device, view.read_only)
        if not view.is_plain:
            found += (<int>view.described.flaw, view.kind.strides(view.array))
    return found


def checked_view(str caller, str name, x: object, int device) -> View:
    """Refuses `x` as a collective would refuse its input."""
    cdef Array array
    read_array(caller, name, x, INPUT, device, &array)
    return View(x)
