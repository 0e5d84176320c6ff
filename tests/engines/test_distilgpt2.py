"""A pretrained model, from two FSDP2 ranks, and to two data-parallel replicas of vLLM."""

import pytest

from ncclink import weights
from tests.engines.models import PRETRAINED, make, serves, with_lora
from tests.support.processes import HOST, on_ranks

MODEL = "gpt2"
VLLM_OPTIONS = {"replicas": 2}


@on_ranks(2, (HOST,), env={"OMP_NUM_THREADS": "1"})
def test_sharded_ranks_push_it_and_then_an_adapter(servers, rank):
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    def with_adapter():
        return with_lora(make(MODEL, 2), target_modules=["c_attn"], fan_in_fan_out=True)

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    for build in (lambda: make(MODEL, 1), with_adapter):
        whole, model = build(), build()
        blocks = model.transformer.h
        blocks[0] = checkpoint_wrapper.checkpoint_wrapper(blocks[0])
        adapter = getattr(blocks[1].attn.c_attn, "lora_A", {})  # as PEFT's own policy wraps it
        for part in (*adapter.values(), *blocks, model):
            fully_shard(part, mesh=mesh)
        model(torch.arange(4)[None], use_cache=False)  # which leaves the root's parameters gathered
        for server in servers.values():
            with server.client(group=dist.group.WORLD) as engines:
                engines.push(model)
            assert rank or serves(server, whole)
    dist.destroy_process_group()


def test_a_checkpoint_can_be_named_on_the_hub(vllm, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))  # an empty one
    model = make(MODEL, 3)
    with weights.VLLM(vllm.url, checkpoint=PRETRAINED) as engines:
        with pytest.raises(ValueError, match=f"(?s)the checkpoint {PRETRAINED} has.*ln_f.bias"):
            engines.push(model, rename=lambda name: None if "ln_f" in name else name)
        engines.push(model)
    for replica in (0, 1):
        monkeypatch.setattr(vllm, "replica", replica)
        assert serves(vllm, model)
