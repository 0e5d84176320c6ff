"""`VLLM` and `SGLang`. `tests/engines` has the same against the engines' own code."""

import base64
import os
import socket
import traceback

import numpy as np
import pytest

import ncclink
from ncclink import weights
from tests.support.processes import HOST, SIMULATED_TORCH, on_ranks
from tests.weights.servers import Sglang, Vllm

KEY = "sk-never-shown"
ENGINES = {
    "vllm": (weights.VLLM, Vllm, "update_weights", "start_weight_update"),
    "sglang": (weights.SGLang, Sglang, "update_weights_from_distributed", "begin_weight_update"),
}
both = pytest.mark.parametrize("kind", ENGINES)


def state(seed):
    generator = np.random.default_rng(seed)
    shapes = {"scalar": (), "empty": (0, 2), "small": (3, 5), "large": (700, 1000), "last": (2,)}
    found = {name: generator.random(shape, "f") for name, shape in shapes.items()}
    return found | {"scalar": np.array(seed), "small": found["small"].T}


def assert_serving(servers, wanted):
    for server in servers:
        assert not server.is_paused and not server.is_updating
        for got in server.weights:
            assert {n: (x.dtype, x.tolist()) for n, x in got.items()} == {
                n: (x.dtype, x.tolist()) for n, x in wanted.items()
            }


@both
@on_ranks(1, (HOST,))
def test_every_worker_of_every_server_gets_each_push(kind):
    import torch

    client, server, *_ = ENGINES[kind]
    with server(2, KEY) as first, server(1, KEY) as second:
        as_typed = [f" {first.url}/v1/\n", f"{second.url[7:]}/v1/chat/completions"]
        with client(as_typed, api_key=f"Bearer {KEY}\n", timeout=30) as engines:
            engines.push(state(1))
            assert_serving([first, second], state(1))
            engines.push(iter(state(2).items()), np.float16, lambda name: name)
            halves = {n: x.astype("e") if x.dtype == "f" else x for n, x in state(2).items()}
            assert_serving([first, second], halves)
            engines.push({"fp8": torch.tensor([0.5, 2])}, dtype=torch.float8_e4m3fn)
            assert first.weights[1]["fp8"].tolist() == [0.5, 2]

            del first.routes[:]
            for source, error, text in [
                ({"odd": np.ones(1, "h")}, TypeError, "cannot take 'odd' as int16"),
                (iter(()), ValueError, "has no tensors"),
            ]:
                with pytest.raises(error, match=text):
                    engines.push(source)
            assert first.routes == []
        assert first.routes[0].startswith(("shutdown", "destroy"))
        with pytest.raises(ncclink.ClosedError):
            engines.push(state(1))


@both
@on_ranks(1, (HOST,))
def test_a_refusal_or_silence_says_what_to_do_and_the_next_push_mends_it(kind):
    import torch  # noqa: F401  (for SGLang's store)

    client, server, update, begin = ENGINES[kind]
    with server(1, KEY) as sound, server(2, KEY) as faulty:
        with client([sound.url, faulty.url], api_key=KEY, timeout=4) as engines:
            for route, fault, error, text, stays_paused in [
                # A new client cannot know that the weights are whole.
                (begin, (503, "busy"), ncclink.Error, "busy; generation may stay paused", True),
                (begin, (400, f"no {KEY}!"), ncclink.Error, r"400: no \[the API key\]!$", False),
                (update, (500, "no memory"), ncclink.Error, "no memory; .* stays paused", True),
                (update, "hang", TimeoutError, f"4 s waiting for .*{faulty.url}.* restart", True),
            ]:
                faulty.faults = {route: fault}
                with pytest.raises(error, match=text) as caught:
                    engines.push(state(1))
                assert KEY not in "".join(traceback.format_exception(caught.value))
                assert sound.is_paused == faulty.is_paused == stays_paused
                faulty.faults = {}
                engines.push(state(2))
                assert_serving([sound, faulty], state(2))
            faulty.faults = dict.fromkeys(["resume", "continue_generation"], (500, "not now"))
            with pytest.raises(ncclink.Error, match="not now; generation may stay paused"):
                engines.push(state(1))
            assert faulty.is_paused and not sound.is_paused


