"""torch's collectives and transfers, each turned into requests to our communicator."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..._base._waiting import Deadline
from ..._bindings import _nccl
from ..._calls import _launch
from ..._calls._premultiplied import premul_sum
from ..._calls._profiling import is_switched_on as is_profiling
from .._compat import frames, groups
from ._launcher import Batch, Request
from ._lifetime import Lifetime, refuse, timing_out_as_torch
from ._work import Work

Tensor = torch.Tensor
Tensors = Sequence[Tensor]
Lists = Sequence[Tensors]
Started = Work | None
_NO_EVENT = nullcontext()
# A `ReduceOp` hashes as its kind, which is much cheaper than reading that.
# Keeping these alive means that no other object can come to have one of their hashes.
_KINDS = {ours: dist.ReduceOp(getattr(dist.ReduceOp, it)) for ours, it in groups.REDUCE_OPS.items()}
_OPS = {hash(theirs): ours for ours, theirs in _KINDS.items()}


def _op(opts: Any) -> object:
    if opts is None:
        return "sum"
    theirs = opts.reduceOp
    if (ours := _OPS.get(hash(theirs))) is not None:
        return ours
    if theirs.op.name != "PREMUL_SUM":
        cure = f"use PREMUL_SUM, or one of {', '.join(groups.REDUCE_OPS.values())}"
        refuse(f"ReduceOp.{theirs.op.name}", cure)
    _, factor = theirs.__getstate__()
    return premul_sum(factor.item() if isinstance(factor, Tensor) and factor.is_cpu else factor)


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


def _only(caller: str, items: Any) -> Any:
    if len(items) != 1:
        refuse(f"{caller} of {len(items)} tensors for one rank", "pass one")
    return items[0]


def _uneven_sizes(parts: Tensors) -> tuple[list[int], list[int]] | None:
    sizes = [part.numel() for part in parts]
    return None if len(set(sizes)) == 1 else (sizes, sizes)


def _part_sizes(name: str, x: Tensor, splits: Sequence[int], ranks: int) -> list[int]:
    """How many elements each part of `x` has. With no `splits`, the parts are equal."""
    rows = x.shape[0] if x.ndim else -1
    lengths = list(splits) or [rows // ranks] * ranks
    if len(lengths) != ranks or min(lengths) < 0 or sum(lengths) != rows:
        raise ValueError(
            f"all_to_all_single: {name} of shape {tuple(x.shape)} cannot be cut along axis 0 into "
            f"{list(splits) or 'equal parts'} for {ranks} ranks; pass split sizes that add up to it"
        )
    return [length * x.shape[1:].numel() for length in lengths]


def _transfers(sends: Tensors, receives: Tensors) -> list[Request]:
    """Each list has a tensor for every rank, or is empty."""
    requests = [Request("send", x, None, rank=peer) for peer, x in enumerate(sends)]
    return requests + [Request("recv", None, out, rank=peer) for peer, out in enumerate(receives)]


class Collectives(Lifetime):
    _open: tuple[Batch, frames.Block] | None = None  # the batch that collects calls, and its block
    supports_coalescing = True

    def _open_batch(self) -> Batch | None:
        if self._open and not self._open[1].is_running():
            self._open = None  # an exception has ended the block, which torch does not tell us
        return self._open[0] if self._open else None

    def start_coalescing(self, _device: object = None) -> None:
        if self._open_batch() is None:
            self._open = Batch(self._launcher, "batch_isend_irecv"), frames.coalescing_block()

    def end_coalescing(self, _device: object = None) -> Work:
        batch, self._open = self._open_batch() or Batch(self._launcher, "batch_isend_irecv"), None
        batch.start()
        return Work(batch)

    def _submit(self, caller: str, opts: Any, *requests: Request) -> Started:
        batch = self._open_batch() or Batch(self._launcher, caller)
        shown = batch.add(requests, getattr(opts, "config", None))
        with self.profiler_event(caller, shown) if is_profiling() else _NO_EVENT:
            if self._open is None:
                batch.start(getattr(opts, "asyncOp", True))
        return self._work_for(batch)

    def _work_for(self, batch: Batch) -> Started:
        return Work(batch)

    def _on_pairs(
        self, name: str, opts: Any, inputs: Tensors, outputs: Tensors, op: Any
    ) -> Started:
        pairs = zip(inputs, outputs, strict=True)
        return self._submit(name, opts, *[Request(name, x, out, op) for x, out in pairs])

    # ---- Collectives on single tensors ----

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Started:
        x = _only("all_reduce", tensors)
        return self._submit("all_reduce", opts, Request("all_reduce", x, x, _op(opts)))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Started:
        x = _only("broadcast", tensors)
        return self._submit("broadcast", opts, Request("broadcast", x, x, rank=_root(opts)))

    def reduce(self, tensors: Tensors, opts: Any = None) -> Started:
        x = _only("reduce", tensors)
        return self._submit("reduce", opts, Request("reduce", x, x, _op(opts), _root(opts)))

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Started:
        return self._submit("all_gather", opts, Request("all_gather", x, out))

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Started:
        return self._submit("reduce_scatter", opts, Request("reduce_scatter", x, out, _op(opts)))

    def gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Started:
        target = out if _root(opts) == self.rank() else None
        return self._submit("gather", opts, Request("gather", x, target, rank=_root(opts)))

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int], opts: Any = None
    ) -> Started:
        sizes = None
        if splits or out_splits:
            sent = _part_sizes("input", x, splits, self.size())
            sizes = sent, _part_sizes("output", out, out_splits, self.size())
        return self._submit("all_to_all", opts, Request("all_to_all", x, out, sizes=sizes))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Started:
        return self._on_pairs("all_reduce", opts, tensors, tensors, _op(opts))

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Started:
        return self._on_pairs("all_gather", opts, xs, outs, None)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any = None
    ) -> Started:
        return self._on_pairs("reduce_scatter", opts, xs, outs, _op(opts))

    # ---- Collectives on lists ----

    def _checked(self, caller: str, parts: Tensors, own: Tensor) -> list[Tensor]:
        if len(parts) != self.size():
            raise ValueError(
                f"{caller}: the list has {len(parts)} tensors; pass one for each of the "
                f"{self.size()} ranks"
            )
        size, types = parts[self.rank()].numel(), {part.dtype for part in parts}
        if (size, types) != (own.numel(), {own.dtype}):
            raise ValueError(
                f"{caller}: the list has the types {types}, and {size} elements for this rank, but "
                f"its own tensor has {own.numel()} of {own.dtype}; make them match"
            )
        return list(parts)

    def _on_root(self, caller: str, lists: Lists, own: Tensor, opts: Any) -> Tensors:
        is_root = _root(opts) == self.rank()
        return self._checked(caller, _only(caller, lists), own) if is_root else []

    def allgather(self, lists: Lists, xs: Tensors, opts: Any = None) -> Started:
        requests = [
            Request(
                "all_gather", x, self._checked("all_gather", outs, x), sizes=_uneven_sizes(outs)
            )
            for outs, x in zip(lists, xs, strict=True)
        ]
        return self._submit("all_gather", opts, *requests)

    def allgather_coalesced(self, by_rank: Lists, xs: Tensors, opts: Any = None) -> Started:
        return self.allgather(list(zip(*by_rank, strict=True)), xs, opts)

    def reduce_scatter(self, outs: Tensors, lists: Lists, opts: Any = None) -> Started:
        name = "reduce_scatter"
        out = _only(name, outs)
        xs = self._checked(name, _only(name, lists), out)
        return self._submit(name, opts, Request(name, xs, out, _op(opts), sizes=_uneven_sizes(xs)))

    def gather(self, lists: Lists, xs: Tensors, opts: Any = None) -> Started:
        x = _only("gather", xs)
        receives = _transfers([], self._on_root("gather", lists, x, opts))
        send = Request("send", x, None, rank=_root(opts), whole="gather")
        return self._submit("gather", opts, send, *receives)

    def scatter(self, outs: Tensors, lists: Lists, opts: Any = None) -> Started:
        out = _only("scatter", outs)
        sends = _transfers(self._on_root("scatter", lists, out, opts), [])
        receive = Request("recv", None, out, rank=_root(opts), whole="scatter")
        return self._submit("scatter", opts, *sends, receive)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Started:
        own = xs[self.rank()] if len(xs) == self.size() else torch.empty(0)
        lists = [self._checked("all_to_all", each, own) for each in (xs, outs)]
        return self._submit("all_to_all", opts, *_transfers(*lists))

    # ---- Transfers and the barrier ----

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Started:
        request = Request("send", _only("send", tensors), None, rank=peer, tag=tag)
        return self._submit("send", None, request)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Started:
        request = Request("recv", None, _only("recv", tensors), rank=peer, tag=tag)
        return self._submit("recv", None, request)

    def barrier(self, opts: Any = None) -> Started:
        launcher, given = self._launcher, getattr(opts, "timeout", None)
        handle, is_given = launcher.handle, given is not None and given.total_seconds() > 0
        deadline = Deadline("barrier", given if is_given else None, handle.timeout)
        if is_given:
            handle.excused_until = time.monotonic() + deadline.seconds
        if getattr(opts, "asyncOp", False) and not _nccl.is_host():
            byte = torch.zeros(1, dtype=torch.uint8, device=torch.device("cuda", handle.device))
            work = self._submit("barrier", opts, Request("barrier", byte, None))
            if work is not None:
                work.host_timeout = deadline.seconds
            return work
        launcher.begin("barrier")
        stream = None if _nccl.is_host() else torch.cuda.current_stream(handle.device)
        event = self.profiler_event("barrier", []) if is_profiling() else _NO_EVENT
        try:
            with event, timing_out_as_torch():
                _launch.barrier(handle, stream, deadline)
        except Exception as error:
            launcher.after_failure(error)
            raise
        handle.excused_until = 0
        return Work(Batch(launcher, "barrier"))

    def recv_anysource(self, *_arguments: object) -> NoReturn:
        refuse("recv from any source", "pass src")

    def monitored_barrier(self, *_arguments: object, **_keywords: object) -> NoReturn:
        refuse("monitored_barrier", "use barrier(timeout=), whose error names the missing ranks")

    allreduce_sparse = allreduce  # which refuses it by name
    # Other names that torch has, or had, for these.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base, gather_into_tensor = all_to_all_single, gather_single
    recvAnysource = recv_anysource
