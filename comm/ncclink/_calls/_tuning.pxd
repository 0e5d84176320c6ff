cimport cython

from .._bindings._call cimport OPERATIONS, Call, CallTuning

cdef enum Verdict:
    UNJUDGED, APPLIES, LEFT_OUT


@cython.final
cdef class Tuning:
    cdef CallTuning facts
    cdef Verdict verdicts[2][OPERATIONS]  # for even calls, and for uneven ones
    cdef object warn
    cdef readonly object config

    cdef inline int apply(self, str caller, Call* call) except -1:
        cdef Verdict verdict = self.verdicts[call.sizes != NULL][<int>call.operation]
        if verdict == APPLIES or (
            verdict == UNJUDGED and self.applies_to(caller, <int>call.operation, call.sizes != NULL)
        ):
            call.tuning = &self.facts
        return 0

    cpdef bint applies_to(self, str caller, int operation, bint is_uneven) except -1


cdef inline object keep_tuning(const Call* call):
    """What must stay alive for as long as a copy of `call` is in use."""
    return None if call.tuning == NULL else <object>call.tuning.owner
