"""Strict local servers in vLLM's and SGLang's protocols, whose workers are threads."""

import base64
import concurrent.futures
import http.server
import json
import threading

import numpy as np

import ncclink
from ncclink._numpy import dtype_named


class Refused(Exception):
    """Its arguments are the status and the message."""


class Server:
    """`faults` maps a route to what happens in its place: "hang", or a status and a message."""

    def __init__(self, workers, key=None, **faults):
        self.size, self.key, self.faults, self.routes = workers, key, faults, []
        self.weights, self.comms = [{} for _ in range(workers)], []
        self.is_paused = self.is_updating = False
        self.ended = threading.Event()
        outer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, answer = outer.serve(self.command, self.path, self.headers, text)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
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
        route, _, query = path[1:].partition("?")
        self.routes.append(route)
        try:
            if self.key and headers["Authorization"] != f"Bearer {self.key}":
                raise Refused(401, f"Unauthorized: {headers['Authorization']}")
            if (fault := self.faults.get(route)) == "hang":
                self.ended.wait()
            if fault:
                raise Refused(*fault)
            if not hasattr(self, name := f"{method.lower()}_{route}"):
                raise Refused(404, "Not Found")
            arguments = json.loads(text or "{}") | dict([query.split("=")] * bool(query))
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

        def receive(worker):
            for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
                array = self.weights[worker][name] = np.empty(shape, dtype_named(dtype))
                self.comms[worker].broadcast(self.on_the_wire(array), root=0)

        self.on_workers(receive)

    def begin(self):
        if self.is_updating:
            raise Refused(400, "an update is already open")
        self.is_updating = True

    def end(self):
        assert self.is_updating
        self.is_updating = False

    def pause(self, mode):
        assert mode == "abort"
        self.is_paused = True

    def resume(self):
        assert not self.is_updating
        self.is_paused = False


class Vllm(Server):
    success, version = {"message": "done"}, "0.35.0"
    post_pause, post_resume = Server.pause, Server.resume
    post_start_weight_update, post_finish_weight_update = Server.begin, Server.end
    post_shutdown_weight_transfer_engine = Server.leave

    def failure(self, message):
        return {"error": {"message": message}}

    def on_the_wire(self, array):
        return array

    def get_version(self):
        return {"version": self.version}

    def get_get_world_size(self):
        return {"world_size": self.size}

    def post_init_weight_transfer_engine(self, init_info):
        def init(nccl_unique_id_b64, rank_offset, world_size, packed):
            assert not packed
            self.leave()
            self.join(base64.b64decode(nccl_unique_id_b64, validate=True), rank_offset, world_size)
            self.on_workers(lambda at: self.comms[at].all_reduce(np.zeros(1, "f")))

        init(**init_info)

    def post_update_weights(self, update_info):
        assert list(update_info) == ["names", "dtype_names", "shapes"]
        self.load(*update_info.values())


class Sglang(Server):
    success, more_info, group = {"success": True, "message": "done"}, {}, None
    post_pause_generation, post_continue_generation = Server.pause, Server.resume
    post_begin_weight_update, post_end_weight_update = Server.begin, Server.end

    def failure(self, message):
        return {"success": False, "message": message}

    def on_the_wire(self, array):
        return array.view("B") if array.dtype.name.startswith(("float8", "bool")) else array

    def get_get_server_info(self):
        return {"tp_size": self.size, "dp_size": 1, "pp_size": 1} | self.more_info

    get_server_info = get_get_server_info

    def post_init_weights_update_group(
        self, master_address, master_port, rank_offset, world_size, group_name, backend
    ):
        import torch.distributed as dist

        assert backend == "nccl" and group_name != self.group
        self.leave()
        self.store = dist.TCPStore(master_address, master_port, world_size)
        self.group, self.place = group_name, (rank_offset, world_size)

    def post_update_weights_from_distributed(self, names, dtypes, shapes, group_name, flush_cache):
        assert group_name == self.group and flush_cache
        if not self.comms:
            self.join(self.store.get(f"{group_name}/{group_name}//cuda//0"), *self.place)
        self.load(names, dtypes, shapes)

    def post_destroy_weights_update_group(self, group_name):
        assert group_name == self.group
        self.on_workers(lambda at: self.comms and self.comms[at].close(5))
