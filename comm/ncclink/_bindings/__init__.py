"""Finding and opening NCCL, CUDA and the operator library, and their function tables."""
