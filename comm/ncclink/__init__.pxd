# For users' extensions. Compile with ncclink.get_include(); ncclink.h describes each function.
cdef extern from "ncclink.h":
    cdef struct ncclComm
    ctypedef struct ncclinkTurn:
        ncclComm* comm

    int ncclinkImport() except -1
    int ncclinkAcquire(object comm, ncclinkTurn* turn) except -1
    int ncclinkRelease(ncclinkTurn* turn, void* stream) except -1
    void* ncclinkConfig(object config) except NULL
    void* ncclinkFunction(const char* name) except NULL