@on_ranks(1, (HOST,))
def test_a_server_that_cannot_take_weights_is_named_with_the_cure():
    import torch  # noqa: F401

    def refused(client, server, text, key=None, **attributes):
        with server, pytest.raises(ncclink.Error, match=text) as caught:
            vars(server).update(attributes)
            client(server.url, api_key=key, timeout=20)
        assert KEY not in "".join(traceback.format_exception(caught.value))

    absent, unset = (404, "Not Found"), (500, "Weight transfer not configured.")
    refused(weights.VLLM, Vllm(1), "0.26.1, which is too old; upgrade", version="0.26.1")
    refused(weights.VLLM, Vllm(1, get_world_size=absent), "VLLM_SERVER_DEV_MODE=1")
    refused(weights.VLLM, Vllm(2, init_weight_transfer_engine=unset), "--weight-transfer-config")
    refused(weights.VLLM, Vllm(1), "how many workers", size=None)
    refused(weights.SGLang, Sglang(1, "other"), "Unauthorized.* as api_key", KEY)
    refused(weights.SGLang, Sglang(1, init_weights_update_group=(403, "no")), "--admin-api-key")
    refused(weights.SGLang, Sglang(1), "dp_size above 1", more_info={"dp_size": 2})
    with socket.socket() as unused, pytest.raises(ncclink.Error, match="check the URL"):
        unused.bind(("127.0.0.1", 0))
        weights.VLLM(f"127.0.0.1:{unused.getsockname()[1]}")
    for urls in ([], "ftp://a", "a:port", "a:1,b:2", "http://me:secret@a", ["a:1", "a:1/"], None):
        with pytest.raises((TypeError, ValueError), match="URL|urls") as caught:
            weights.VLLM(urls)
        assert "secret" not in str(caught.value)

    older = dict.fromkeys(["server_info", "begin_weight_update", "end_weight_update"], absent)
    with Sglang(1, **older) as old, weights.SGLang(old.url) as engines:
        old.is_updating, old.post_continue_generation = True, lambda: None
        engines.push({"x": np.arange(3)})
        assert old.weights[0]["x"].tolist() == [0, 1, 2]
    assert os.environ["NCCL_CUMEM_ENABLE"] == "0"


@on_ranks(2, (HOST,))
def test_a_group_pushes_its_shards_and_every_rank_hears_of_a_refusal(rank):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    mesh, whole = init_device_mesh("cpu", (2,)), state(1)["large"]
    source = {
        "columns": distribute_tensor(torch.tensor(whole), mesh, [Shard(1)]),
        f"stage {rank}": torch.full((2,), rank),
    }
    wanted = {"columns": whole, "stage 0": np.full(2, 0), "stage 1": np.full(2, 1)}
    for client, server, update, _ in ENGINES.values():
        with server(2) as own, client(own.url, group=dist.group.WORLD, timeout=30) as engines:
            own.faults = {update: (400, "unknown name")}
            with pytest.raises(ncclink.Error, match="unknown name"):
                engines.push(source)
            own.faults = {}
            engines.push(source)
            assert_serving([own] * (rank == 0), wanted)
            assert bool(own.routes) == (rank == 0)
    with Vllm(1) as own, weights.VLLM(own.url) as engines:
        with pytest.raises(ValueError, match="every rank that holds a shard must take part"):
            engines.push(source)
    with pytest.raises(ValueError, match="urls must list"):
        weights.VLLM([], group=dist.group.WORLD)
    dist.destroy_process_group()


@on_ranks(1, (SIMULATED_TORCH,))
def test_a_push_from_host_memory_goes_through_the_device(arrays):
    import torch

    def receive(worker):
        return own.comms[worker].broadcast(torch.empty(3, device="cuda"), root=0).tolist()

    def warm_up(init_info):
        uid = base64.b64decode(init_info["nccl_unique_id_b64"])
        own.join(uid, 1, 2)
        own.comms[0].all_reduce(arrays.put([0], "float32"))

    got = []
    with Vllm(1) as own:
        own.post_init_weight_transfer_engine = warm_up
        own.load = lambda *_: got.extend(own.on_workers(receive))
        with weights.VLLM(own.url, timeout=8) as engines:
            engines.push({"x": torch.arange(3.0, dtype=torch.float64)}, torch.float32)
            own.load = lambda *_: None  # so it answers although nothing has arrived
            with pytest.raises(TimeoutError):
                engines.push({"x": torch.ones(3, device="cuda")})
    assert got == [[0, 1, 2]]
