"""How many requests a model takes. It is on the meta device, and no server runs."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from ncclink._transfer._spec import Spec
from ncclink.weights._descriptions import Held
from ncclink.weights._engines import _comparing, _delivery, _layers, _pushing, _vllm
from tests.engines.models import PRETRAINED

QWEN3_30B_A3B = transformers.Qwen3MoeConfig(
    vocab_size=151936,
    hidden_size=2048,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    moe_intermediate_size=768,
    dtype=torch.bfloat16,
)


def requests_for(model):
    (source, *_), translation = _pushing._read_source(model, None, None)
    offer = {
        name: Held(Spec(str(x.dtype)[6:], tuple(x.shape), "torch", False), None, False, None)
        for name, x in source.source.items()
    }
    servers, knowledge = mock.Mock(engines=[_vllm._Vllm]), _comparing.Knowledge(None)
    options = _delivery.Options("wait", False, "1")
    with (
        mock.patch.object(_delivery, "View", lambda x: SimpleNamespace(size=x.nbytes)),
        mock.patch.object(_comparing, "are_equal"),  # the meta device has no values
    ):
        delivery = _delivery.Delivery(servers, knowledge, options, translation, offer, None)
        delivery.take(list(source.source.items()), None)
        delivery.finish(None)
    return [list(call.args[0]) for call in servers.update.call_args_list]


@pytest.mark.parametrize(("name", "tensors", "count"), [("gpt2", 76, 1), ("qwen", 18867, 51)])
def test_a_request_has_as_many_whole_layers_as_fit(name, tensors, count):
    config = (
        transformers.AutoConfig.from_pretrained(PRETRAINED) if name == "gpt2" else QWEN3_30B_A3B
    )
    with torch.device("meta"):
        requests = requests_for(transformers.AutoModelForCausalLM.from_config(config))
    assert (sum(map(len, requests)), len(requests)) == (tensors, count)
    layers = [layer for names in requests for layer in set(map(_layers.layer_of, names))]
    assert len(layers) == len(set(layers))
