/* An empty library whose soname is libnccl.so.2 and which depends on the host library. Preloading
 * it satisfies every program that asks for NCCL by name. The host library cannot carry that soname
 * itself: loading it for ncclink alone would then capture torch and CuPy as well. */
__attribute__((visibility("default"))) const int ncclinkHostAlias = 1;
