"""Starts ranks as forks of a process that has imported torch, which takes seconds each time.

There is one such server for each environment, since libraries read theirs as they load. It has
not imported ncclink, and has not touched CUDA. Run as a program, this file is the server.
"""

import contextlib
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
)
_MOST_SERVERS = 6
_servers = {}


def _server_for(env):
    shared = {name: value for name, value in env.items() if name not in _READ_LATE}
    key = tuple(sorted(shared.items()))
    if key in _servers:
        _servers[key] = _servers.pop(key)
    else:
        if len(_servers) == _MOST_SERVERS:
            oldest, process = _servers.pop(next(iter(_servers)))
            oldest.close()  # which ends it
            process.wait()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen([sys.executable, "-P", __file__], env=shared, stdin=theirs)
        _servers[key] = ours, process
    return _servers[key][0]


class _Fork:
    """As much of `Popen` as `ncclink.testing.run` uses, for a command `python -c …`."""

    def __init__(self, command, env, stdin):
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            request = pickle.dumps((command[2], command[3:], env, os.getcwd()))
            socket.send_fds(_server_for(env), [request], [theirs.fileno(), 1, 2])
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


def with_torch_imported():
    """A context within which `ncclink.testing.run` forks its ranks."""
    return mock.patch(
        "ncclink.testing._ranks.subprocess", SimpleNamespace(Popen=_Fork, DEVNULL=None)
    )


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
    torch = importlib.import_module("torch")
    # Optimizers and DTensor import it too. In an older torch it starts CUDA, which forbids a fork.
    if "libcuda" not in os.getenv("LD_PRELOAD", "") or torch.__version__ >= "2.16":
        importlib.import_module("torch._inductor.compile_fx")
    gc.freeze()
    gc.enable()
    program, sys.argv[1:], environment, folder = _serve()
    os.environ.update(environment)
    os.chdir(folder)
    torch.default_generator.seed()
    exec(program, {"__name__": "__main__"})
