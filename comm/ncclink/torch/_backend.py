"""A torch backend that runs on one of our communicators."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from .._base._errors import ClosedError, UnsupportedError
from .._bindings import _nccl
from .._bindings._tables import COLLECTIVES
from .._communicator import Communicator, open_handle
from . import _exchanges
from ._compat import backends, groups
from ._work import Launcher, Staging, Step, Work

Tensor = torch.Tensor
Tensors = Sequence[Tensor]
_Method = TypeVar("_Method", bound=Callable[..., Any])
_CUDA = torch.device("cuda")
_OPS = {theirs: ours for ours, theirs in groups.REDUCE_OPS.items()}


def _refuse(feature: str, cure: str) -> NoReturn:
    raise UnsupportedError(f"the ncclink backend does not support {feature}; {cure}")


def _op(options: Any) -> Any:
    name = "SUM" if options is None else options.reduceOp.op.name
    if name not in _OPS:
        _refuse(f"ReduceOp.{name}", f"use one of {', '.join(_OPS)}")
    return _OPS[name]


def _root(options: Any) -> int:
    return 0 if options is None else int(options.rootRank)


def _only(caller: str, items: Any) -> Any:
    if len(items) != 1:
        _refuse(f"{caller} of {len(items)} tensors for one rank", "pass one")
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
        return getattr(backends.Base, method.__name__)(self, *arguments, **keywords)

    return cast(_Method, choose_form)


class _Loan:
    """The backend's hold on its communicator."""

    def __init__(self, comm: Communicator) -> None:
        self.comm: Communicator | None = comm

    def open(self, caller: str = "torch.distributed") -> Communicator:
        if self.comm is None:
            raise ClosedError(f"{caller}: this process group was destroyed")
        open_handle(self.comm, caller)
        return self.comm


def device_types() -> list[str]:
    return ["cpu", "cuda"] if _nccl.is_host() else ["cuda"]


def ours_behind(group: object, device: torch.device = _CUDA) -> "NcclinkBackend | None":
    if isinstance(group, dist.ProcessGroup):
        group = groups.backend_on(group, device)
    return group if isinstance(group, NcclinkBackend) else None


