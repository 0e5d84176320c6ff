"""Starts ranks as forks of a server that has done their imports, which cost more than most tests.

There is one server for each environment, since libraries read theirs as they load, and pytest's
workers share it. It has imported pytest, NumPy and perhaps torch or CuPy. It has not imported
ncclink, and has not touched CUDA. Run as a program, this file is the server.
"""

import contextlib
import fcntl
import functools
import gc
import hashlib
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

_READ_LATE = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"),
    *("PYTEST_CURRENT_TEST", "PYTEST_XDIST_WORKER", "STANDIN_GPUS", "UNKIND_VERSION"),
    *("NCCLINK_CHECK", "NCCLINK_LIBRARY", "TP_SOCKET_IFNAME"),
)
FOLDER_VARIABLE = "FORK_SERVERS"  # names a private folder for the servers' sockets
_started = []  # a server ends when its standard input closes, so with the process that started it


def _connect(library, env):
    """To the server for this library and environment, which is started unless it runs."""
    shared = {name: value for name, value in env.items() if name not in _READ_LATE}
    # Forks share their hash seed and their addresses, which could hide that ranks depend on those.
    # So neighbours come from different servers, except with torch, where a server costs too much.
    side = library != "torch" and int(env["RANK"]) % 2
    key = hashlib.sha256(repr((library, side, sorted(shared.items()))).encode()).hexdigest()
    path = os.path.join(os.environ[FOLDER_VARIABLE], key[:16])
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if line.connect_ex(path):
            Path(path).unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(path)
                listener.listen()
                number = listener.fileno()
                command = [sys.executable, "-P", __file__, library, str(number)]
                _started.append(
                    subprocess.Popen(command, env=shared, stdin=subprocess.PIPE, pass_fds=[number])
                )
            line.connect(path)
    return line


class _Fork:
    """As much of `Popen` as `ncclink.testing.run` uses, for a command `python -c …`."""

    def __init__(self, library, command, env, stdin):
        self._line = _connect(library, env)
        request = pickle.dumps((command[2], command[3:], env, os.getcwd()))
        socket.send_fds(self._line, [request], [1, 2])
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
    listener = socket.socket(fileno=int(sys.argv[2]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        if 0 in select.select([0, listener], [], [])[0]:
            os._exit(0)
        client = listener.accept()[0]
        if os.fork() == 0:
            break
        client.close()
    listener.close()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, (output, errors), _, _ = socket.recv_fds(client, 1 << 18, 2)
    line = client.detach()
    if rank := os.fork():
        os.write(line, b"%d" % rank)
        os.write(line, b"%d" % os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
        os._exit(0)
    os.dup2(output, 1)
    os.dup2(errors, 2)
    for descriptor in (line, output, errors):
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
