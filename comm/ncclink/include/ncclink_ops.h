/* Runs the torch operators ncclink::* in a program that has no Python.
 *
 * Link libncclink_ops.so, which is in ncclink.get_library_dir(). It needs libtorch 2.11 or newer
 * in the process. Any thread may call these functions. Those that return an int return 0 on
 * success. An operator that fails throws c10::Error. This header is in ncclink.get_include().
 *
 * Bind the name that the program was exported with, run the package, and unbind. Such a program has
 * no gradients, and no async_op. A bound name also works in Python, where closing the handle's
 * owner unbinds it. Its operators do not take the communicator's lock, and wait ten minutes at most
 * for a nonblocking one. On a blocking one, abort waits for an operator that is inside NCCL. */
#ifndef NCCLINK_OPS_H
#define NCCLINK_OPS_H

#ifdef __cplusplus
extern "C" {
#endif

struct ncclComm;

/* Registers the operators, once in a process. Loading the library after libtorch does this, and
 * so does ncclinkOpsBind. */
int ncclinkOpsRegister(void);

/* Makes operators that name the group `name` run on `comm`, which stays yours. `nccl` is the
 * dlopen handle of the NCCL that made `comm`, or NULL for the one that the program links. It fails
 * if `name` is bound to another communicator. */
int ncclinkOpsBind(const char *name, struct ncclComm *comm, void *nccl);

/* Removes every name of `comm`, and waits for operators that are inside NCCL on it. Call it before
 * you destroy or abort `comm`. */
void ncclinkOpsUnbind(struct ncclComm *comm);

/* Why this thread's latest call failed. */
const char *ncclinkOpsLastError(void);

#ifdef __cplusplus
}
#endif

#endif
