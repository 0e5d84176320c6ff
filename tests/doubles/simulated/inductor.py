"""Inductor schedules and reuses memory as ever, but calls torch's kernels in place of Triton's."""

import torch.utils._triton


def install(config):
    config.fallback_by_default = True
    torch.utils._triton.triton_hash_with_backend = lambda: "simulated"
