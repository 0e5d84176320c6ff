"""`Config`: its struct, its fields, and what NCCL makes of them."""
