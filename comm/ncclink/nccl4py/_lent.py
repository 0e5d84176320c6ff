"""An nccl4py communicator that cannot free its handle, and every use of nccl4py's private parts.

Each inherited member runs under our lock, after our check that the handle lives. Only then does the
object show nccl4py the handle; at any other time it shows NULL, which nccl4py never frees.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import nccl.bindings._internal.nccl as _functions
import nccl.bindings.nccl as _bindings
import nccl.core
from nccl.core.buffer import NcclBuffer
from nccl.core.cuda import get_stream_ptr
from nccl.core.resources import CommResource

from .._arrays._views import checked_view
from .._base._arguments import integer
from .._base._errors import ClosedError, UnsupportedError
from .._base._waiting import Deadline
from .._bindings import _linker, _nccl
from .._bindings._library import require_same_nccl
from .._bindings._tables import COLLECTIVES, Defect, has_defect
from .._calls._group import expose, is_inside_group
from .._calls._lending import call_on_arrays, call_through
from .._calls._shared_stream import chosen_stream
from .._communicator import Communicator, open_handle, tuning_of
from .._config._config import CallConfig, refuse_unknown_fields
from .._handle._handle import Handle

# Our names for its calls on arrays, where they differ, and for those that are given no root.
_OUR_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "put_signal": "send",
}
_WITHOUT_ROOT = {"reduce": "all_reduce", "gather": "all_gather"}


def require_shared_library(caller: str) -> None:
    _nccl.path()  # ours first: nccl4py takes a copy that is already loaded
    theirs = _linker.file_of(_functions._inspect_function_pointer("__ncclAllReduce"))
    require_same_nccl(caller, "nccl4py", theirs)


def lend(comm: Communicator) -> "LentCommunicator":
    handle = open_handle(comm, "as_communicator")
    require_shared_library("as_communicator")
    lent: LentCommunicator = LentCommunicator.__new__(LentCommunicator)
    nccl.core.Communicator.__init__(lent)
    lent._source, lent._own_handle = comm, handle
    if (tuning := tuning_of(comm)) is not None:
        lent._tuning, lent._call_config = tuning, _as_coll_config(tuning.config)
    return lent


def _as_coll_config(config: CallConfig) -> Any:
    cure = "give nccl4py's calls a config of their own"
    refuse_unknown_fields("as_communicator", config, "would be lost", cure)
    if config.ext:
        raise UnsupportedError(f"as_communicator: nccl4py cannot take the field ext; {cure}")
    return nccl.core.NCCLCollConfig(**config.to_dict())


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name}: this would stop the communicator for its owner too, so a lent one cannot do it"
    )


class LentCommunicator(nccl.core.Communicator):  # type: ignore[misc]
    _source: Communicator | None = None
    _own_handle: Handle
    _shown: Any = None
    _tuning: Any = None
    _call_config: Any = None  # the same config, as nccl4py takes it

    def __init__(self, *_arguments: object, **_keywords: object) -> None:
        raise TypeError("a lent communicator cannot be initialised; use as_communicator(comm)")

    initialize = __init__
    # What these make has a handle of its own.
    init = nccl.core.Communicator.init
    init_all = nccl.core.Communicator.init_all
    _from_comm = nccl.core.Communicator._from_comm

    @property
    def _comm(self) -> Any:
        return self._shown or _bindings.Comm()

    @_comm.setter
    def _comm(self, _ignored: object) -> None:
        pass

    def _handle(self, caller: str) -> Handle:
        if self._source is None:
            raise ClosedError(f"{caller}: this nccl4py communicator was destroyed; lend it again")
        return open_handle(self._source, caller)

    def _is_inside_a_member(self) -> bool:
        return self._shown is not None and self._own_handle.lock.is_mine()

    def _with_handle_shown(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Needs the lock."""
        before, self._shown = self._shown, _bindings.Comm(self._own_handle.pointer)
        try:
            return function(self, *args, **kwargs)
        finally:
            self._shown = before

    @property
    def ptr(self) -> int:
        return 0 if self._source is None else expose(self._handle("ptr"))

    @property
    def is_valid(self) -> bool:
        return self._source is not None and not self._source.closed

    # These explain a failure, so they must work when all else is refused.

    @property
    def rank(self) -> int:
        return self._unless_closed("rank").rank

    @property
    def nranks(self) -> int:
        return self._unless_closed("nranks").size

    def get_async_error(self) -> Any:
        handle = self._unless_closed("get_async_error")
        with handle.turn(Deadline("get_async_error", handle.timeout), any_state=True):
            return _bindings.Result(_nccl.async_state(handle.pointer))

    def get_last_error(self) -> str:
        self._unless_closed("get_last_error")
        return str(_bindings.get_last_error(_bindings.Comm()))  # NCCL ignores the argument

    def _unless_closed(self, caller: str) -> Handle:
        if not self.is_valid:
            self._handle(caller)
        return self._own_handle

    def __repr__(self) -> str:
        return f"<nccl4py communicator lent by {self._source!r}>"

    def close_all_resources(self) -> None:
        super().close_all_resources()  # each resource makes its own check

    def destroy(self) -> None:
        self.close_all_resources()
        self._source = None
        self.__dict__.pop("_own_handle", None)  # which may be keeping a lender alive

    abort = destroy

    def finalize(self) -> None:
        """The owner finalizes when it closes."""

    def revoke(self, flags: int = 0) -> None:
        _refuse("revoke")

    def suspend(self, flags: object = None) -> None:
        _refuse("suspend")


