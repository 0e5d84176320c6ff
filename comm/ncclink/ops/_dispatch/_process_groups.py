"""Runs a native kernel's request on a torch process group, through the group's own methods."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base._errors import ClosedError, UnsupportedError
from ..._bindings._tables import REDUCTIONS
from ...torch._compat import dispatcher, groups
from ...torch._pausing import require_resumed
from . import _group_names, _native
from ._operators import BY_NUMBER

_c10d: Any = dist.distributed_c10d
_SIGNED = {torch.uint32: torch.int32, torch.uint64: torch.int64}  # gloo has only these
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def define_operator(library: torch.library.Library) -> None:
    """`native/process_group.c` calls it. The tensors are contiguous, and the arguments checked."""
    library.define(
        "_on_process_group(Tensor send, Tensor recv, int key, int number, int op, int root, "
        "int source, int[] sizes) -> int"
    )
    library.impl("_on_process_group", _kernel, "CompositeExplicitAutograd")


@dispatcher.hide_from_dynamo
def _kernel(
    send: Tensor,
    recv: Tensor,
    key: int,
    number: int,
    op: int,
    root: int,
    src: int,
    sizes: list[int],
) -> int:
    caller, collective = BY_NUMBER[number].caller, BY_NUMBER[number].collective
    try:
        entry = _group_names.by_key.get(key)
        if entry is None:
            raise ClosedError(f"{caller}: the group is closed")
        group = entry.open(caller)
        if caller == "barrier" or recv.is_cuda:
            require_resumed(caller, group)
        if caller == "barrier":
            dist.barrier(group)
        elif sizes:
            _backend(caller, group, recv.device)
            _exchange_unevenly(caller, group, send.detach(), recv.detach(), REDUCTIONS[op], sizes)
        elif collective.reduces:
            numbers = _numbers(send), _numbers(recv)
            _reduce(caller, collective.name, group, *numbers, REDUCTIONS[op], root)
        else:
            _backend(caller, group, recv.device)
            for work in _move(caller, group, _bytes(send), _bytes(recv), root, src):
                work.wait()
    except BaseException as error:
        _native.fail_kernel(error)
        return 1
    return 0


def _backend(caller: str, group: Any, device: torch.device) -> str:
    backend = groups.backend_on(group, device)
    if backend is None:
        raise ValueError(
            f"{caller}: the tensor is on {device}, for which this group "
            f"({groups.describe_backends(group)}) has no backend; move it"
        )
    return str(backend.name())


def _not_in_torch(caller: str) -> Exception:
    return UnsupportedError(f"{caller}: a torch group has no such call; pass a Communicator")


def _flat(x: Tensor) -> Tensor:
    return x.detach().as_strided([x.numel()], [1])


def _bytes(x: Tensor) -> Tensor:
    return _flat(x).view(torch.uint8)


def _numbers(x: Tensor) -> Tensor:
    if x.is_complex():
        return _flat(torch.view_as_real(_flat(x)))
    return _bytes(x) if x.dtype == torch.bool else _flat(x)


def _options(kind: Any, **fields: object) -> Any:
    options = kind()
    options.asyncOp = False  # NCCL then uses the current stream
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _reduce(
    caller: str, name: str, group: Any, send: Tensor, recv: Tensor, op: str, root: int
) -> None:
    is_gloo = _backend(caller, group, recv.device) == "gloo"
    if is_gloo and recv.dtype in _SIGNED:
        return _reduce_as_signed(caller, name, group, send, recv, op, root)
    if op == "avg" and group.size() == 1:  # DROPS_TAIL_ALONE in shared/defects.h
        op = "sum"
    divides = is_gloo and op == "avg"
    could_overflow = divides and recv.dtype in (torch.float16, torch.bfloat16)
    if could_overflow or (is_gloo and recv.dtype in _FLOAT8):
        _reduce(caller, name, group, send.float(), wide := recv.float(), op, root)
        largest = torch.finfo(recv.dtype).max if recv.dtype in _FLOAT8 else math.inf
        recv.copy_(wide.clamp_(-largest, largest))  # NCCL's float8 saturates
        return None
    reduction = getattr(dist.ReduceOp, groups.REDUCE_OPS["sum" if divides else op])
    if name == "reduce_scatter":
        options = _options(_c10d.ReduceScatterOptions, reduceOp=reduction)
        work = groups.on_flat_tensors(group, "reduce_scatter_single")(recv, send, options)
    elif name == "reduce":
        options = _options(_c10d.ReduceOptions, reduceOp=reduction, rootRank=root)
        work = group.reduce([recv.copy_(send)], options)
    elif name == "all_reduce":
        options = _options(_c10d.AllreduceOptions, reduceOp=reduction)
        work = group.allreduce([recv.copy_(send)], options)
    else:
        raise _not_in_torch(caller)
    if work is not None:
        work.wait()
    if divides:
        recv.div_(group.size(), rounding_mode=None if recv.is_floating_point() else "trunc")
    return None


def _reduce_as_signed(
    caller: str, name: str, group: Any, send: Tensor, recv: Tensor, op: str, root: int
) -> None:
    """For unsigned types, which gloo lacks. Their sums and products have the same bits as signed
    ones, and with the top bit flipped they also sort alike.
    """
    send, recv = send.view(signed := _SIGNED[recv.dtype]), recv.view(signed)
    limits, size = torch.iinfo(signed), group.size()
    flip = limits.min if op in ("max", "min") else 0
    _reduce(caller, name, group, send ^ flip, recv, "sum" if op == "avg" else op, root)
    recv ^= flip
    if op == "avg":  # half of the sum has no top bit, and gives all but the last of the quotient's
        even = ((recv >> 1) & limits.max) // size * 2
        recv.copy_(even + (recv - even * size >= size))


def _exchange_unevenly(
    caller: str, group: Any, send: Tensor, recv: Tensor, op: str, sizes: list[int]
) -> None:
    """It makes the calls that a `Communicator` would, since a peer may use a borrowed one."""
    sent, received, rank = sizes[: group.size()], sizes[group.size() :], group.rank()
    works = []
    if caller == "all_to_all":
        row = math.prod(send.shape[1:]) * send.itemsize
        lists = ([row * rows for rows in each] for each in (received, sent))
        options = _options(_c10d.AllToAllOptions)
        works = [group.alltoall_base(_bytes(recv), _bytes(send), *lists, options)]
    elif caller == "all_gather":
        for root, part in enumerate(recv.split(received)):
            if part.numel():
                works += _move("broadcast", group, _bytes(send), _bytes(part), root, 0)
    else:
        for root, part in enumerate(send.split(sent)):
            if part.numel():
                result = recv if root == rank else torch.empty_like(part)
                _reduce(caller, "reduce", group, _numbers(part), _numbers(result), op, root)
    for work in filter(None, works):
        work.wait()


def _move(caller: str, group: Any, send: Tensor, recv: Tensor, root: int, src: int) -> list[Any]:
    """Returns the works to wait for."""
    size, is_root = group.size(), group.rank() == root
    if caller == "broadcast":
        options = _options(_c10d.BroadcastOptions, rootRank=root)
        work = group.broadcast([recv.copy_(send) if is_root else recv], options)
    elif caller == "all_gather":
        work = groups.on_flat_tensors(group, "all_gather_single")(recv, send)
    elif caller == "all_to_all":
        work = group.alltoall_base(recv, send, [], [], _options(_c10d.AllToAllOptions))
    elif caller == "gather":
        parts = [list(recv.view(size, len(send)))] if is_root else []
        work = group.gather(parts, [send], _options(_c10d.GatherOptions, rootRank=root))
    elif caller == "scatter":
        parts = [list(send.view(size, len(recv)))] if is_root else []
        work = group.scatter([recv], parts, _options(_c10d.ScatterOptions, rootRank=root))
    elif caller == "send":
        work = group.send([send], root, 0)
    elif caller == "recv":
        work = group.recv([recv], root, 0)
    elif caller != "sendrecv":
        raise _not_in_torch(caller)
    elif is_root:  # a sendrecv to oneself, which gloo refuses
        recv.copy_(send)
        work = None
    else:
        both = (lambda: group.send([send], root, 0), lambda: group.recv([recv], src, 0))
        return [each for each in groups.start_together(group, recv.device, both) if each]
    return [] if work is None else [work]
