"""A mixture-of-experts layer with one expert on each rank: eager, compiled once, and exported.

On GPUs:      torchrun --nproc-per-node=2 expert_parallel.py
Without any:  ncclink host torchrun --nproc-per-node=2 expert_parallel.py
"""

import torch
from torch import Tensor

import ncclink
from ncclink import ops

TOKENS, WIDTH = 6, 4


class Experts(torch.nn.Module):
    def __init__(self, router: Tensor, experts: Tensor, comm: ncclink.Communicator) -> None:
        super().__init__()
        self.comm = comm
        self.router = torch.nn.Buffer(router)
        self.expert = torch.nn.Parameter(experts[comm.rank].clone())

    def forward(self, tokens: Tensor) -> Tensor:
        weight, choice = (tokens @ self.router).softmax(1).max(1)
        order = choice.argsort(stable=True)
        sent = torch.nn.functional.one_hot(choice, self.router.shape[1]).sum(0)
        received = ops.all_to_all(sent, self.comm)  # each rank learns how many tokens will come
        sent, received = sent.tolist(), received.tolist()
        arrived = ops.all_to_all(tokens[order], self.comm, send_sizes=sent, recv_sizes=received)
        answers = (arrived @ self.expert).tanh()
        back = ops.all_to_all(answers, self.comm, send_sizes=received, recv_sizes=sent)
        return back[order.argsort()] * weight[:, None]


def in_one_process(tokens: Tensor, router: Tensor, experts: Tensor) -> Tensor:
    weight, choice = (tokens @ router).softmax(-1).max(-1)
    return (tokens.unsqueeze(-2) @ experts[choice]).squeeze(-2).tanh() * weight.unsqueeze(-1)


def main(backend: str = "aot_eager") -> None:
    with ncclink.init() as comm:
        device = "cpu" if ncclink.library_info().is_host else f"cuda:{comm.device}"
        torch.manual_seed(0)  # every rank makes the same whole model, and keeps its part

        def drawn(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.float64).to(device)

        router, experts = drawn(WIDTH, comm.size), drawn(comm.size, WIDTH, WIDTH)
        model = Experts(router, experts, comm)
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        exported = torch.export.export(model, (drawn(TOKENS, WIDTH),)).module()

        for step in range(4):
            tokens = drawn(comm.size, TOKENS, WIDTH)
            if step == 3:  # one expert gets every token
                tokens[:] = tokens[0, 0].clone()
            whole = in_one_process(tokens.requires_grad_(), router, experts.requires_grad_())
            wanted = torch.autograd.grad(whole.square().sum(), (tokens, experts))
            own = tokens[comm.rank].detach().requires_grad_()
            for run in (model, compiled, exported):
                with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                    y = run(own)
                gradients = torch.autograd.grad(y.square().sum(), (own, *run.parameters()))
                assert torch.allclose(y, whole[comm.rank])
                for gradient, of_all in zip(gradients, wanted, strict=True):
                    assert torch.allclose(gradient, of_all[comm.rank])
        if comm.rank == 0:
            print(
                f"the experts on {comm.size} ranks match the whole model, however tokens are routed"
            )


if __name__ == "__main__":
    main()
