/* Makes the host library, which this links against, report NCCL 2.18.1. */
int ncclGetVersion(int *version) { return *version = 21801, 0; }
