"""The "ncclink" backend of torch.distributed."""
