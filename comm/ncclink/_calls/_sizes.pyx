"""The lists of an uneven call, as `shared/sizes.h` wants them.

NCCL gets the calls that torch would make: a broadcast or a reduce for each part of `all_gather` and
of its mirror image, and otherwise sends and receives.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

from .._bindings._call cimport (
    OF_INPUT,
    OF_OUTPUT,
    Failure,
    Row,
    check_rows,
    check_sizes,
    collectives,
    list_name,
)

from .._base._arguments import int64, list_of_sizes


cdef tuple as_tuple(str caller, const char* name, given):
    if type(given) is not list and type(given) is not tuple:
        given = list_of_sizes(caller, name.decode(), given)
    return tuple(given)  # which no entry's `__index__` can change


cdef int64_t* fill(str caller, const char* name, tuple given, int64_t* place) except NULL:
    for value in given:
        try:
            place[0] = value if type(value) is int else int64(caller, name.decode(), value)
        except OverflowError:
            int64(caller, name.decode(), value)
            raise
        place += 1
    return place


cdef bytes read_sizes(str caller, Call* call, tuple lists, int size, int rank, size_t row_bytes):
    """Points `call` at the result, which the caller must keep."""
    cdef const Row* row = &collectives[<int>call.operation]
    cdef Failure failure
    cdef tuple first = as_tuple(caller, list_name(row, OF_INPUT), lists[0])
    cdef tuple second = as_tuple(caller, list_name(row, OF_OUTPUT), lists[1])
    cdef int64_t[2] lengths = [len(first), len(second)]
    cdef bytes memory = PyBytes_FromStringAndSize(NULL, sizeof(int64_t) * (lengths[0] + lengths[1]))
    cdef int64_t* sizes = <int64_t*><char*>memory
    fill(caller, list_name(row, OF_INPUT), first, sizes)
    fill(caller, list_name(row, OF_OUTPUT), second, sizes + lengths[0])
    if check_sizes(row.name, row, sizes, lengths, row_bytes, size, rank, &failure):
        raise ValueError(failure.text.decode())
    call.sizes = sizes
    return memory


cdef int require_rows(Call* call, bint of_output, size_t rows, int size, int rank) except -1:
    cdef const Row* row = &collectives[<int>call.operation]
    cdef Failure failure
    side = OF_OUTPUT if of_output else OF_INPUT
    if check_rows(row.name, row, call.sizes, side, rows, size, rank, &failure):
        raise ValueError(failure.text.decode())
    return 0


cdef bytes keep_sizes(Call* call, int size):
    """Points a call that is put off at a copy of its sizes, if it has any."""
    if call.sizes == NULL:
        return None
    cdef bytes copy = (<const char*>call.sizes)[:2 * size * sizeof(int64_t)]
    call.sizes = <const int64_t*><const char*>copy
    return copy
