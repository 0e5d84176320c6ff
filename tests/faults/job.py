"""Forked ranks that may die or be stopped, and that keep step through files."""

import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy as np

import ncclink
from ncclink._bindings import _nccl
from tests.doubles.control import Unkind
from tests.support.processes import LOOPBACK, on_unkind_library
from tests.support.timing import await_file

PATIENCE = 60
ENGINES = ("host", "unkind")


def array():
    return np.ones(4, "f") if _nccl.is_host() else Unkind().cuda.array()


class Job:
    """In a `with` block, `play(job, rank)` runs in a process for each rank. It is a store too."""

    def __init__(self, size, play):
        self.size, self._folder = size, tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("fork")
        self.ranks = [context.Process(target=play, args=(self, rank)) for rank in range(size)]

    def __enter__(self):
        for rank in self.ranks:
            rank.start()
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
            rank.join()
        self._folder.cleanup()

    def _path(self, key):
        return Path(self._folder.name, key.replace("/", "-"))

    def set(self, key, value=b""):
        unfinished = self._path(f"{key}.{os.getpid()}")
        unfinished.write_bytes(value)
        unfinished.replace(self._path(key))

    def get(self, key):
        return self._path(key).read_bytes() if self._path(key).exists() else None

    def wait(self, key):
        await_file(self._path(key))
        return self.get(key)

    def wait_for_all(self, step, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            self.wait(f"{step} {rank}")

    def meet(self, rank, size=None, **options):
        options.setdefault("timeout", 5 * PATIENCE)
        return ncclink.Communicator.from_store(self, size or self.size, rank, **options)

    def expect_success(self, *ranks):
        for rank in ranks:
            self.ranks[rank].join(2 * PATIENCE)
            assert self.ranks[rank].exitcode == 0, f"rank {rank} failed"


def run_ranks(engine, body, seconds=300):
    """Runs `body`, which starts a job, in a fresh process on this library."""
    env = LOOPBACK | ({} if engine == "host" else on_unkind_library())
    return ncclink.testing.run(body, 1, seconds, host=engine == "host", env=env)[0]
