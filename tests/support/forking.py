"""Starts ranks as forks of a server that has done their imports, which cost more than most tests.

There is one server for each environment, since libraries read theirs as they load. It has imported
pytest, NumPy and perhaps torch or CuPy. It has not imported ncclink, and has not touched CUDA. Run
as a program, this file is the server.
"""

import collections
import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

_READ_LATE = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"),
    *("PYTEST_CURRENT_TEST", "STANDIN_GPUS", "UNKIND_VERSION"),
    *("NCCLINK_CHECK", "NCCLINK_LIBRARY", "TP_SOCKET_IFNAME"),
)
_MOST_SERVERS = 6  # in each pool
_pools = collections.defaultdict(dict)


def _server_for(library, env):
    # Forks share their hash seed and their addresses, which could hide that ranks depend on those.
    # So neighbours come from different servers, except with torch, where a server costs too much.
    servers = _pools[library, library != "torch" and int(env["RANK"]) % 2]
    shared = {name: value for name, value in env.items() if name not in _READ_LATE}
    key = tuple(sorted(shared.items()))
    if key in servers:
        servers[key] = servers.pop(key)
    else:
        if len(servers) == _MOST_SERVERS:
            oldest, process = servers.pop(next(iter(servers)))
            oldest.close()  # which ends it
            process.wait()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", __file__, library]
            process = subprocess.Popen(command, env=shared, stdin=theirs)
        servers[key] = ours, process
    return servers[key][0]


class _Fork:
    """As much of `Popen` as `ncclink.testing.run` uses, for a command `python -c …`."""

    def __init__(self, library, command, env, stdin):
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            request = pickle.dumps((command[2], command[3:], env, os.getcwd()))
            socket.send_fds(_server_for(library, env), [request], [theirs.fileno(), 1, 2])
        self._pid, self._status = int(self._line.recv(32)), None

    def poll(self, seconds=0):
        if self._status is None and select.select([self._line], [], [], seconds)[0]:
            with self._line:
                self._status = int(self._line.recv(32))
        return self._status

    def wait(self):
        return self.poll(None)

    def kill(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)


def with_imported(library):
    """Within this, `ncclink.testing.run` forks ranks that have "torch", "cupy" or just "numpy"."""
    forks = SimpleNamespace(Popen=functools.partial(_Fork, library), DEVNULL=None)
    return mock.patch("ncclink.testing._ranks.subprocess", forks)


def _serve():
    """Returns a request in each rank, and ends the process otherwise."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 18, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    line, output, errors = descriptors
    if rank := os.fork():
        os.write(line, b"%d" % rank)
        os.write(line, b"%d" % os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
        os._exit(0)
    os.dup2(output, 1)
    os.dup2(errors, 2)
    for descriptor in descriptors:
        os.close(descriptor)
    return pickle.loads(request)


if __name__ == "__main__":
    gc.disable()
    for name in (sys.argv[1], "cloudpickle", "numpy.random", "pytest"):
        importlib.import_module(name)
    torch = sys.modules.get("torch")
    # Optimizers and DTensor import it too. In an older torch it starts CUDA, which forbids a fork.
    if torch and ("libcuda" not in os.getenv("LD_PRELOAD", "") or torch.__version__ >= "2.16"):
        importlib.import_module("torch._inductor.compile_fx")
    gc.freeze()
    gc.enable()
    program, sys.argv[1:], environment, folder = _serve()
    os.environ.update(environment)
    os.chdir(folder)
    sys.modules["numpy.random"].seed()
    if torch:
        torch.default_generator.seed()
    exec(program, {"__name__": "__main__"})
