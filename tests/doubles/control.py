"""Drives the doubles from inside a process that has them preloaded."""

import ctypes
import time
from types import SimpleNamespace

import ncclink


def _variable(ctype, name):
    def find():
        return ctype.in_dll(ctypes.CDLL(None), name)

    return property(lambda _: find().value, lambda _, value: setattr(find(), "value", value))


class Cuda:
    __slots__ = ("library",)
    compute_major = _variable(ctypes.c_int, "standin_compute_major")
    events_created = _variable(ctypes.c_long, "standin_events_created")
    forbidden_in_capture = _variable(ctypes.c_long, "standin_forbidden_in_capture")
    open_devices = _variable(ctypes.c_int, "standin_open_devices")
    queue_length = _variable(ctypes.c_long, "standin_queue_length")
    stream_waits = _variable(ctypes.c_long, "standin_stream_waits")

    def __init__(self):
        self.library = ctypes.CDLL(None)

    @property
    def device(self):
        index = ctypes.c_int()
        self.library.cudaGetDevice(ctypes.byref(index))
        return index.value

    @device.setter
    def device(self, index):
        assert self.library.cudaSetDevice(index) == 0

    def new_stream(self):
        stream = ctypes.c_void_p()
        self.library.cudaStreamCreateWithFlags(ctypes.byref(stream), 1)  # as torch's are
        return stream.value

    def destroy_stream(self, stream):
        self.library.cudaStreamDestroy(ctypes.c_void_p(stream))

    def stall(self, stream):
        self.library.standin_stall(ctypes.c_void_p(stream))

    def is_stalled(self, stream):
        """New work is never done when it is first asked about."""
        return all(self.library.cudaStreamQuery(ctypes.c_void_p(stream)) for _ in range(2))

    def set_capturing(self, stream, on):
        if on:
            assert self.library.cudaStreamBeginCapture(ctypes.c_void_p(stream), 0) == 0
        else:
            graph = ctypes.byref(ctypes.c_void_p())
            assert self.library.cudaStreamEndCapture(ctypes.c_void_p(stream), graph) == 0

    def complete_all(self):
        self.library.standin_complete_all()

    def array(self, count=4, *, stream=1, **interface):
        """An array on the current device that has the CUDA array interface and nothing else."""
        pointer = ctypes.c_void_p()
        self.library.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(8 * count + 8))
        return InterfaceArray(pointer.value, (count,), stream=stream, **interface)


class InterfaceArray:
    def __init__(self, pointer, shape, /, read_only=False, **overrides):
        self.pointer = pointer
        defaults = {"version": 3, "shape": shape, "typestr": "<f4", "stream": 1}
        self.__cuda_array_interface__ = defaults | {"data": (pointer, read_only)} | overrides


def _parse(text):
    if text.startswith("x"):
        return bytes.fromhex(text[1:])
    return 0 if text == "(nil)" else int(text, 0)


class Unkind:
    __slots__ = ("cuda", "library")
    peer_absent = _variable(ctypes.c_int, "unkind_peer_absent")
    peer_dead = _variable(ctypes.c_int, "unkind_peer_dead")
    survivor_absent = _variable(ctypes.c_int, "unkind_survivor_absent")
    graph_alive = _variable(ctypes.c_int, "unkind_graph_alive")
    _calls_until_failure = _variable(ctypes.c_int, "unkind_calls_until_failure")
    async_error = _variable(ctypes.c_int, "unkind_async_error")
    _failure_code = _variable(ctypes.c_int, "unkind_failure_code")
    _failing_call = _variable(ctypes.c_char * 64, "unkind_failing_call")

    def __init__(self):
        self.cuda = Cuda()
        self.library = ctypes.CDLL(None)
        self.library.unkind_log.restype = ctypes.c_char_p

    def create(self, size=2, rank=0, *, device=None, timeout=30, **fields):
        config = ncclink.Config(**fields)
        uid = ncclink.unique_id()
        return ncclink.Communicator.create(
            size, rank, uid, config=config, device=device, timeout=timeout
        )

    def fail_next(self, name, code=2):
        self._failure_code, self._failing_call = code, name.encode()

    def fail_call_number(self, number, code=2):
        """Returns how many calls an earlier order still had to wait for."""
        left, self._failure_code, self._calls_until_failure = (
            self._calls_until_failure,
            code,
            number,
        )
        return left

    def calls(self, *names):
        """The recorded calls with these names, or all of them."""
        *whole_lines, _being_written = self.library.unkind_log().decode().split("\n")
        lines = [line.split() for line in whole_lines]
        return [
            SimpleNamespace(name=name, **{k: _parse(v) for k, v in (w.split("=") for w in words)})
            for name, *words in lines
            if not names or name in names
        ]

    def clear(self):
        self.library.unkind_clear_log()

    def names(self, since=0):
        return [call.name for call in self.calls()[since:]]

    def endings(self):
        return [(call.name, call.comm) for call in self.calls("Destroy", "Abort")]

    def await_no_handles(self):
        deadline = time.monotonic() + 20
        while self.library.unkind_live_handles():
            assert time.monotonic() < deadline, f"a handle was leaked: {self.names()}"
            time.sleep(0.005)

    def await_call(self, name, count=1):
        deadline = time.monotonic() + 20
        while len(self.calls(name)) < count:
            assert time.monotonic() < deadline, f"NCCL never saw {name}: {self.names()}"
            time.sleep(0.005)