class NcclinkBackend(backends.Backend):
    supports_coalescing = True
    options = None  # torch then makes plain ones
    device_types = staticmethod(device_types)

    def __init__(
        self, comm: Communicator, store: Any, owns: bool, high_priority: bool = False
    ) -> None:
        super().__init__(comm.rank, comm.size)
        backends.pass_lazy_views(ours_behind)
        self.store, self._loan, self._owns = store, _Loan(comm), owns
        self._launcher = Launcher(self._loan.open, high_priority)
        self._batch: Work | None = None
        self._calls_left_in_batch = 0

    def communicator(self, caller: str) -> Communicator:
        return self._loan.open(caller)

    def count_calls(self) -> int:
        return self._launcher.launches

    def getBackendName(self) -> str:
        return backends.NAME

    def shutdown(self) -> None:
        if (comm := self._end_loan()) is not None:
            comm.__exit__(None, None, None)  # closes it, or aborts where that is not possible

    def abort(self) -> None:
        if (comm := self._end_loan()) is not None:
            comm.abort()

    def _end_loan(self) -> Communicator | None:
        """Returns the communicator if this group has to end it."""
        comm, self._loan.comm = self._loan.comm, None
        backends.prepare_for_removal(self)
        return comm if self._owns else None

    # ---- Launching ----

    def _submit(self, step: Step, inputs: Tensors, outputs: Tensors, options: Any) -> Work:
        self._loan.open()
        if getattr(options, "config", None) is not None:
            _refuse("a config for one collective", "pass it as the group's pg_options")
        work = self._batch or Work(self._launcher)
        work.steps.append(step)
        work.tensors += [*inputs, *outputs]
        work.results += outputs
        if self._batch is None:
            self._launcher.launch(work, getattr(options, "asyncOp", True))
        return work

    def _submit_each(
        self,
        step: Callable[[Staging, Tensor, Any], object],
        inputs: Tensors,
        outputs: Any,
        options: Any,
    ) -> Work:
        """One step for each pair of an input and its output, which may be a list."""
        pairs = list(zip(inputs, outputs, strict=True))
        flat = [part for out in outputs for part in ([out] if isinstance(out, Tensor) else out)]
        return self._submit(lambda s: [step(s, *pair) for pair in pairs], inputs, flat, options)

    def start_coalescing(self, _device: object = None) -> None:
        self._batch = Work(self._launcher)

    def end_coalescing(self, _device: object = None) -> Work:
        work, self._batch = self._batch or Work(self._launcher), None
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

        return self._submit_each(step, inputs, outputs, opts)

    def _in_place(self, name: str, tensors: Tensors, opts: Any) -> Work:
        return self._run(name, only := [_only(name, tensors)], only, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run("all_reduce", tensors, tensors, opts)

    @_with_short_forms
    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        return self._in_place("all_reduce", tensors, opts)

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
        _exchanges.apart(caller, x, output)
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
            lambda s, x, listed: _exchanges.all_gather(s, listed, x), inputs, outputs, opts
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
            lambda s: _exchanges.reduce_scatter(s, output, listed, op), listed, [output], opts
        )

    def _transfer(
        self,
        sends: dict[int, Tensor],
        receives: dict[int, Tensor],
        opts: Any,
        results: Tensors = (),
    ) -> Work:
        return self._submit(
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
        return self._transfer({root: x}, self._roots_list("gather", outputs, x, root), opts)

    @_with_short_forms
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output, root = _only("scatter", outputs), _root(opts)
        return self._transfer(
            self._roots_list("scatter", inputs, output, root), {root: output}, opts
        )

    def _all_to_all(self, outputs: Tensors, inputs: Tensors, results: Tensors, opts: Any) -> Work:
        _exchanges.one_for_each_rank("all_to_all", inputs, self.size())
        self._check_list("all_to_all", outputs, inputs[self.rank()])
        return self._transfer(dict(enumerate(inputs)), dict(enumerate(outputs)), opts, results)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._all_to_all(outputs, inputs, outputs, opts)

    # ---- Point to point ----

    def _point_to_point(
        self, sends: dict[int, Tensor], receives: dict[int, Tensor], tag: int
    ) -> Work:
        try:
            if tag:
                _refuse(f"tags (tag={tag})", "NCCL matches messages by their order, so leave it 0")
            if self._batch is None and (length := backends.length_of_unannounced_batch()):
                self.start_coalescing()
                self._calls_left_in_batch = length
            work = self._transfer(sends, receives, None)
        except BaseException:
            self._batch, self._calls_left_in_batch = None, 0  # torch will not end it now
            collecting = backends.groups_being_coalesced()
            for group in [group for group in collecting if ours_behind(group) is self]:
                del collecting[group]
            raise
        if self._calls_left_in_batch:
            self._calls_left_in_batch -= 1
            if not self._calls_left_in_batch:
                self.end_coalescing()
        return work

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._point_to_point({peer: _only("send", tensors)}, {}, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._point_to_point({}, {peer: _only("recv", tensors)}, tag)

    def barrier(self, opts: Any = None) -> Work:
        comm = self._loan.open("barrier")
        on_gpu = not _nccl.is_host()
        comm.barrier(stream=torch.cuda.current_stream(comm.device) if on_gpu else None)
        return Work(self._launcher)

    # ---- What NCCL, or this backend, cannot do ----

    def recv_anysource(self, *_arguments: object) -> NoReturn:
        _refuse("recv from any source", "pass src")

    def monitored_barrier(self, *_arguments: object, **_keywords: object) -> NoReturn:
        _refuse("monitored_barrier", "use barrier, which has the group's timeout")

    def split_group(self, *_arguments: object, **_keywords: object) -> NoReturn:
        _refuse("split_group", "use new_group, or as_process_group(comm.split(color))")

    def merge_remote_group(self, *_arguments: object, **_keywords: object) -> NoReturn:
        _refuse("merge_remote_group", "use as_process_group(Communicator.from_store(...))")

    def set_timeout(self, _timeout: object) -> NoReturn:
        _refuse("set_timeout", "pass timeout= when you create the group or its communicator")

    split = splitGroup = split_group
    merge = mergeRemoteGroup = merge_remote_group
    recvAnysource = recv_anysource