def _without_lost_tail(function: Callable[..., None]) -> Callable[..., None]:
    """nccl4py calls NCCL itself. So on one rank it only checks and copies, and we scale."""

    @functools.wraps(function)
    def reduction(
        self: LentCommunicator, sendbuf: Any, recvbuf: Any, op: Any, *others: Any, **keywords: Any
    ) -> None:
        handle = self._own_handle
        affected = handle.size == 1 and has_defect(Defect.DROPS_TAIL_ALONE)
        if not affected or int(op) < nccl.core.AVG:
            return function(self, sendbuf, recvbuf, op, *others, **keywords)
        function(self, sendbuf, recvbuf, nccl.core.SUM, *others, **keywords)
        if int(op) != nccl.core.AVG:
            x, stream = NcclBuffer(sendbuf), get_stream_ptr(keywords.get("stream"))
            place = (handle.pointer, NcclBuffer(recvbuf).ptr, x.count, int(x.dtype))
            _nccl.check(_nccl.scale_alone(*place, int(op), stream), function.__name__)
        return None

    return reduction


def moves_arrays(name: str) -> bool:
    return _OUR_NAMES.get(name, name) in COLLECTIVES


def _move(
    lent: LentCommunicator,
    handle: Handle,
    name: str,
    function: Callable[..., Any],
    given: dict[str, Any],
) -> None:
    """`given` has the arguments by name."""
    kind, root = _OUR_NAMES.get(name, name), given.get("root")
    if root is None and kind in _WITHOUT_ROOT:
        kind = _WITHOUT_ROOT[kind]
    elif "root" in given:
        root = integer(name, "root", root, 0, handle.size - 1)
    if "peer" in given:
        peer = integer(name, "peer", given["peer"], 0, handle.size - 1)
        if peer == handle.rank and name == kind and is_inside_group():  # NCCL checks no such pair
            array = given["sendbuf" if name == "send" else "recvbuf"]
            getattr(lent._source, name)(array, peer, stream=given.get("stream"))
            return
    row, is_root = COLLECTIVES[kind], root in (None, handle.rank)
    sources = [(key, given[key]) for key in ("sendbuf", "local_buffer") if key in given]
    source = sources[0] if sources and (is_root or row.root != "sends") else None
    writes = "recvbuf" in given and (is_root or row.root != "receives")
    target = ("recvbuf", given["recvbuf"]) if writes else None
    tuning = lent._tuning if given.get("config") is None else None
    if tuning is not None and tuning.applies_to(name, row.code, False):
        given["config"] = lent._call_config
    op = int(given.get("op", nccl.core.SUM))

    def call(stream: int, fitted_op: int) -> None:
        changes = {"stream": stream} | (
            {} if fitted_op == op else {"op": nccl.core.NcclRedOp(fitted_op)}
        )
        lent._with_handle_shown(function, **given | changes)

    call_on_arrays(handle, name, call, row.code, source, target, op, root or 0, given.get("stream"))


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    takes_arguments = len(signature.parameters) > 1  # binding them is slow, and a property has none
    if name in COLLECTIVES and COLLECTIVES[name].reduces:  # its allreduce calls its reduce
        function = _without_lost_tail(function)

    @functools.wraps(function)
    def member(self: LentCommunicator, *arguments: Any, **keywords: Any) -> Any:
        handle, stream = self._handle(name), None
        if self._is_inside_a_member():
            return function(self, *arguments, **keywords)
        given = signature.bind(self, *arguments, **keywords).arguments if takes_arguments else {}
        if moves_arrays(name):
            return _move(self, handle, name, function, dict(list(given.items())[1:]))
        arrays = {key: given[key] for key in ("buffer", "scalar") if key in given}
        for key, array in arrays.items():
            is_value = isinstance(array, int | float) or hasattr(array, "__array_interface__")
            if key == "buffer" or not is_value:
                checked_view(name, key, array, handle.device)
        if "stream" in signature.parameters:
            stream = given.get("stream")
            stream = chosen_stream(handle.device) if stream is None else get_stream_ptr(stream)
            keywords["stream"] = stream
        call = functools.partial(self._with_handle_shown, function, *arguments, **keywords)
        result = call_through(handle, name, call, stream)
        return _guard(result, handle, arrays) if isinstance(result, CommResource) else result

    return member


for _name, _member in vars(nccl.core.Communicator).items():
    if _name.startswith("_") or _name in vars(LentCommunicator):
        continue
    if isinstance(_member, property) and _member.fget is not None:
        setattr(LentCommunicator, _name, property(_checked(_name, _member.fget)))
    elif inspect.isfunction(_member):
        setattr(LentCommunicator, _name, _checked(_name, _member))


def _guard(resource: Any, handle: Handle, arrays: object) -> Any:
    """A window or the like has its own copy of the handle, and may outlive the loan."""
    check, deallocate = resource._check_valid, resource._deallocate
    caller = type(resource).__name__

    def check_with_handle() -> None:
        handle.require_open(caller)
        check()

    def deallocate_if_alive() -> None:
        if not handle.is_closed():  # otherwise NCCL has freed it with the communicator
            call_through(handle, caller, deallocate, None)

    resource._check_valid, resource._deallocate = check_with_handle, deallocate_if_alive
    resource._ncclink_arrays = arrays  # of which nccl4py keeps only the addresses
    return resource
