"""NCCL's C interface through ctypes, with none of ncclink's checks in the way."""

import ctypes
import functools
import inspect
import os
import time
from ctypes import byref, c_int, c_size_t, c_void_p

import ncclink
from tests.support.layouts import LAYOUTS, STRINGS, initial_bytes
from tests.support.processes import HOST, on_ranks
from tests.support.timing import await_file

OK, ARGUMENT, USAGE, REMOTE, IN_PROGRESS = 0, 4, 5, 6, 7
FLOAT32, NO_COLOR = 7, -1
LAYOUT = next(layout for layout in LAYOUTS if layout["version"] == 23007)


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char * 128),)


def make_config(**fields):
    """Takes NCCL's own field names, and also size, magic and version. Spare bytes hold 0xff."""
    later_fields = b"\0\0\0\x80" * 4  # those of 2.31, which the host library reads, are unset
    config = ctypes.create_string_buffer(bytes(initial_bytes(LAYOUT)) + later_fields + b"\xff" * 48)
    header = {"size": (c_size_t, 0), "magic": (ctypes.c_uint, 8), "version": (ctypes.c_uint, 12)}
    config.strings = []
    for name, value in fields.items():
        ctype, offset = header.get(name) or (c_int, LAYOUT["offsets"][name])
        if name in STRINGS:
            ctype, value = ctypes.c_char_p, value.encode()
            config.strings.append(value)
        ctype.from_buffer(config, offset).value = value
    return config


class Api:
    """`api.CommAbort(h)` calls ncclCommAbort. The lower-case methods fill in the dull arguments."""

    def __init__(self, folder):
        self.library = ctypes.CDLL(ncclink.library_info().path)
        self.library.ncclGetLastError.restype = ctypes.c_char_p
        self.library.ncclGetErrorString.restype = ctypes.c_char_p
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.data, self.other = (ctypes.c_float * 64)(), (ctypes.c_float * 64)()
        self._folder, self._ids = folder, 0

    def __getattr__(self, name):
        return getattr(self.library, f"nccl{name}")

    def own_id(self):
        uid = UniqueId()
        assert self.GetUniqueId(byref(uid)) == OK
        return uid

    def shared_id(self):
        self._ids += 1
        path = self._folder / f"id-{self._ids}"
        if self.rank == 0:
            path.with_suffix(".draft").write_bytes(self.own_id())
            path.with_suffix(".draft").rename(path)
        await_file(path)
        return UniqueId.from_buffer_copy(path.read_bytes())

    def signal(self, name):
        (self._folder / name).touch()

    def wait(self, name):
        await_file(self._folder / name)

    def was_signalled(self, name):
        return (self._folder / name).exists()

    def meet(self, name):
        self.signal(f"{name}-{self.rank}")
        for rank in range(self.size):
            self.wait(f"{name}-{rank}")

    def init(self, *, nranks=None, rank=None, uid=None, **fields):
        """Returns (result, handle)."""
        handle = c_void_p()
        nranks, rank = self.size if nranks is None else nranks, self.rank if rank is None else rank
        uid, config = uid or self.shared_id(), make_config(**fields)
        return self.CommInitRankConfig(byref(handle), nranks, uid, rank, config), handle

    def ready(self, **fields):
        result, handle = self.init(**fields)
        assert result in (OK, IN_PROGRESS) and self.poll(handle) == OK
        return handle

    def used(self, **fields):
        handle = self.ready(**fields)
        assert self.all_reduce(handle) in (OK, IN_PROGRESS) and self.poll(handle) == OK
        return handle

    def state(self, handle):
        state = c_int(-1)
        assert self.CommGetAsyncError(handle, byref(state)) == OK
        return state.value

    def poll(self, handle):
        while (state := self.state(handle)) == IN_PROGRESS:
            time.sleep(0.001)
        return state

    def identity(self, handle):
        """(rank, size), or the error."""
        rank, size = c_int(), c_int()
        error = self.CommCount(handle, byref(size)) or self.CommUserRank(handle, byref(rank))
        return error or (rank.value, size.value)

    def all_reduce(self, handle, count=4, dtype=FLOAT32, op=0):
        return self.AllReduce(self.data, self.other, c_size_t(count), dtype, op, handle, None)

    def rooted(self, name, handle, root, count=4):
        middle = (0, root) if name == "Reduce" else (root,)
        return getattr(self, name)(
            self.data, self.other, c_size_t(count), FLOAT32, *middle, handle, None
        )

    def transfer(self, name, handle, peer, count=4):
        buffer = self.data if name == "Send" else self.other
        return getattr(self, name)(buffer, c_size_t(count), FLOAT32, peer, handle, None)

    def split(self, handle, color=0, key=0, config=None):
        """Returns (result, child)."""
        child = c_void_p()
        return self.CommSplit(handle, color, key, byref(child), config), child

    def last_error(self):
        return self.GetLastError(None).decode()


def through_c(ranks, **env):
    """Runs a test on several ranks of the host library, with an `Api` as its first argument."""

    def decorate(test):
        @functools.wraps(test)
        def body(tmp_path, **given):
            test(Api(tmp_path), **given)

        names = ["tmp_path", *list(inspect.signature(test).parameters)[1:]]
        keyword = inspect.Parameter.KEYWORD_ONLY
        body.__signature__ = inspect.Signature([inspect.Parameter(name, keyword) for name in names])
        return on_ranks(ranks, [HOST], env=env)(body)

    return decorate
