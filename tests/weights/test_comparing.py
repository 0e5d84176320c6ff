"""A push is compared with the server's model before anything is paused."""

import numpy as np
import pytest

from ncclink import weights
from tests.support.processes import HOST, on_ranks
from tests.weights.servers import Sglang, Vllm, assert_serving, write_checkpoint

EMBEDDING, HEAD, K = "model.embed_tokens.weight", "lm_head.weight", "self_attn.k_proj.weight"
SHAPES = {
    "self_attn.q_proj.weight": (8, 4),
    K: (2, 4),
    "self_attn.v_proj.weight": (2, 4),
    "self_attn.o_proj.weight": (4, 8),
    "mlp.gate.weight": (2, 4),
} | {
    f"mlp.experts.{n}.{side}_proj.weight": (4, 4) for n in (0, 1) for side in ("gate", "up", "down")
}
FUSED = [
    *(f"self_attn.{name}_proj.weight" for name in ("qkv", "o")),
    *(f"mlp.{name}" for name in ("gate.weight", "experts.w13_weight", "experts.w2_weight")),
]
PRINTOUT = """Model()(
  (model): Model()(
    (embed_tokens): VocabParallelEmbedding(embedding_dim=4, org_vocab_size=10, tp_size=2)
    (layers): ModuleList()(
      (0-1): 2 x Layer()(
        (self_attn): Attention()(
          (qkv_proj): QKVParallelLinear(in_features=4, output_features=6, bias=False, tp_size=2)
          (o_proj): RowParallelLinear(in_features=4, output_features=4, bias=False, tp_size=2)
"""


def model(value=1):
    shapes = {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in SHAPES.items()}
    return {
        name: np.full(shape, value, "f") for name, shape in ({EMBEDDING: (10, 4)} | shapes).items()
    }


def without(tensors, part):
    return {name: x for name, x in tensors.items() if part not in name}


def assert_refused(engines, server, cases, **options):
    server.pauses = []
    for source, text in cases:
        for form in (source, iter(source.items())):
            with pytest.raises(ValueError, match=f"(?s){text}"):
                engines.push(form, **options)
    assert not server.pauses


WRONG_NAMES = [
    (without(model(), f"1.{K}"), f"lacks.*'model.layers.1.{K}'.*partial=True"),
    (without(model(), "experts.1"), "lacks.*experts.1.down_proj"),
    (without(model(), "up_proj"), "lacks.*experts.0.up_proj"),
    (without(model(), "layers.1"), "lacks.*layers.1.self_attn.q_proj"),
    (model() | {"model.layers.0.mlp.experts.down_proj": np.ones(1)}, "has no.*experts.down_proj"),
    (model() | {"v_head.weight": np.ones(1)}, "has no 'v_head.weight'"),
    ({f"module.{name}": x for name, x in model().items()}, "has no 'module.model"),
    ({f"transformer.{name}": x for name, x in model().items()}, "has no 'transformer.model"),
    (model() | {HEAD: np.zeros((10, 4), "f")}, f"ties '{HEAD}' to '{EMBEDDING}'"),
]
WRONG_SHAPES = [
    (model() | {EMBEDDING: np.ones((12, 4))}, rf"'{EMBEDDING}'.* shape \(12, 4\)"),
    (model() | {f"model.layers.1.{K}": np.ones((4, 4))}, rf"1.{K}'.* shape \(4, 4\)"),
    (model() | {"model.layers.0.self_attn.o_proj.weight": np.ones((4, 4))}, "o_proj"),
]


