from .._bindings._call cimport Call

cdef class Claims:
    cdef list read, written  # each is the sorted bounds of ranges that do not overlap

    cdef int add(
        self, str caller, size_t source, size_t reads, size_t target, size_t writes
    ) except -1
    cdef int add_call(self, str caller, const Call* call, int size, int rank) except -1

cdef class Anchors:
    cdef list places

    cdef bint have_moved(self) except -1
    cdef int follow(self, str caller, Call* call) except -1

cdef Anchors anchors_of(x, out)
cdef int check_overlap(str caller, const Call* call, int size, int rank) except -1
