"""A tensor-parallel MLP under selective checkpointing, eagerly and compiled.

On GPUs:      torchrun --nproc-per-node=2 tensor_parallel_checkpoint.py
Without any:  ncclink host torchrun --nproc-per-node=2 tensor_parallel_checkpoint.py
"""

import functools

import torch
from torch.nn.functional import gelu
from torch.utils.checkpoint import checkpoint

import ncclink
from ncclink import ops

# Backward recomputes the rest, but neither these ops nor any collective.
SAVE_MATMULS = functools.partial(ops.checkpoint_context, [torch.ops.aten.mm.default])


class ParallelMLP(torch.nn.Module):
    """Each rank holds some of the hidden units. All have the whole input, and the whole output."""

    def __init__(self, up: torch.Tensor, down: torch.Tensor, comm: ncclink.Communicator) -> None:
        super().__init__()
        self.comm = comm
        self.up = torch.nn.Parameter(up.chunk(comm.size, 1)[comm.rank].clone())
        self.down = torch.nn.Parameter(down.chunk(comm.size, 0)[comm.rank].clone())

    def block(self, x: torch.Tensor) -> torch.Tensor:
        hidden = gelu(ops.copy_to(x, self.comm) @ self.up)
        return ops.reduce_from(hidden @ self.down, self.comm)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(self.block, x, use_reentrant=False, context_fn=SAVE_MATMULS)


def main() -> None:
    with ncclink.init() as comm:
        device = "cpu" if ncclink.library_info().is_host else f"cuda:{comm.device}"
        torch.manual_seed(0)  # every rank makes the same whole model, and keeps its part
        n = 4 * comm.size
        x, up, down = (torch.randn(n, n, dtype=torch.float64).to(device) for _ in range(3))
        model = ParallelMLP(up, down, comm)

        whole = gelu(x.requires_grad_() @ up.requires_grad_()) @ down
        of_x, of_up = torch.autograd.grad(whole.square().sum(), (x, up))

        for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
            y = run(x)  # every rank computes the same loss from it
            gradients = torch.autograd.grad(y.square().sum(), (x, model.up))
            assert torch.allclose(y, whole) and torch.allclose(gradients[0], of_x)
            assert torch.allclose(gradients[1], of_up.chunk(comm.size, 1)[comm.rank])
        if comm.rank == 0:
            print(f"the gradients on {comm.size} ranks match those of the whole model")


if __name__ == "__main__":
    main()
