"""What each rank of `doctor --check` does. Only the steps for a package need that package."""

import array
import ctypes
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ncclink

from ..._base._waiting import Deadline
from ..._bindings._tables import COLLECTIVES, Collective
from ..._calls._lending import call_through
from ..._communicator import Communicator, open_handle
from ._probes import Facts

PACKAGES = ("torch", "cupy", "nccl4py")
_BLOCK = 300  # elements that each rank gives to each
_SLOW_BYTES, _SLOW_COPIES = 64 << 20, 50
_FLOAT32, _SUM = 7, 0
Values = list[float]
Outcome = tuple[Sequence[float], Values]  # found, and expected


class Skip(Exception):
    """The message is the reason."""


def step(name: str, result: str, detail: str = "") -> Facts:
    return {"name": name, "result": result, "detail": detail}


class _Memory:
    """Arrays of float32 on the communicator's device, with no array library."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        on_host = ncclink.library_info().is_host
        self.gpu = None if on_host else open_handle(comm, "doctor").gpu
        self.stream = 0 if self.gpu is None else self.gpu.take_scratch()[0]

    def new(self, values: Sequence[float]) -> "_Array":
        return _Array(self, values)

    def copy(self, target: int, source: int, size: int) -> None:
        if self.gpu is None:
            ctypes.memmove(target, source, size)
        else:
            self.gpu.copy(target, source, size, self.stream)


class _Array:
    def __init__(self, memory: _Memory, values: Sequence[float]) -> None:
        self._memory, self._host = memory, array.array("f", values)
        self.pointer, self.count = self._host.buffer_info()
        if memory.gpu is not None:
            self.pointer = memory.gpu.take_buffer(4 * self.count, Deadline("doctor", None))[0]
            memory.copy(self.pointer, self._host.buffer_info()[0], 4 * self.count)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (self.count,),
            "typestr": "<f4",
            "data": (self.pointer, False),
            "stream": memory.stream or 1,
        }

    def read(self) -> Sequence[float]:
        self._memory.comm.synchronize()
        self._memory.copy(self._host.buffer_info()[0], self.pointer, 4 * self.count)
        if self._memory.gpu is not None:  # a copy to pageable memory need not be done on return
            self._memory.gpu.synchronize()
        return self._host


def _values(rank: int, count: int) -> Values:
    """Small whole numbers, so that every sum is exact."""
    return [float((rank * 7 + index) % 251) for index in range(count)]


def _total(size: int, count: int) -> Values:
    return [sum(column) for column in zip(*(_values(r, count) for r in range(size)), strict=True)]


def _collective(memory: _Memory, collective: Collective) -> Outcome:
    comm, root = memory.comm, memory.comm.size - 1
    count = _BLOCK * comm.size if collective.cuts else _BLOCK
    start = _BLOCK * comm.rank * collective.cuts
    senders = [root] if collective.root == "sends" else range(comm.size)
    blocks = [_values(sender, count)[start : start + _BLOCK] for sender in senders]
    expected: list[float] = (
        list(map(sum, zip(*blocks, strict=True)))
        if collective.reduces
        else [v for block in blocks for v in block]
    )
    untouched = [-1.0] * len(expected)
    x, out = memory.new(_values(comm.rank, count)), memory.new(untouched)
    getattr(comm, collective.name)(x, out, **dict.fromkeys(collective.ranks, root))
    return (
        out.read(),
        untouched if collective.root == "receives" and comm.rank != root else expected,
    )


def _ring(memory: _Memory) -> Outcome:
    comm, before = memory.comm, (memory.comm.rank - 1) % memory.comm.size
    x, out = memory.new(_values(comm.rank, _BLOCK)), memory.new([-1.0] * _BLOCK)
    with ncclink.group():
        comm.send(x, (comm.rank + 1) % comm.size)
        comm.recv(out, before)
    comm.barrier()
    return out.read(), _values(before, _BLOCK)


def _stream_order(memory: _Memory) -> Outcome:
    """The input arrives only after slow copies, so a call on another stream would miss it."""
    if memory.gpu is None:
        raise Skip("the host library has no streams")
    comm = memory.comm
    x, late = memory.new([-1.0] * _BLOCK), memory.new(_values(comm.rank, _BLOCK))
    ballast, _ = memory.gpu.take_buffer(2 * _SLOW_BYTES, Deadline("doctor", None))
    for _ in range(_SLOW_COPIES):
        memory.copy(ballast, ballast + _SLOW_BYTES, _SLOW_BYTES)
    memory.copy(x.pointer, late.pointer, 4 * _BLOCK)
    comm.all_reduce(x)
    return x.read(), _total(comm.size, _BLOCK)


def _with_torch(memory: _Memory) -> Outcome:
    torch, comm = importlib.import_module("torch"), memory.comm
    if memory.gpu is not None and not torch.cuda.is_available():
        raise Skip("this torch cannot use the GPU")
    device = "cpu" if memory.gpu is None else f"cuda:{comm.device}"
    x = torch.tensor(_values(comm.rank, _BLOCK)).to(device)
    torch.distributed.all_reduce(x, group=ncclink.torch.as_process_group(comm))
    comm.all_reduce(x, op="max")
    return x.cpu().tolist(), _total(comm.size, _BLOCK)


def _with_cupy(memory: _Memory) -> Outcome:
    x = memory.new(_values(memory.comm.rank, _BLOCK))
    lent = ncclink.cupy.as_communicator(memory.comm)
    lent.allReduce(x.pointer, x.pointer, x.count, _FLOAT32, _SUM, memory.stream)
    return x.read(), _total(memory.comm.size, _BLOCK)


def _with_nccl4py(memory: _Memory) -> Outcome:
    """Through its bindings, since its arrays need a GPU."""
    x = memory.new(_values(memory.comm.rank, _BLOCK))
    lent = ncclink.nccl4py.as_communicator(memory.comm)
    bindings = importlib.import_module("nccl.bindings.nccl")
    arguments = (
        x.pointer,
        x.pointer,
        x.count,
        _FLOAT32,
        _SUM,
        bindings.Comm(lent.ptr),
        memory.stream,
    )
    call = partial(bindings.all_reduce, *arguments)
    call_through(open_handle(memory.comm, "doctor"), "all_reduce", call, memory.stream)
    return x.read(), _total(memory.comm.size, _BLOCK)


def _on_any_rank(memory: _Memory, flag: bool) -> bool:
    flags = memory.new([float(flag)])
    memory.comm.all_reduce(flags, op="max")
    return bool(flags.read()[0]) or flag


def _judge(name: str, run: Callable[[], Outcome]) -> Facts:
    try:
        found, expected = run()
    except Skip as reason:
        return step(name, "skipped", str(reason))
    except Exception as error:
        return step(name, "failed", f"{type(error).__name__}: {error}")
    for index, (value, wanted) in enumerate(zip(found, expected, strict=True)):
        if value != wanted:
            return step(name, "failed", f"wrong result: element {index} is {value}, not {wanted}")
    return step(name, "ok")


def run_steps(reasons_to_skip: dict[str, str], timeout: float) -> list[Facts]:
    sharing: dict[str, Callable[[_Memory], Any]] = {
        "torch": _with_torch,
        "cupy": _with_cupy,
        "nccl4py": _with_nccl4py,
    }
    with ncclink.init(timeout=timeout) as comm:
        memory = _Memory(comm)
        steps = [
            _judge(name, partial(_collective, memory, each))
            for name, each in COLLECTIVES.items()
            if each.has_input and each.has_output and "src" not in each.ranks
        ]
        steps.append(_judge("send, recv and barrier", partial(_ring, memory)))
        is_sound = all(each["result"] == "ok" for each in steps)
        steps.append(_judge("stream order", partial(_stream_order, memory)))
        for name, run in sharing.items():
            title, reason = f"sharing with {name}", reasons_to_skip.get(name)
            if not is_sound:
                steps.append(step(title, "skipped", "the collectives failed"))
            elif _on_any_rank(memory, reason is not None):
                steps.append(step(title, "skipped", reason or "another rank cannot load it"))
            else:
                steps.append(_judge(title, partial(run, memory)))
    return steps
