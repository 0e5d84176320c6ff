"""`VLLM` and `SGLang`. `tests/engines` has the same against whole servers."""

import base64
import errno
import itertools
import os
import signal
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import ncclink
from ncclink import weights
from ncclink._arrays._views import View
from ncclink.weights._engines import _delivery, _engine, _http, _servers
from tests.support.processes import HOST, SIMULATED_TORCH, on_ranks
from tests.weights.servers import Refused, Sglang, Vllm, assert_serving

KEY = "sk-never-shown"
ENGINES = {
    "vllm": (weights.VLLM, Vllm, "update_weights", "start_weight_update"),
    "sglang": (weights.SGLang, Sglang, "update_weights_from_distributed", "begin_weight_update"),
}
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
both = pytest.mark.parametrize("kind", ENGINES)


def ending_at(server, route):
    """The timeout passes once the server has been asked this, however slow the machine is."""
    usual = _http.Patience.remaining
    return mock.patch.object(
        _http.Patience, "remaining", lambda self: 0 if route in server.routes else usual(self)
    )


def state(seed):
    generator = np.random.default_rng(seed)
    shapes = {"scalar": (), "empty": (0, 2), "small": (3, 5), "large": (700, 1000), "last": (2,)}
    found = {name: generator.random(shape, "f") for name, shape in shapes.items()}
    return found | {"scalar": np.array(seed), "small": found["small"].T}


@both
@on_ranks(1, (HOST,))
def test_every_worker_of_every_server_gets_each_push(kind):
    import torch

    client, server, *_ = ENGINES[kind]
    with server(2, KEY) as first, server(1, KEY) as second:
        as_typed = [f" {first.url}/v1/\n", f"{second.url[7:]}/v1/chat/completions"]
        with client(as_typed, api_key=f"Bearer {KEY}\n", timeout=60) as engines:
            engines.push(state(1))
            assert_serving([first, second], state(1))
            engines.push(iter(state(2).items()), np.float16, lambda name: name)
            halves = {n: x.astype("e") if x.dtype == "f" else x for n, x in state(2).items()}
            assert_serving([first, second], halves)
            assert first.weight_version == second.weight_version == "2"
            fp8 = {"fp8": torch.tensor([0.5, 2])}
            engines.push(fp8, dtype=torch.float8_e4m3fn, partial=True, version=np.int64(40))
            assert first.weights[1]["fp8"].tolist() == [0.5, 2] and first.weight_version == "40"

            del first.routes[:]
            for source, error, text in [
                ({"odd": np.ones(1, "h")}, TypeError, "cannot take 'odd' as int16"),
                (iter(()), ValueError, "has no tensors"),
            ]:
                with pytest.raises(error, match=text):
                    engines.push(source)
            for option in ({"running": "drain"}, {"partial": 1}, {"version": 1.5}, {"version": ""}):
                with pytest.raises(
                    (TypeError, ValueError), match=f"{next(iter(option))} (must|can)"
                ):
                    engines.push(state(1), **option)
            assert first.routes == []
        with pytest.raises(ncclink.ClosedError):
            engines.push(state(1))


@both
@on_ranks(1, (HOST,))
def test_no_request_ends_inside_a_layer(kind):
    import torch  # noqa: F401  (for SGLang's store)

    client, server, *_ = ENGINES[kind]
    parts = (
        "q_a_proj.weight",
        "q_a_layernorm.weight",
        "q_b_proj.weight",
        "kv_a_proj_with_mqa.weight",
    )
    layers = [[f"model.layers.{n}.self_attn.{part}" for part in parts] for n in range(12)]
    head = ["lm_head.weight", "lm_head.weight_scale"]
    tensors = {name: np.ones(1 << 17, "f") for name in itertools.chain(*layers, head)}
    tensors["lm_head.weight"] = np.ones(6 << 18, "f")  # alone, it is more than a request's size
    by_part = dict(sorted(tensors.items(), key=lambda item: item[0].split(".")[-2:]))
    pairs = [layers[at] + layers[at + 1] for at in range(0, 12, 2)]
    with mock.patch.object(_delivery, "REQUEST_BYTES", 5 << 20):
        with server(2) as own, client(own.url) as engines:
            for source in (iter(tensors.items()), tensors, by_part, list(by_part.items())):
                own.requests, own.flushes = [], 0
                engines.push(source)
                assert sorted(map(sorted, own.requests)) == sorted(map(sorted, [*pairs, head]))
                assert own.flushes == 1


