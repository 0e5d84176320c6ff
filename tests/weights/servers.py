"""Strict local servers in vLLM's and SGLang's protocols, whose workers are threads."""

import base64
import concurrent.futures
import http.server
import json
import math
import struct
import threading
import urllib.parse
import uuid

import numpy as np

import ncclink
from ncclink._numpy import dtype_named


class Refused(Exception):
    """Its arguments are the status and the message."""


class Server:
    """`faults` maps a route to what happens in its place, which is "hang" or a status and a
    message, or else to a function that runs before it.
    """

    model = None  # the name of its checkpoint
    parameters = ()  # their names, which it tells

    def __init__(self, workers, key=None, **faults):
        self.size, self.key, self.faults, self.routes = workers, key, faults, []
        self.weights, self.comms = [{} for _ in range(workers)], []
        self.is_paused = self.is_updating = False
        self.weight_version, self.identity = "default", uuid.uuid4().hex
        self.requests, self.pauses, self.flushes = [], [], 0  # the names in each, and the modes
        self.ended = threading.Event()
        outer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, answer = outer.serve(self.command, self.path, self.headers, text)
                self.send_response(status)
                self.end_headers()
                self.wfile.write((answer if type(answer) is str else json.dumps(answer)).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.socket.listen(2048)  # as the real servers do; Python's 5 would drop connections
        self._http.handle_error = lambda *_: None  # a client that has given up
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ended.set()
        self._http.shutdown()
        self._http.server_close()
        self.leave()

    def serve(self, method, path, headers, text):
        route, _, query = path[1:].replace("/", "_").partition("?")
        self.routes.append(route)
        try:
            if self.key and headers["Authorization"] != f"Bearer {self.key}":
                raise Refused(401, f"Unauthorized: {headers['Authorization']}")
            if (fault := self.faults.get(route)) == "hang":
                self.ended.wait()
            if callable(fault):
                fault()
            elif fault:
                raise Refused(*fault)
            if not hasattr(self, name := f"{method.lower()}_{route}"):
                raise Refused(404, "Not Found")
            arguments = json.loads(text or "{}") | dict(urllib.parse.parse_qsl(query))
            return 200, getattr(self, name)(**arguments) or self.success
        except Exception as error:
            status, message = error.args if isinstance(error, Refused) else (500, repr(error))
            return status, self.failure(message)

    def on_workers(self, work):
        with concurrent.futures.ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(work, range(self.size)))

    def join(self, uid, offset, size):
        create = ncclink.Communicator.create
        self.comms = self.on_workers(lambda at: create(size, offset + at, uid, timeout=20))

    def leave(self):
        while self.comms:
            self.comms.pop().abort()

    def load(self, names, dtypes, shapes):
        assert self.is_paused and self.is_updating and names
        self.requests.append(names)

        def receive(worker):
            arrays = [
                np.empty(*each) for each in zip(shapes, map(dtype_named, dtypes), strict=True)
            ]
            self.receive(self.comms[worker], arrays)
            self.weights[worker].update(zip(names, arrays, strict=True))

        self.on_workers(receive)

    def begin(self):
        if self.is_updating:
            raise Refused(400, "an update is already open")
        self.is_updating = True

    def end(self, weight_version=None):
        assert self.is_updating
        self.is_updating, self.weight_version = False, weight_version or self.weight_version

    def pause(self, mode):
        assert mode in self.modes
        self.is_paused = True
        self.pauses.append(mode)

    def resume(self):
        assert not self.is_updating
        self.is_paused = False


