"""`VLLM` and `SGLang` against the engines' own receiving code. `.ci/engines` runs this."""

import json
import urllib.request

import pytest
import torch

import ncclink
from ncclink import weights
from tests.engines.serving import KEY, LAYOUT, digests, started
from tests.support.processes import HOST, TIMEOUT, on_ranks

CLIENTS = {"vllm": weights.VLLM, "sglang": weights.SGLang}
SIZES = 2, 1


def state_of(url):
    request = urllib.request.Request(f"{url}/state", headers={"Authorization": f"Bearer {KEY}"})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=TIMEOUT) as reply:
        return json.load(reply)


@pytest.fixture(scope="module", params=CLIENTS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def urls(kind):
    with started(kind, SIZES[0]) as first, started(kind, SIZES[1]) as second:
        state_of(first), state_of(second)
        yield first, second


def connect(kind, urls, timeout=60):
    return CLIENTS[kind](urls, api_key=KEY, timeout=timeout)


def random_bits(seed):
    torch.manual_seed(seed)
    state = {name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in LAYOUT.items()}
    for x in state.values():
        x.flatten().view(torch.uint8).random_()
    return state


def assert_serving(urls, state):
    for url, size in zip(urls, SIZES, strict=True):
        assert state_of(url) == {"is_paused": False, "weights": [digests(state)] * size}


@on_ranks(1, (HOST,))
def test_every_worker_gets_each_push_bit_for_bit(kind, urls):
    with connect(kind, urls) as engines:
        for seed in (1, 2):
            engines.push(random_bits(seed))
            assert_serving(urls, random_bits(seed))


@on_ranks(1, (HOST,))
def test_a_new_client_connects_after_one_has_closed(kind, urls):
    connect(kind, urls).close()  # without a push, SGLang's workers have not yet started NCCL
    for seed in (3, 4):
        with connect(kind, urls) as engines:
            engines.push(random_bits(seed))
        assert_serving(urls, random_bits(seed))


@pytest.mark.parametrize("place", [1, len(LAYOUT)], ids=["early", "last"])
@on_ranks(1, (HOST,))
def test_a_load_error_is_quoted_and_the_next_push_mends_it(kind, urls, place):
    pairs = list(random_bits(5).items())
    pairs.insert(place, ("stranger", torch.ones(2)))
    with connect(kind, urls) as engines:
        with pytest.raises(ncclink.Error, match="this model has no stranger.* stays paused"):
            engines.push(dict(pairs))
        assert all(state_of(url)["is_paused"] for url in urls)
        engines.push(random_bits(6))
        assert_serving(urls, random_bits(6))


@on_ranks(1, (HOST,))
def test_a_missing_flag_is_named(kind):
    cure = {
        "vllm": "not configured.*; start it with .*--weight-transfer-config",
        "sglang": "with 403: .*; start it with --admin-api-key",
    }
    with started(kind, 1, has_flag=False) as url, pytest.raises(ncclink.Error, match=cure[kind]):
        connect(kind, url, TIMEOUT)