@on_ranks(1, (HOST,))
def test_running_requests_are_awaited_kept_or_ended():
    import torch  # noqa: F401

    for kind, modes in [
        ("vllm", {"wait": ["wait", "keep"], "keep": ["keep"], "abort": ["abort"]}),
        ("sglang", {"wait": ["in_place"] * 2, "keep": ["retract"], "abort": ["abort"]}),
    ]:
        client, server, *_ = ENGINES[kind]
        with server(1) as own, client(own.url) as engines:
            for running, wanted in modes.items():
                own.pauses, own.flushes, own.is_busy = [], 0, True
                engines.push(state(1), running=running)
                assert (own.pauses, own.flushes) == (wanted, 1)

    def preempt_once():
        if own.pauses:
            own.metrics = {**own.metrics, "num_requests_waiting{}": 3}  # which have not begun
        else:
            own.metrics = {"num_preemptions_total{}": 1, "num_requests_waiting{}": 1}

    def run_it():
        own.metrics = {**own.metrics, "num_requests_waiting{}": 0}

    with Vllm(1, sleep=preempt_once, resume=run_it) as own, weights.VLLM(own.url) as engines:
        engines.push(state(1))
        assert own.pauses == ["wait", "wait", "keep"]


@both
@on_ranks(1, (HOST,))
def test_a_refusal_says_what_became_of_the_servers_and_the_next_push_mends_it(kind):
    import torch  # noqa: F401

    client, server, update, begin = ENGINES[kind]
    end = "finish_weight_update" if kind == "vllm" else "end_weight_update"
    with server(1, KEY) as sound, server(2, KEY) as faulty:
        with client([sound.url, faulty.url], api_key=KEY, timeout=60) as engines:
            for route, fault, text, stays_paused in [
                (begin, (400, f"no {KEY}!"), r"400: no \[the API key\]!$", False),
                (update, (500, "no memory"), "no memory; .* stays paused", True),
                (end, (500, "incomplete"), "incomplete; .* stays paused", True),
            ]:
                faulty.faults, version = {route: fault}, sound.weight_version
                with pytest.raises(ncclink.Error, match=text) as caught:
                    engines.push(state(1))
                assert KEY not in "".join(traceback.format_exception(caught.value))
                for each in (sound, faulty):
                    assert each.is_paused == stays_paused
                    assert each.weight_version.startswith("incomplete" if stays_paused else version)
                faulty.faults = {}
                engines.push(state(2))
                assert_serving([sound, faulty], state(2))
            faulty.faults = dict.fromkeys(["resume", "continue_generation"], (500, "not now"))
            with pytest.raises(ncclink.Error, match="not now; generation may stay paused"):
                engines.push(state(1))
            assert faulty.is_paused and not sound.is_paused
            faulty.faults = {}
            engines.push(state(2))
            assert_serving([sound, faulty], state(2))


@both
@on_ranks(1, (HOST,))
def test_silence_is_named_and_a_server_whose_weights_are_whole_goes_on(kind):
    import torch  # noqa: F401

    client, server, update, _ = ENGINES[kind]
    drain = "sleep" if kind == "vllm" else "plugin_weight_update"
    for route, text in [(drain, "finish its requests.*running='keep'"), (update, "restart")]:
        with server(1, **{route: "hang"}) as own, client(own.url) as engines:
            own.is_busy = route == drain
            with ending_at(own, route), pytest.raises(TimeoutError, match=f"{own.url}.*{text}"):
                engines.push(state(1))
            assert own.is_paused == (route == update)
            own.faults = {}
            engines.push(state(2))
            assert_serving([own], state(2))


