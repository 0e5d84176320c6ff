"""What is pushed, loaded as a checkpoint, computes what the trainer's model does.

The server is the strict local one, so these are quick.
"""

import pytest
import safetensors.numpy
import torch
import transformers

from ncclink import weights
from tests.engines.models import make, with_lora
from tests.weights.servers import Vllm

TOKENS = torch.arange(3, 11)[None]


def whisper():
    """Its head is tied under another name than `lm_head`."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        num_mel_bins=4,
        d_model=8,
        max_source_positions=8,
    )
    return transformers.WhisperForConditionalGeneration(config)


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    return model.eval()


def assert_arrives(model, kind, folder, **inputs):
    with Vllm(1) as server, weights.VLLM(server.url, checkpoint=folder) as engines:
        engines.push(model)
    safetensors.numpy.save_file(server.weights[0], folder / "model.safetensors")
    got, wanted = (each(**inputs).logits for each in (kind.from_pretrained(folder), model))
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tied", {"trainable_token_indices": [4, 5]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3_moe", {"modules_to_save": ["lm_head", "mlp.gate"]}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_all_that_peft_trains_arrives(name, options, tmp_path):
    (base := make(name, 0)).save_pretrained(tmp_path)
    model = trained(with_lora(base, target_modules=["q_proj"], **options))
    assert_arrives(model, type(base), tmp_path, input_ids=TOKENS)


@pytest.mark.parametrize("name", ["tied", "mixtral"])
def test_an_adapter_that_transformers_has_loaded_arrives(name, tmp_path):
    (base := make(name, 0)).save_pretrained(folder := tmp_path / "base")
    with_lora(base, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    (model := type(base).from_pretrained(folder)).load_adapter(str(tmp_path / "adapter"))
    assert_arrives(model.eval(), type(base), folder, input_ids=TOKENS)


def test_a_tied_head_may_have_another_name_in_the_checkpoint(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    (model := transformers.GPTNeoXForCausalLM(config)).save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        assert_arrives(trained(each), type(model), tmp_path, input_ids=TOKENS)


def test_a_tie_under_any_name_is_kept_or_refused(tmp_path):
    (base := whisper()).save_pretrained(tmp_path)
    options = {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [4, 5]}}
    inputs = {"input_features": torch.ones(1, 4, 16), "decoder_input_ids": TOKENS}
    assert_arrives(trained(with_lora(base, **options)), type(base), tmp_path, **inputs)
    for options in (
        {"target_modules": ["proj_out"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["proj_out"]},
    ):
        with Vllm(1) as server, weights.VLLM(server.url, checkpoint=tmp_path) as engines:
            with pytest.raises(ValueError, match="ties 'proj_out.weight' to .* values differ"):
                engines.push(trained(with_lora(whisper(), **options)))
            assert not server.pauses
