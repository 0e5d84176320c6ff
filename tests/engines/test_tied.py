"""A dense Qwen3 with tied embeddings: adapters, requests in progress, and each refusal."""

import concurrent.futures
import contextlib
import copy
import itertools
import threading

import peft
import pytest
import torch

import ncclink
from tests.engines.models import make, saved, serves, with_lora, would_answer
from tests.engines.serving import wait_until

MODEL = "tied"
VLLM_OPTIONS = {"cache_bytes": 200_000}  # six blocks of 32 tokens
SHORT_PROMPT = [5, 6, 7]
K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def test_each_push_is_served_with_its_version(server):
    with server.client() as engines:
        for seed, version, reported in [(1, None, "1"), (2, "step-7", "step-7"), (3, None, "3")]:
            model = make(MODEL, seed)
            assert not serves(server, model)
            engines.push(torch.compile(model) if version else model, version=version)
            assert serves(server, model) and server.version() == reported
        model = make(MODEL, 4)  # whose head comes last, and as a copy
        engines.push((name, x.clone()) for name, x in model.state_dict().items())
        assert serves(server, model)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_an_adapter_is_merged_and_the_trainers_model_stays_as_it_was(server, options):
    model = with_lora(make(MODEL, 5), target_modules="all-linear", **options)
    before = copy.deepcopy(model.state_dict())
    with server.client() as engines:
        engines.push(model)
        assert serves(server, model)
        with model.disable_adapter():
            assert not serves(server, model)
            engines.push(model)
            assert serves(server, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_cannot_be_merged_is_refused(vllm):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    quantized = with_lora(make(MODEL, 5), target_modules=["k_proj"])
    layer = quantized.get_base_model().model.layers[1].self_attn.k_proj.base_layer
    layer.weight.data = layer.weight.data.to(torch.int8)
    with vllm.client() as engines:
        with pytest.raises(ValueError, match="a learned prompt cannot be merged"):
            engines.push(peft.get_peft_model(make(MODEL, 5), prompt))
        with pytest.raises(ValueError, match="layers.1.self_attn.k_proj.*weights are quantized"):
            engines.push(quantized)


def test_a_missing_key_is_named(sglang):
    with pytest.raises(ncclink.Error, match="pass its --admin-api-key as api_key"):
        sglang.client(api_key=None)


@pytest.mark.parametrize("has_checkpoint", [True, False], ids=["checkpoint", "no-checkpoint"])
def test_another_model_is_refused_and_the_server_goes_on(
    server, sglang, has_checkpoint, without_checkpoint, tmp_path
):
    right = make(MODEL, 6)
    tensors = saved(make(MODEL, 7), tmp_path)
    wrong = [
        ({name: x for name, x in tensors.items() if name != K_PROJ}, f"lacks.*{K_PROJ}"),
        (tensors | {"v_head.weight": torch.ones(1, 64)}, "has no 'v_head.weight'"),
        (make(MODEL, 7, num_hidden_layers=1), "lacks.*model.layers.1"),
        (make(MODEL, 7, tie_word_embeddings=False), "ties 'lm_head.weight'"),
        (with_lora(make(MODEL, 7), target_modules=["lm_head"]), "ties 'lm_head.weight'"),
    ]
    if has_checkpoint or server is not sglang:  # which tells no shapes
        wrong += [
            (make(MODEL, 7, intermediate_size=256), r"gate_proj.weight'.* shape \(256, 64\)"),
            (make(MODEL, 7, vocab_size=300), r"embed_tokens.weight'.* shape \(300, 64\)"),
        ]
    with contextlib.nullcontext() if has_checkpoint else without_checkpoint():
        with server.client() as engines:
            engines.push(right, version="right")
        for source, text in wrong:
            with server.client() as engines, pytest.raises(ValueError, match=f"(?s){text}"):
                engines.push(source)
    assert serves(server, right) and server.version() == "right"


def test_a_part_is_pushed_if_the_server_can_take_it(server, vllm, tmp_path):
    old, new = make(MODEL, 8), make(MODEL, 9)
    new.get_parameter(K_PROJ).data = old.get_parameter(K_PROJ).data
    tensors = saved(new, tmp_path)
    with server.client() as engines:
        engines.push(old)
        engines.push({name: x for name, x in tensors.items() if name != K_PROJ}, partial=True)
        assert serves(server, new)
        if server is vllm:
            with pytest.raises(ValueError, match="refuses an update without 'model.embed_tokens"):
                engines.push({K_PROJ: -tensors[K_PROJ]}, partial=True)
        else:
            new.get_parameter(K_PROJ).data = -tensors[K_PROJ]
            engines.push({K_PROJ: -tensors[K_PROJ]}, partial=True)
        assert serves(server, new)


def test_two_clients_take_turns_and_one_server_is_not_taken_for_two(server):
    with server.client() as first:
        with server.client() as second:
            for seed, engines in enumerate([first, second, first], 10):
                engines.push(model := make(MODEL, seed))
                assert serves(server, model)
        first.push(model := make(MODEL, 13))
    with pytest.raises(ValueError, match="are the same server"):
        server.client_kind([server.url, server.url.replace("127.0.0.1", "localhost")])
    assert serves(server, model)


def test_the_users_own_pause_or_sleep_is_not_ended(server, vllm):
    ways = [(server.pause, server.resume)]
    ways += [(("/sleep?level=1", {}), ("/wake_up", {}))] * (server is vllm)
    with server.client() as engines:
        engines.push(model := make(MODEL, 14))
        for stop, go_on in ways:
            server.read(*stop)
            for _ in range(2):  # so the first has not resumed it
                with pytest.raises(ncclink.Error, match="is paused or asleep"):
                    engines.push(make(MODEL, 15))
            server.read(*go_on)
            assert serves(server, model)


def test_by_default_no_request_is_lost_and_none_mixes_two_models(server):
    old, new, is_over = make(MODEL, 16), make(MODEL, 17), threading.Event()

    def keep_asking(length):
        answers = []
        while not is_over.is_set():
            answers.append(server.generate(SHORT_PROMPT, length))
        return [*answers, server.generate(SHORT_PROMPT, 2)]

    lengths = 2, 10, server.long_answer // 2
    with server.client() as engines, concurrent.futures.ThreadPoolExecutor() as pool:
        engines.push(old)
        users = [pool.submit(keep_asking, length) for length in lengths]
        try:
            wait_until(lambda: server.running() >= 2)
            engines.push(new)
        finally:
            is_over.set()
    for length, user in zip(lengths, users, strict=True):
        *answers, last = user.result()
        assert {len(tokens) for tokens, _ in answers} == {length}
        later = itertools.dropwhile(lambda each: would_answer(old, SHORT_PROMPT, *each), answers)
        assert all(would_answer(new, SHORT_PROMPT, *each) for each in [*later, last])


def test_a_request_that_vllm_has_put_back_in_its_queue_finishes_too(vllm):
    old, new, prompts = make(MODEL, 18), make(MODEL, 19), [[first] * 10 for first in range(4)]
    with vllm.client() as engines, concurrent.futures.ThreadPoolExecutor() as pool:
        engines.push(old)
        before = vllm.metric("num_preemptions_total")
        answers = [pool.submit(vllm.generate, prompt, 35) for prompt in prompts]  # two blocks each
        wait_until(lambda: vllm.running() == 4 or vllm.metric("num_preemptions_total") > before)
        engines.push(new)
    assert vllm.metric("num_preemptions_total") > before
    for prompt, answer in zip(prompts, answers, strict=True):
        assert would_answer(old, prompt, *answer.result())


@pytest.mark.parametrize("running", ["keep", "abort"])
def test_a_request_can_be_kept_or_ended_instead(server, running):
    old, new, length = make(MODEL, 20), make(MODEL, 21), server.long_answer
    with server.client() as engines, concurrent.futures.ThreadPoolExecutor() as pool:
        engines.push(old)
        wait_until(lambda: not server.running())
        answer = pool.submit(server.generate, SHORT_PROMPT, length)
        wait_until(server.running)
        engines.push(new, running=running)
    tokens, chances = answer.result()
    if running == "keep":
        assert len(tokens) == length
        assert would_answer(old, SHORT_PROMPT, tokens[:1], chances[:1])
        assert would_answer(new, SHORT_PROMPT + tokens[:-5], tokens[-5:], chances[-5:])
    else:
        assert len(tokens) < length
    assert serves(server, new)
