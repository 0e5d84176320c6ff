"""`Call`, and how it becomes NCCL calls. The code is in `native/call.h`."""
