"""A real checkpoint, with tied embeddings, from FSDP trainers to a worker in another world."""

from ncclink import weights
from tests.support.processes import HOST, on_ranks

NAME, TRAINERS = "distilbert/distilgpt2", 2


def logits_of(model):
    import torch

    with torch.no_grad():
        return model.eval()(torch.arange(100, 116)[None]).logits


@on_ranks(TRAINERS + 1, (HOST,), env={"OMP_NUM_THREADS": "1"})
def test_a_random_model_answers_as_the_pretrained_one_afterwards(comm, tmp_path):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh
    from transformers import AutoModelForCausalLM

    pretrained = AutoModelForCausalLM.from_pretrained(NAME)
    if comm.rank < TRAINERS:
        store = f"file://{tmp_path}/trainers"
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=TRAINERS)
        mesh = init_device_mesh("cpu", (TRAINERS,))
        for part in (*pretrained.transformer.h, pretrained):
            fully_shard(part, mesh=mesh)
        weights.send(comm, pretrained)
        dist.destroy_process_group()
        return
    model, wanted = AutoModelForCausalLM.from_config(pretrained.config), logits_of(pretrained)
    assert not torch.equal(logits_of(model), wanted)
    weights.receive(comm, into=model)
    assert torch.equal(logits_of(model), wanted)
    assert model.lm_head.weight is model.transformer.wte.weight
