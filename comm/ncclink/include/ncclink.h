/* Lets a Python extension use an ncclink communicator and config. Cython code can `cimport ncclink`.
 *
 * Include Python.h first, and call ncclinkImport() once in each file that uses the rest. Every
 * function needs the GIL. On failure it returns NULL or -1, with a Python exception set. */
#ifndef NCCLINK_H
#define NCCLINK_H

struct ncclComm;

/* One turn on a communicator. Until it is released, no other thread uses or frees the handle. */
typedef struct {
    struct ncclComm *comm; /* an ncclComm_t */
    PyObject *reserved;
} ncclinkTurn;

/* Members are only ever added at the end. */
typedef struct {
    size_t size;
    int (*acquire)(PyObject *, ncclinkTurn *);
    int (*release)(ncclinkTurn *, void *);
    void *(*config)(PyObject *);
    void *(*function)(const char *);
} ncclinkTable;

static const ncclinkTable *ncclink_table;

static inline int ncclinkImport(void) {
    PyObject *module = PyImport_ImportModule("ncclink._capi");
    if (!module) return -1;
    Py_DECREF(module);
    ncclink_table = (const ncclinkTable *)PyCapsule_Import("ncclink._capi.TABLE", 0);
    if (ncclink_table && ncclink_table->size >= sizeof(ncclinkTable)) return 0;
    if (ncclink_table) PyErr_SetString(PyExc_ImportError, "this extension needs a newer ncclink");
    ncclink_table = NULL;
    return -1;
}

static inline int ncclink_is_imported(void) {
    if (!ncclink_table) PyErr_SetString(PyExc_RuntimeError, "call ncclinkImport() first");
    return ncclink_table != NULL;
}

/* Checks that `comm` is an open Communicator, takes its lock, and makes its device current. You
 * may release the GIL during the turn. */
static inline int ncclinkAcquire(PyObject *comm, ncclinkTurn *turn) {
    return ncclink_is_imported() ? ncclink_table->acquire(comm, turn) : -1;
}

/* Ends a turn, on the same thread, even if it fails. It waits until a nonblocking communicator has
 * put your call on `stream`, which `synchronize` and `close` then cover. An exception that is
 * already set stays set, and the result is then -1. */
static inline int ncclinkRelease(ncclinkTurn *turn, void *stream) {
    return ncclink_is_imported() ? ncclink_table->release(turn, stream) : -1;
}

/* The ncclConfig_t of a Config, valid while that object lives. */
static inline void *ncclinkConfig(PyObject *config) {
    return ncclink_is_imported() ? ncclink_table->config(config) : NULL;
}

/* A function, such as "ncclAllReduce", of the NCCL that ncclink uses. Call these rather than link
 * an NCCL of your own: a handle only works in the copy that made it. */
static inline void *ncclinkFunction(const char *name) {
    return ncclink_is_imported() ? ncclink_table->function(name) : NULL;
}

#endif
