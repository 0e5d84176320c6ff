"""Reading the arrays of any library, and allocating NCCL's own."""
