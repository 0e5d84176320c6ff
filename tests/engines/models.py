"""The models that are served and pushed. All but DistilGPT2 are tiny and random."""

import huggingface_hub
import peft
import safetensors.torch
import torch
import transformers

PRETRAINED = "distilbert/distilgpt2"
PROMPT, TOLERANCE = list(range(100, 170)), 1e-3
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # so that each tensor shows in the answers
    "bos_token_id": None,
    "eos_token_id": None,
}
_CONFIGS = {
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
    # SGLang's Mixtral ignores `head_dim`, and divides the hidden size among the heads.
    "mixtral": ("mixtral", {"num_local_experts": 4, "hidden_size": 128}),
}


def make(name, seed, **changes):
    torch.manual_seed(seed)
    if name == "gpt2":
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    else:
        kind, own = _CONFIGS[name]
        config = transformers.AutoConfig.for_model(kind, **_TINY | own | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # as training would, which changes the norms too
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return model.eval()


def checkpoint_of(name, folder):
    if name == "gpt2":
        huggingface_hub.snapshot_download(
            PRETRAINED, allow_patterns=["*.safetensors", "config.json"]
        )
        return PRETRAINED
    make(name, 0).save_pretrained(folder)
    return folder


def saved(model, folder):
    """The tensors of its checkpoint, as transformers writes them."""
    model.save_pretrained(folder)
    return safetensors.torch.load_file(folder / "model.safetensors")


def with_lora(model, **options):
    """With adapters that are not zero, as after training."""
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, init_lora_weights=False, **options)
    ).eval()


def would_answer(model, prompt, tokens, log_probabilities):
    """Whether these are the model's greedy tokens, with its log-probabilities."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    own = logits.log_softmax(-1)
    chosen = own[range(len(tokens)), tokens]
    # Where two tokens are as likely as the tolerance can tell, either is the greedy one.
    differences = torch.stack([own.amax(-1) - chosen, chosen - torch.tensor(log_probabilities)])
    return bool(differences.abs().max() < TOLERANCE)


def serves(server, model):
    """The prompt is longer than a block of the cache, so one that was not flushed would show."""
    answer = server.generate(PROMPT, 8)
    assert len(answer[0]) == 8
    return would_answer(model, PROMPT, *answer)
