"""Fused experts, on two tensor-parallel workers of vLLM."""

import contextlib
from unittest import mock

import pytest
import safetensors.torch

import ncclink
from ncclink.weights._engines import _delivery
from tests.engines.models import make, saved, serves, with_lora

MODEL = "qwen3_moe"
VLLM_OPTIONS = {"workers": 2}


@pytest.mark.parametrize("has_checkpoint", [True, False], ids=["checkpoint", "no-checkpoint"])
def test_fused_experts_are_served_and_other_experts_are_refused(
    server, has_checkpoint, without_checkpoint, tmp_path
):
    right, other = make(MODEL, 1 + has_checkpoint), make(MODEL, 3)
    one_short = {name: x for name, x in saved(other, tmp_path).items() if ".experts.3." not in name}
    with contextlib.nullcontext() if has_checkpoint else without_checkpoint():
        with server.client() as engines:
            for source, text in [
                (one_short, "(?s)lacks.*experts.3.down_proj"),
                (other.state_dict(), "has no 'model.layers.0.mlp.experts.gate_up_proj'"),
            ]:
                with pytest.raises(ValueError, match=text):
                    engines.push(source)
            assert not serves(server, right)
            engines.push(right)
    assert serves(server, right)


def test_a_push_of_one_request_for_each_layer_is_served_whole(server):
    with mock.patch.object(_delivery, "REQUEST_BYTES", 1), server.client() as engines:
        engines.push(model := make(MODEL, 6))
    assert serves(server, model)


def test_adapters_of_experts_are_merged(server):
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = with_lora(
        make(MODEL, 4),
        target_modules=["q_proj", "embed_tokens"],
        target_parameters=experts,
        modules_to_save=["lm_head"],
    )
    model.get_output_embeddings().modules_to_save["default"].weight.data.neg_()
    with server.client() as engines:
        engines.push(model)
    assert serves(server, model)


def test_a_tensor_that_only_the_second_worker_refuses_leaves_no_server_hanging(vllm, tmp_path):
    model, name = make(MODEL, 5), "model.layers.0.self_attn.q_proj.weight"
    tensors = saved(model, tmp_path)
    tensors[name] = tensors[name].chunk(2)[0].clone()  # the rows of the first worker
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")  # so that we let it pass
    with vllm.client(checkpoint=tmp_path) as engines:
        with pytest.raises(ncclink.Error, match="answered /update_weights with 500.*stays paused"):
            engines.push(tensors)
    assert vllm.ask("/is_paused")["is_paused"]
    with vllm.client() as engines:
        with pytest.raises(ValueError, match="partly written; push the whole model"):
            engines.push(model, partial=True)
        engines.push(model)
    assert serves(vllm, model)
