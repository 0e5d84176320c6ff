"""A torch backend that runs on one of our communicators."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from .._base._waiting import Deadline
from .._bindings import _nccl
from .._bindings._tables import COLLECTIVES
from .._calls import _launch
from .._calls._group import set_tag
from .._calls._premultiplied import premul_sum
from .._calls._profiling import is_switched_on as is_profiling
from .._communicator import Communicator
from . import _exchanges
from ._compat import backends, groups, profiler
from ._lifetime import Lifetime, refuse, timing_out_as_torch
from ._work import Staging, Step, Work, is_plain

Tensor = torch.Tensor
Tensors = Sequence[Tensor]
_Method = TypeVar("_Method", bound=Callable[..., Any])
_CUDA = torch.device("cuda")
_OPS = {int(getattr(dist.ReduceOp, theirs)): ours for ours, theirs in groups.REDUCE_OPS.items()}


def _op(options: Any) -> Any:
    if options is None:
        return "sum"
    theirs = options.reduceOp
    if (ours := _OPS.get(int(theirs.op))) is not None:
        return ours
    if theirs.op.name != "PREMUL_SUM":
        cure = f"use PREMUL_SUM, or one of {', '.join(groups.REDUCE_OPS.values())}"
        refuse(f"ReduceOp.{theirs.op.name}", cure)
    _, factor = theirs.__getstate__()
    return premul_sum(factor.item() if isinstance(factor, Tensor) and factor.is_cpu else factor)


def _root(options: Any) -> int:
    return 0 if options is None else int(options.rootRank)


def _only(caller: str, items: Any) -> Any:
    if len(items) != 1:
        refuse(f"{caller} of {len(items)} tensors for one rank", "pass one")
    return items[0]


def _with_short_forms(method: _Method) -> _Method:
    """torch also has forms such as `allreduce(tensor, op)`, which an override would hide.

    They go to torch's own binding, which calls back with lists and options.
    """

    def choose_form(self: "NcclinkBackend", *arguments: Any, **keywords: Any) -> Any:
        if keywords.keys() <= {"opts"} and all(
            isinstance(each, list | tuple) or hasattr(each, "asyncOp") for each in arguments
        ):
            return method(self, *arguments, **keywords)
        return getattr(backends.Base, method.__name__.lstrip("_"))(self, *arguments, **keywords)

    return cast(_Method, choose_form)


def ours_behind(group: object, device: torch.device = _CUDA) -> "NcclinkBackend | None":
    if isinstance(group, dist.ProcessGroup):
        group = groups.backend_on(group, device)
    return group if isinstance(group, NcclinkBackend) else None


class NcclinkBackend(Lifetime):
    def __init__(self, comm: Communicator, store: Any, owns: bool, config: object = None) -> None:
        super().__init__(comm, store, owns, config)
        backends.pass_lazy_views(ours_behind)
        self._batch: Work | None = None
        self._exchange: backends.Exchange | None = None  # the `batch_isend_irecv` that it is for

    # ---- Launching ----

    @property
    def supports_coalescing(self) -> bool:
        """Not for `batch_isend_irecv`: after Ctrl-C, torch would swallow all later calls."""
        return backends.running_exchange() is None

    def _submit(
        self, caller: str, step: Step, inputs: Tensors, outputs: Tensors, options: Any
    ) -> Work:
        self._launcher.open(caller)
        if getattr(options, "config", None) is not None:
            refuse("a config for one collective", "pass it as the group's pg_options")
        if self._exchange is not None and not self._exchange.is_running():
            self._batch = self._exchange = None  # it was interrupted
        work = self._batch or Work(self._launcher, caller)
        work.steps.append(step)
        work.tensors += [*inputs, *outputs]
        work.results += outputs
        with profiler.profiled_as_work(caller, inputs or outputs, is_profiling()):
            if self._batch is None:
                self._launcher.launch(work, getattr(options, "asyncOp", True))
        return work

    def _submit_each(
        self,
        caller: str,
        step: Callable[[Staging, Tensor, Any], object],
        inputs: Tensors,
        outputs: Any,
        options: Any,
    ) -> Work:
        """One step for each pair of an input and its output, which may be a list."""
        pairs = list(zip(inputs, outputs, strict=True))
        flat = [part for out in outputs for part in ([out] if isinstance(out, Tensor) else out)]
        _exchanges.all_apart(caller, flat)
        return self._submit(
            caller, lambda s: [step(s, *pair) for pair in pairs], inputs, flat, options
        )

    def start_coalescing(self, _device: object = None) -> None:
        self._batch, self._exchange = Work(self._launcher, "batch_isend_irecv"), None

    def end_coalescing(self, _device: object = None) -> Work:
        work = self._batch or Work(self._launcher, "batch_isend_irecv")
        self._batch = self._exchange = None
        if work.steps:
            self._launcher.launch(work, True)
        return work

    # ---- Collectives on single tensors ----

    def _run(self, name: str, inputs: Tensors, outputs: Tensors, opts: Any) -> Work:
        """The communicator's own collective on each pair."""
        collective = COLLECTIVES[name]
        keywords = {"root": _root(opts)} if collective.root else {}
        keywords |= {"op": _op(opts)} if collective.reduces else {}

        def step(s: Staging, x: Tensor, out: Tensor) -> object:
            if not (collective.cuts or collective.joins):
                return getattr(s.comm, name)(s.target(x, True), **keywords)
            # torch only asks that the number of elements can be cut.
            source = s.source(x).view(-1) if collective.reduces else s.source(x)
            return getattr(s.comm, name)(source, s.target(out), **keywords)

        return self._submit_each(name, step, inputs, outputs, opts)

    def _is_simple(self, tensors: Tensors, opts: Any) -> bool:
        """Whether it is one call on the current stream, with nothing to stage or to show."""
        return (
            not opts.asyncOp
            and len(tensors) == 1
            and self._batch is None
            and not self._launcher.waits_block
            and getattr(opts, "config", None) is None
            and is_plain(tensors[0])
            and not is_profiling()
        )

    def _in_place(self, name: str, tensors: Tensors, opts: Any) -> Work:
        return self._run(name, only := [_only(name, tensors)], only, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run("all_reduce", tensors, tensors, opts)

    def allreduce(self, *arguments: Any, **keywords: Any) -> Any:
        # `dist.all_reduce` drops the `Work` of a synchronous call, which costs more than the call.
        if backends.is_called_by_all_reduce() and self._is_simple(*arguments):
            tensors, opts = arguments
            self._launcher.begin("all_reduce").all_reduce(tensors[0], op=_op(opts))
            return None
        return self._allreduce(*arguments, **keywords)

    @_with_short_forms
    def _allreduce(self, tensors: Any, opts: Any = None) -> Any:
        return backends.readable_from_cpp(self._in_place("all_reduce", tensors, opts))

    @_with_short_forms
    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self._in_place("broadcast", tensors, opts)

    @_with_short_forms
    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        return self._in_place("reduce", tensors, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run("all_gather", inputs, outputs, opts)

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self._run("all_gather", [x], [output], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run("reduce_scatter", inputs, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self._run("reduce_scatter", [x], [output], opts)

    def gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        root = _root(opts)
        outputs = [output] if root == self.rank() else []
        return self._submit(
            "gather",
            lambda s: s.comm.gather(s.source(x), *map(s.target, outputs), root=root),
            [x],
            outputs,
            opts,
        )

    def all_to_all_single(
        self,
        output: Tensor,
        x: Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        if not output_sizes and not input_sizes:
            return self._run("all_to_all", [x], [output], opts)
        caller, size = "all_to_all_single", self.size()
        sends = _exchanges.cut(caller, "input", x, input_sizes, size)
        receives = _exchanges.cut(caller, "output", output, output_sizes, size)
        return self._all_to_all(receives, sends, [output], opts)

    allreduce_sparse = allreduce  # which refuses it by name
    # The names that these had up to torch 2.12.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    # ---- Collectives on lists ----

    def _check_list(self, caller: str, listed: Tensors, own: Tensor) -> None:
        _exchanges.one_for_each_rank(caller, listed, self.size())
        _exchanges.same_size_and_type(caller, own, listed[self.rank()])

    @_with_short_forms
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        for listed, x in zip(outputs, inputs, strict=True):
            self._check_list("all_gather", listed, x)
        return self._submit_each(
            "all_gather",
            lambda s, x, listed: _exchanges.all_gather(s, listed, x),
            inputs,
            outputs,
            opts,
        )

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)  # listed by rank

    @_with_short_forms
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output, listed = _only("reduce_scatter", outputs), _only("reduce_scatter", inputs)
        op = _op(opts)
        self._check_list("reduce_scatter", listed, output)
        return self._submit(
            "reduce_scatter",
            lambda s: _exchanges.reduce_scatter(s, output, listed, op),
            listed,
            [output],
            opts,
        )

    def _transfer(
        self,
        caller: str,
        sends: dict[int, Tensor],
        receives: dict[int, Tensor],
        opts: Any,
        results: Tensors = (),
    ) -> Work:
        _exchanges.all_apart(caller, list(receives.values()))
        return self._submit(
            caller,
            lambda s: _exchanges.transfer(s, sends, receives),
            list(sends.values()),
            results or list(receives.values()),
            opts,
        )

    def _roots_list(
        self, caller: str, lists: Sequence[Tensors], own: Tensor, root: int
    ) -> dict[int, Tensor]:
        if root != self.rank():
            return {}
        listed = _only(caller, lists)
        self._check_list(caller, listed, own)
        return dict(enumerate(listed))

    @_with_short_forms
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        x, root = _only("gather", inputs), _root(opts)
        return self._transfer(
            "gather", {root: x}, self._roots_list("gather", outputs, x, root), opts
        )

    @_with_short_forms
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output, root = _only("scatter", outputs), _root(opts)
        return self._transfer(
            "scatter", self._roots_list("scatter", inputs, output, root), {root: output}, opts
        )

    def _all_to_all(self, outputs: Tensors, inputs: Tensors, results: Tensors, opts: Any) -> Work:
        _exchanges.one_for_each_rank("all_to_all", inputs, self.size())
        self._check_list("all_to_all", outputs, inputs[self.rank()])
        return self._transfer(
            "all_to_all", dict(enumerate(inputs)), dict(enumerate(outputs)), opts, results
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._all_to_all(outputs, inputs, outputs, opts)

    # ---- Point to point ----

    def _point_to_point(self, name: str, tensors: Tensors, peer: int, tag: int) -> Work | None:
        def step(s: Staging) -> None:
            set_tag(tag)
            _exchanges.transfer(s, *(({peer: x}, {}) if name == "send" else ({}, {peer: x})))
            set_tag(0)

        try:
            x = _only(name, tensors)
            if self._batch is None or (self._exchange and not self._exchange.is_running()):
                self._batch = self._exchange = None
                if exchange := backends.running_exchange():
                    self._batch, self._exchange = Work(self._launcher, exchange.caller), exchange
            work = self._submit(name, step, *(([x], []) if name == "send" else ([], [x])), None)
        except BaseException:
            self._batch = self._exchange = None  # torch will not end it now
            collecting = backends.groups_being_coalesced()
            for group in [group for group in collecting if ours_behind(group) is self]:
                del collecting[group]
            raise
        if self._exchange is None:
            return work
        if len(work.steps) == self._exchange.length:
            return self.end_coalescing()
        return None if backends.TAKES_BACKENDS else work  # NCCL's backend gives one for all

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._point_to_point("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._point_to_point("recv", tensors, peer, tag)

    def barrier(self, opts: Any = None) -> Work:
        handle, given = self._launcher.handle, getattr(opts, "timeout", None)
        is_given = given is not None and given.total_seconds() > 0
        deadline = Deadline("barrier", given if is_given else None, handle.timeout)
        if is_given:
            handle.excused_until = time.monotonic() + deadline.seconds
        if _nccl.is_host() or not getattr(opts, "asyncOp", False):
            self._launcher.begin("barrier")
            stream = None if _nccl.is_host() else torch.cuda.current_stream(handle.device)
            with profiler.profiled_as_work("barrier", [], is_profiling()), timing_out_as_torch():
                _launch.barrier(handle, stream, deadline)
            handle.excused_until = 0
            return Work(self._launcher, "barrier")
        byte = torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", handle.device))

        def step(_s: Staging) -> None:
            stream = torch.cuda.current_stream(handle.device).cuda_stream
            _launch.start_barrier(handle, byte.data_ptr(), stream)

        work = self._submit("barrier", step, [byte], [], opts)
        work.host_timeout = deadline.seconds
        return work

    # ---- What NCCL, or this backend, cannot do ----

    def recv_anysource(self, *_arguments: object) -> NoReturn:
        refuse("recv from any source", "pass src")

    def monitored_barrier(self, *_arguments: object, **_keywords: object) -> NoReturn:
        refuse("monitored_barrier", "use barrier(timeout=), whose error names the missing ranks")

    recvAnysource = recv_anysource