@both
@on_ranks(1, (HOST,))
def test_a_mixture_is_never_served(kind):
    import torch  # noqa: F401

    client, server, update, _ = ENGINES[kind]
    a, b, c = ({f"{name}.weight": np.ones(2)} for name in "abc")

    def fail_after_one():
        if own.requests:
            raise Refused(500, "no memory")

    with mock.patch.object(_delivery, "REQUEST_BYTES", 1):
        with server(1, **{update: fail_after_one}) as own, client(own.url) as engines:
            with pytest.raises(ncclink.Error, match="stays paused"):
                engines.push(a | b)
            own.faults = {}
            for partial in (False, True):
                with pytest.raises(ValueError, match="(?s)partly written.*a.weight.*b.weight"):
                    engines.push(c, partial=partial)
            with client(own.url) as other, pytest.raises(ValueError, match="push the whole model"):
                other.push(c, partial=True)
            assert own.is_paused and own.requests == [["a.weight"]]
            with client(own.url) as other:
                other.push(a | b | c)
            assert_serving([own], a | b | c)


@both
@on_ranks(1, (HOST,))
def test_clients_and_the_user_do_not_undo_each_others_work(kind):
    import torch  # noqa: F401

    client, server, update, _ = ENGINES[kind]
    with server(2) as own, client(own.url) as first:
        with client(own.url) as second:
            second.push(state(1))
            first.push(state(2))
            first.close()
            second.push(state(3))
            assert_serving([own], state(3))

            own.is_paused = True
            with pytest.raises(ncclink.Error, match="is paused or asleep"):
                second.push(state(4))
            assert own.is_paused
            own.is_paused = False

            own.faults = {update: lambda: setattr(own, "weight_version", "incomplete-push-other")}
            for size in (1, 1 << 30):  # with more requests to come, and during the last
                with mock.patch.object(_delivery, "REQUEST_BYTES", size):
                    with pytest.raises(ncclink.Error, match="another client began to push"):
                        second.push({"a.x": np.ones(1), "b.x": np.ones(1)} | state(5))
                assert own.is_paused and own.weight_version == "incomplete-push-other"
            if kind == "vllm":
                assert own.comms  # which are the other's by now
                own.metrics = {'engine_sleep_state{sleep_state="discard_all"}': 1}
                with pytest.raises(ncclink.Error, match="is paused or asleep"):
                    second.push(state(4))
        with pytest.raises(ValueError, match="are the same server"):
            client([own.url, own.url.replace("127.0.0.1", "localhost")])


