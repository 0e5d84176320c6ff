"""Experts whose modules have other names in the checkpoint than in transformers."""

import pytest
import torch

import ncclink
from tests.engines.models import make, saved, serves

MODEL = "mixtral"


def test_the_model_is_served_in_the_type_that_it_was_sent_as(server, without_checkpoint):
    with server.client() as engines:
        engines.push(model := make(MODEL, 1))
    assert serves(server, model)
    with without_checkpoint(), server.client() as engines:
        engines.push(model, lambda name: torch.bfloat16 if name.endswith("w1.weight") else None)
    assert not serves(server, model)
    for layer in model.model.layers:
        gate, _ = layer.mlp.experts.gate_up_proj.data.chunk(2, 1)
        gate.copy_(gate.bfloat16())
    assert serves(server, model)


def test_a_push_that_the_loader_refuses_is_mended_by_the_next(server, tmp_path):
    model, other = make(MODEL, 2), make(MODEL, 2, hidden_size=32)
    saved(other, tmp_path)  # so that we let it pass
    with server.client(checkpoint=tmp_path) as engines:
        with pytest.raises(ncclink.Error, match="(?s)answered /update_weights.*stays paused"):
            engines.push(other)
    with server.client() as engines:
        engines.push(model)
    assert serves(server, model)