class Vllm(Server):
    success, version = {"message": "done"}, "0.36.0"
    modes, parallel, metrics, reload_mode, printout = ("abort", "keep"), {}, {}, "layerwise", ""
    post_resume = Server.resume
    post_start_weight_update, post_finish_weight_update = Server.begin, Server.end
    post_shutdown_weight_transfer_engine = Server.leave

    def failure(self, message):
        return {"error": {"message": message}}

    def receive(self, comm, arrays):
        step, offsets, size = 16 if self.version >= "0.35" else 1, [], 0
        for array in arrays:
            offsets.append(math.ceil(size / step) * step)
            size = offsets[-1] + array.nbytes if array.size else size
        assert size <= self.buffer_size
        packed = comm.broadcast(np.empty(size, "B"), root=0)
        for array, offset in zip(arrays, offsets, strict=True):
            assert offset % array.itemsize == 0
            array.flat = packed[offset : offset + array.nbytes].view(array.dtype)

    def get_version(self):
        return {"version": self.version}

    def get_get_world_size(self, include_dp="true"):
        ranks = self.parallel.get("data_parallel_size", 1) if include_dp == "true" else 1
        return {"world_size": self.size and self.size * ranks}

    def get_server_info(self, config_format):
        config = {"instance_id": self.identity, "parallel_config": self.parallel}
        config |= {"model_config": {"model": self.model}}
        return {"vllm_config": config, "vllm_env": {"VLLM_RELOAD_MODE": self.reload_mode}}

    def get_v1_models(self):
        return {"data": [{"root": self.model}]}

    def get_metrics(self):
        return "".join(f"vllm:{name} {value}\n" for name, value in self.metrics.items()) or "#"

    def get_is_paused(self):
        return {"is_paused": self.is_paused}

    def get_weight_info(self):
        return {"weight_version": self.weight_version}

    def post_update_weight_version(self, new_version):
        self.weight_version = new_version

    def post_weight_checker(self, action):
        assert action == "checksum"
        return {"checksums": {f"dp0:pp0:pcp0:tp0:{name}": "0" for name in self.parameters}}

    def post_collective_rpc(self, method):
        assert method == "get_model_inspection"
        return {"results": [self.printout] * self.size}

    def post_pause(self, mode):
        self.pause(mode)
        self.flushes += 1

    def post_sleep(self, level, mode):
        assert (level, mode) == ("0", "wait")
        self.is_paused = True
        self.pauses.append(mode)

    def post_wake_up(self, tags):
        assert tags == "scheduling"

    def post_init_weight_transfer_engine(self, init_info):
        def init(nccl_unique_id_b64, rank_offset, world_size, packed, packed_buffer_size_bytes):
            assert packed and rank_offset > 0
            rank_offset += self.size * self.parallel.get("data_parallel_rank", 0)
            self.buffer_size = packed_buffer_size_bytes
            self.leave()
            self.join(base64.b64decode(nccl_unique_id_b64, validate=True), rank_offset, world_size)
            self.on_workers(lambda at: self.comms[at].all_reduce(np.zeros(1, "f")))

        init(**init_info)

    def post_update_weights(self, update_info):
        assert list(update_info) == ["names", "dtype_names", "shapes"]
        self.load(*update_info.values())


class Sglang(Server):
    success, more_info, group = {"success": True, "message": "done"}, {}, None
    modes, is_busy = ("abort", "retract", "in_place"), False
    post_pause_generation, post_continue_generation = Server.pause, Server.resume
    post_begin_weight_update, post_end_weight_update = Server.begin, Server.end

    def failure(self, message):
        return {"success": False, "message": message}

    def receive(self, comm, arrays):
        for array in arrays:
            as_bytes = array.dtype.name.startswith(("float8", "bool"))
            comm.broadcast(array.view("B") if as_bytes else array, root=0)

    def get_get_server_info(self):
        own = {"model_path": self.model, "startup_time": self.identity}
        return {"tp_size": self.size, "dp_size": 1, "pp_size": 1} | own | self.more_info

    get_server_info = get_get_server_info

    def get_model_info(self):
        return {"weight_version": self.weight_version}

    def get_ready(self):
        if self.is_paused:
            raise Refused(503, "")

    def post_update_weight_version(self, new_version, abort_all_requests=True):
        assert not abort_all_requests
        self.weight_version = new_version

    def post_weights_checker(self, action):
        assert action == "checksum"
        return {"ranks": [{"checksums": dict.fromkeys(self.parameters, "0")}]}

    def post_flush_cache(self):
        if self.is_busy and self.pauses[-1] == "in_place":
            raise Refused(400, "Flush cache failed.")
        self.flushes += 1
        return "Cache flushed."

    def post_plugin_weight_update(self, handler):
        self.is_busy &= self.is_paused  # it waits for the running requests
        raise Refused(400, "plugin_weight_update must run in a session")

    def post_init_weights_update_group(
        self, master_address, master_port, rank_offset, world_size, group_name, backend
    ):
        import torch.distributed as dist

        assert backend == "nccl" and group_name != self.group
        self.leave()
        self.store = dist.TCPStore(master_address, master_port, world_size)
        self.group, self.place = group_name, (rank_offset, world_size)

    def post_update_weights_from_distributed(
        self, names, dtypes, shapes, group_name, flush_cache=True, weight_version=None
    ):
        assert group_name == self.group
        self.flushes += flush_cache
        self.weight_version = weight_version or self.weight_version
        if not self.comms:
            self.join(self.store.get(f"{group_name}/{group_name}//cuda//0"), *self.place)
        self.load(names, dtypes, shapes)

    def post_destroy_weights_update_group(self, group_name):
        assert group_name == self.group
        self.on_workers(lambda at: self.comms and self.comms[at].close(5))


def write_checkpoint(folder, arrays, **config):
    """In two files with an index. Only their headers are there, since nothing more may be read."""
    folder.mkdir(exist_ok=True)
    files = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(arrays)}
    for file in set(files.values()):
        shapes = {name: {"shape": x.shape} for name, x in arrays.items() if files[name] == file}
        header = json.dumps(shapes | {"__metadata__": {"format": "pt"}}).encode()
        (folder / file).write_bytes(struct.pack("<Q", len(header)) + header)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def assert_serving(servers, wanted):
    for server in servers:
        assert not server.is_paused and not server.is_updating
        for got in server.weights:
            assert got.keys() == wanted.keys()
            for name, x in wanted.items():
                np.testing.assert_array_equal(got[name], x, strict=True)