@both
@on_ranks(1, (HOST,))
def test_ctrl_c_lets_the_workers_leave_nccl(kind):
    import torch  # noqa: F401

    client, server, update, _ = ENGINES[kind]
    interrupted = threading.Event()

    def on_signal(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def interrupt():
        os.kill(os.getpid(), signal.SIGUSR1)
        interrupted.wait(60)

    signal.signal(signal.SIGUSR1, on_signal)
    with server(2, **{update: interrupt}) as own, client(own.url) as engines:
        with mock.patch.object(_servers, "CLEAN_UP_SECONDS", 60):
            with pytest.raises(KeyboardInterrupt) as caught:
                engines.push(state(1))
        assert "stays paused" in caught.value.__notes__[0]
        assert [got.keys() for got in own.weights] == [state(1).keys()] * 2


@on_ranks(1, (HOST,))
def test_sglangs_store_takes_nobody_once_the_workers_are_in():
    import torch  # noqa: F401

    def knock():
        with socket.socket() as stranger:
            answers.append(stranger.connect_ex((own.store.host, own.store.port)))
        own.store.set("the workers", "still can")

    answers = []
    with Sglang(1, end_weight_update=knock) as own, weights.SGLang(own.url) as engines:
        engines.push(state(1))
    assert answers == [errno.ECONNREFUSED]


@on_ranks(1, (HOST,))
def test_the_urls_of_one_data_parallel_server_share_its_workers():
    with Vllm(2) as first, Vllm(2) as second, Vllm(1) as single:
        for rank, each in enumerate([first, second]):
            each.parallel = {"data_parallel_size": 2, "data_parallel_size_local": 1}
            each.parallel |= {"data_parallel_rank": rank, "data_parallel_external_lb": True}
        with weights.VLLM([second.url, single.url, first.url], timeout=60) as engines:
            engines.push(state(1))
        assert_serving([first, second, single], state(1))
        for each in (first, second):
            with pytest.raises(ValueError, match="2 of the 4 workers.*all its ranks"):
                weights.VLLM(each.url)
        first.faults = {"server_info": (500, "no pip")}
        with pytest.raises(ncclink.UnsupportedError, match="data-parallel, and its /server_info"):
            weights.VLLM([first.url, second.url])


@on_ranks(1, (HOST,))
def test_a_server_that_is_starting_is_waited_for():
    import torch  # noqa: F401

    def start_slowly():
        if own.routes.count(route) < 3:
            raise Refused(503, "starting")

    for client, server, route in [
        (weights.VLLM, Vllm, "version"),
        (weights.SGLang, Sglang, "ready"),
    ]:
        with server(1, **{route: start_slowly}) as own, client(own.url) as engines:
            engines.push(state(1))
            assert_serving([own], state(1))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        clock = mock.patch.object(_engine, "rest", side_effect=[None, TimeoutError])
        with clock, pytest.raises(ncclink.StallError, match="to start.*refused; check the URL"):
            weights.VLLM(f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("opening", "filling", "error", "text"),
    [
        (b"HTTP/1.1 200 OK\r\nX: ", b"x", TimeoutError, "waiting for"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b" ", TimeoutError, "waiting for"),
        (CHUNKED + b"-1\r\n", bytes(1 << 20), ncclink.Error, "longer than"),
        (CHUNKED + b"fffffffffffffff\r\n", bytes(1 << 20), ncclink.Error, "longer than"),
    ],
    ids=["dripping-header", "dripping-body", "negative-chunk", "huge-chunk"],
)
@on_ranks(1, (HOST,))
def test_a_reply_without_end_is_hung_up_on(opening, filling, error, text):
    def answer():
        with listener.accept()[0] as line, pytest.raises(ConnectionError):
            line.sendall(opening)
            for count in range(6000):
                begun.routes += ["reply"] * (error is TimeoutError and count == 20)
                line.sendall(filling)
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        begun = SimpleNamespace(routes=[])
        served = pool.submit(answer)
        with ending_at(begun, "reply"), pytest.raises(error, match=text):
            weights.VLLM(f"127.0.0.1:{listener.getsockname()[1]}")
        served.result()


@on_ranks(1, (HOST,))
def test_a_server_that_cannot_take_weights_is_named_with_the_cure():
    import torch  # noqa: F401

    def refused(client, server, text, key=None, **attributes):
        with server, pytest.raises(ncclink.Error, match=text) as caught:
            vars(server).update(attributes)
            client(server.url, api_key=key, timeout=60)
        assert KEY not in "".join(traceback.format_exception(caught.value))

    absent, unset = (404, "Not Found"), (500, "Weight transfer not configured.")
    refused(weights.VLLM, Vllm(1), "0.26.1, which is too old; upgrade", version="0.26.1")
    refused(weights.VLLM, Vllm(1, get_world_size=absent), "VLLM_SERVER_DEV_MODE=1")
    refused(weights.VLLM, Vllm(2, init_weight_transfer_engine=unset), "--weight-transfer-config")
    refused(weights.VLLM, Vllm(1), "how many workers", size=None)
    refused(weights.SGLang, Sglang(1, "other"), "Unauthorized.* as api_key", KEY)
    refused(weights.SGLang, Sglang(1, init_weights_update_group=(403, "no")), "--admin-api-key")
    refused(weights.SGLang, Sglang(1), "dp_size above 1", more_info={"dp_size": 2})
    for urls in ([], "ftp://a", "a:port", "a:1,b:2", "http://me:secret@a", ["a:1", "a:1/"], None):
        with pytest.raises((TypeError, ValueError), match="URL|urls") as caught:
            weights.VLLM(urls)
        assert "secret" not in str(caught.value)

    with Vllm(1) as old, Vllm(1) as new:
        old.version = "0.34.1"  # which packs without padding
        with weights.VLLM(old.url) as engines:
            engines.push(mixed := {"odd": np.ones(3, "B")} | state(1))
        assert_serving([old], mixed)
        with pytest.raises(ncclink.UnsupportedError, match="pack tensors in another way"):
            weights.VLLM([old.url, new.url])
    newer = (
        "server_info begin_weight_update end_weight_update ready flush_cache update_weight_version"
    )
    older = dict.fromkeys(newer.split(), absent)
    with Sglang(1, **older) as old, weights.SGLang(old.url) as engines:
        old.is_updating, old.post_continue_generation = True, lambda: None
        engines.push({"x": np.arange(3)})
        assert old.weights[0]["x"].tolist() == [0, 1, 2]
        assert (old.flushes, old.weight_version) == (1, "1")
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
        with server(2) as own, client(own.url, group=dist.group.WORLD, timeout=60) as engines:
            own.faults = {update: (400, "unknown name")}
            with pytest.raises(ncclink.Error, match="unknown name"):
                engines.push(source)
            own.faults = {}
            engines.push(source)
            assert_serving([own] * (rank == 0), wanted)
            assert bool(own.routes) == (rank == 0)
            differing, own.pauses = source | {"columns": torch.full((700, 1000), 1.0 * rank)}, []
            with pytest.raises(ValueError, match="'columns'"):
                engines.push(differing)
            with pytest.raises(ValueError, match="(?s)lacks.*'columns'"):
                engines.push({f"stage {rank}": source[f"stage {rank}"]})
            assert not own.pauses
            engines.push(differing, check_replicas=False)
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
        packed = torch.empty(12, dtype=torch.uint8, device="cuda")
        return own.comms[worker].broadcast(packed, root=0).cpu().view(torch.float32).tolist()

    def warm_up(init_info):
        uid = base64.b64decode(init_info["nccl_unique_id_b64"])
        own.leave()
        own.join(uid, 1, 2)
        own.comms[0].all_reduce(arrays.put([0], "float32"))
        own.comms[0].synchronize()

    got = []
    with Vllm(1) as own:
        own.post_init_weight_transfer_engine = warm_up
        own.load = lambda *_: got.extend(own.on_workers(receive))
        with weights.VLLM(own.url, timeout=60) as engines:
            # A model's conversion leaves such work on the current stream.
            converting = mock.patch.object(_delivery, "View", lambda x: View(x * 2))
            with converting, torch.cuda.stream(torch.cuda.Stream()):  # one that no worker waits for
                engines.push({"x": torch.arange(3.0, dtype=torch.float64)}, torch.float32)
            own.load = lambda *_: None  # so it answers although nothing has arrived
            with pytest.raises(TypeError, match="NumPy array"):
                engines.push({"x": np.ones(3)})
            with mock.patch.object(engines._servers, "_seconds", 8), pytest.raises(TimeoutError):
                engines.push({"x": torch.ones(3, device="cuda")})
    assert got == [[0, 2, 4]]