@on_ranks(1, (HOST,))
def test_a_push_must_fit_the_checkpoint_that_is_given_or_that_the_server_names(tmp_path):
    import torch  # noqa: F401  (for SGLang's store)

    spare = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight"]
    saved = model() | dict.fromkeys(spare, np.ones(2))
    folder = write_checkpoint(tmp_path / "right", saved, num_hidden_layers=2)
    other = write_checkpoint(tmp_path / "other", {"x": np.ones(1)})
    for client, server, named, given in [
        (weights.VLLM, Vllm(1), folder, None),
        (weights.VLLM, Vllm(1, server_info=(500, "no pip")), folder, None),
        (weights.VLLM, Vllm(1), other, f" {folder}\n"),
        (weights.SGLang, Sglang(1), folder, None),
        (weights.SGLang, Sglang(1), "/not/here", tmp_path / "right"),
    ]:
        server.model = named
        with server, client(server.url, checkpoint=given) as engines:
            assert_refused(engines, server, WRONG_NAMES + WRONG_SHAPES)
            assert_refused(engines, server, WRONG_SHAPES, partial=True)
            assert_refused(
                engines, server, [({HEAD: model()[EMBEDDING]}, "ties|no te")], partial=True
            )
            engines.push(model(2) | {HEAD: model(2)[EMBEDDING]})
            assert_serving([server], model(2))
            engines.push(part := without(model(3), "layers.1"), partial=True)
            assert_serving([server], model(2) | part)

    (tmp_path / "other" / "model-0.safetensors").write_bytes(b"a pointer to a large file")
    with Vllm(1) as server:
        for given, text in [
            (tmp_path / "absent", "no such folder"),
            (tmp_path, "no .safetensors file"),
            (other, "model-0.safetensors is no safetensors file"),
            (7, "must be a folder or a name"),
        ]:
            with pytest.raises((TypeError, ValueError), match=text):
                weights.VLLM(server.url, checkpoint=given)


@on_ranks(1, (HOST,))
def test_a_checkpoint_may_lack_its_prefix_or_have_its_tied_head(tmp_path):
    with_head = model() | {HEAD: model()[EMBEDDING]}
    bare = {name.removeprefix("model."): x for name, x in model().items()}
    for at, (saved, is_tied, source, served) in enumerate(
        [
            (bare, True, with_head, model()),
            (with_head, True, with_head, with_head),
            (with_head, True, model(), model()),
            (with_head, False, with_head | {HEAD: model(2)[EMBEDDING]}, None),
        ]
    ):
        folder = write_checkpoint(tmp_path / str(at), saved, tie_word_embeddings=is_tied)
        with Vllm(1) as server, weights.VLLM(server.url, checkpoint=folder) as engines:
            engines.push(source)
            assert_serving([server], served or source)


@on_ranks(1, (HOST,))
def test_a_quantized_weight_needs_its_scale(tmp_path):
    query = "model.layers.0.self_attn.q_proj.weight"
    quantized = {query: np.ones((8, 4), "b"), f"{query}_scale_inv": np.ones(1, "f")}
    for folder in (write_checkpoint(tmp_path, quantized), None):
        with Vllm(1) as server:
            server.parameters = [name.replace("q_proj", "qkv_proj") for name in quantized]
            server.reload_mode = None
            with weights.VLLM(server.url, checkpoint=folder) as engines:
                plain = [({query: np.ones((8, 4), "f")}, f"has '{query}' quantized")]
                assert_refused(engines, server, plain)
                assert_refused(engines, server, plain, partial=True)
                engines.push(quantized, partial=True)
                assert_serving([server], quantized)


@on_ranks(1, (HOST,))
def test_without_a_checkpoint_it_must_fit_what_the_server_tells_and_the_push_before():
    import torch  # noqa: F401

    for client, server in [(weights.VLLM, Vllm(2)), (weights.SGLang, Sglang(2))]:
        server.model, server.printout = "/not/here", PRINTOUT
        server.parameters = [EMBEDDING, *(f"model.layers.{n}.{x}" for n in (0, 1) for x in FUSED)]
        with server, client(server.url) as engines:
            assert_refused(engines, server, WRONG_NAMES + WRONG_SHAPES * (client is weights.VLLM))
            engines.push(model(2))
            assert_serving([server], model(2))
            assert_refused(engines, server, WRONG_SHAPES)
    with Vllm(1) as server, weights.VLLM(server.url) as engines:  # which tells nothing
        engines.push(model())
        engines.push(without(model(), "layers"), partial=True)
        assert_refused(engines, server, WRONG_NAMES[:4] + WRONG_SHAPES)


@on_ranks(1, (HOST,))
def test_a_part_that_vllm_would_refuse_or_erase_is_refused_first(tmp_path):
    folder = write_checkpoint(tmp_path, model())
    whole_modules, part_of_a_module = without(model(), "layers.1"), without(model(), K)
    for mode, taken, refused, text in [
        ("auto", part_of_a_module, whole_modules, "VLLM_RELOAD_MODE=layerwise"),
        ("layerwise", whole_modules, part_of_a_module, f"would erase 'model.layers.0.{K}'"),
    ]:
        with Vllm(1) as server:
            server.reload_mode = mode
            with weights.VLLM(server.url, checkpoint=folder) as engines:
                assert_refused(engines, server, [(refused, text)], partial=True)
                engines.push(taken, partial=True)
                assert_serving([server], taken)
