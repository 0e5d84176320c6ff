"""An array as plain facts about its memory, for Python code that moves bytes."""

cimport cython

from .._bindings._call cimport DType
from ._dtypes cimport from_name
from ._kind cimport CANNOT_TELL, HOST, NO_MEMORY, ON_STREAM, SOUND, Array
from ._reading cimport INPUT, kind_of, read_array

from collections.abc import Collection, Iterable
from sys import intern

from .._bindings import _linker, _nccl
from ._kind import Unreadable

cdef const DType* latest_dtype
cdef str latest_name


def item_size(str dtype) -> int:
    """In bytes, or 0 for a type that NCCL cannot carry."""
    cdef const DType* found = from_name(dtype)
    return 0 if found == NULL else found.itemsize


# No array refers to its view, and tracking thousands would set off full collections.
@cython.no_gc
@cython.final
cdef class View:
    """Raises TypeError for what is no array, and `Unreadable` for one that cannot be moved."""

    def __cinit__(self, x: object) -> None:
        global latest_dtype, latest_name
        cdef Array* array = &self.described
        self.array, self.kind = x, kind_of("view", "x", x)
        self.kind.read(x, array)
        array.is_written = False
        if array.dtype == NULL:
            raise Unreadable(f"has the type {self.kind.type_name(x)}, which NCCL cannot carry")
        if array.dtype != latest_dtype:
            latest_dtype, latest_name = array.dtype, intern(array.dtype.name.decode())
        self.dtype = latest_name
        self.shape = self.kind.shape_of(x)
        self.pointer, self.item_size = <size_t>array.data, array.dtype.itemsize
        self.size = array.size * self.item_size
        self.device, self.on_host = array.device, array.device == HOST
        self.has_memory = not array.size or (array.data != NULL and array.flaw != NO_MEMORY)
        self.is_plain, self.read_only = array.flaw == SOUND, array.read_only

    def streams(self) -> list[int]:
        """The streams that a use of it must be in order with."""
        cdef size_t own = 0, partner = 0
        cdef Array* array = &self.described
        if self.on_host:
            return []
        cdef int found = self.kind.own_stream(self.array, array, &own)
        if found == CANNOT_TELL:
            self.kind.ready_on_default_stream(self.array)
        elif found != ON_STREAM:
            return []
        is_shared = self.kind.is_foreign(self.array) and self.kind.partner_stream(array, &partner)
        return [own, partner] if is_shared and partner != own else [own]


cpdef View usable_view(x: object, int device):
    """Raises TypeError for what is no array, and `Unreadable` for one that cannot be moved."""
    cdef View view = View.__new__(View, x)
    if not view.has_memory:
        raise Unreadable(
            f"({type(x).__name__}) holds no memory of its own; ncclink.weights moves DTensors, and "
            "any other such tensor must be made a plain one"
        )
    if not view.on_host:
        if view.device >= 0 and view.device != device:
            raise Unreadable(f"is on device {view.device}, but the communicator on {device}")
        if view.size and _nccl.is_host() and not _linker.is_readable(view.pointer):
            raise Unreadable("is in device memory, which the host library cannot use")
    if not view.is_plain and view.kind.library is None:
        raise Unreadable("is not contiguous; only torch, CuPy and NumPy arrays may be strided")
    return view


def usable_views(arrays: Iterable[object], int device) -> list[View]:
    return [usable_view(x, device) for x in arrays]


def note_overwritten(views: Iterable[View]) -> None:
    """So that no library goes on with what it had made from the old values."""
    cdef View view
    cdef set kinds = set()
    for view in views:
        if not view.is_noted:
            view.kind.note_written(view.array)
        view.is_noted = False
        kinds.add(view.kind)
    for kind in kinds:
        kind.drop_caches()


def layouts(views: Collection[View]) -> list[object]:
    """Equal for as long as the arrays have the same form, in the same memory."""
    cdef View view
    cdef bytearray numbers = bytearray(len(views) * 4 * sizeof(size_t))
    cdef size_t* at = <size_t*><char*>numbers
    cdef list found = [numbers]
    for view in views:
        at[0], at[1] = view.pointer, <size_t>view.described.dtype
        at[2], at[3] = view.device, 2 * view.described.flaw + view.read_only
        at += 4
        found.append(view.kind)
        found.append(view.shape)
        if not view.is_plain:
            found.append(view.kind.strides(view.array))
    return found


def checked_view(str caller, str name, x: object, int device) -> View:
    """Refuses `x` as a collective would refuse its input."""
    cdef Array array
    read_array(caller, name, x, INPUT, device, &array)
    return View(x)
