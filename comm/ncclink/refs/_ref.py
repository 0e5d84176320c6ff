"""`Ref`: a value that one process owns, and that others can name."""

import itertools
import os
import secrets
import threading
import weakref
from typing import Any, Self

from .._base import _adapters
from .._base._arguments import show
from .._base._errors import Error
from .._transfer._spec import Spec, describe
from . import _rpc

_ABSENT = object()
_serials = itertools.count()
_process = secrets.token_hex(8)
_lock = threading.Lock()
# The references of this process that another may know of.
_announced: "weakref.WeakValueDictionary[str, Ref]" = weakref.WeakValueDictionary()
_holds: "weakref.WeakValueDictionary[str, Hold]" = weakref.WeakValueDictionary()


class Hold:
    """It lives as long as this process has any reference to one value of another's."""

    __slots__ = ("__weakref__",)


def _become_new_owner() -> None:
    """A forked child owns its copies of the values, under identities of its own."""
    global _process, _lock, _announced
    _process, _lock = secrets.token_hex(8), threading.Lock()
    _announced = weakref.WeakValueDictionary()


os.register_at_fork(after_in_child=_become_new_owner)


class _InModule:
    """The names under which a module, held weakly, has one tensor or its extra state."""

    def __init__(self, module: object, name: str, is_extra_state: bool) -> None:
        torch, steps = _adapters.hooks_of("torch"), name.split(".")
        self._held_at = torch.held_at
        self._is_extra_state = is_extra_state
        # A container that was made just to name its parts goes at once, and they live on.
        self._starts = [
            (weakref.ref(part), ".".join(steps[depth:]))
            for depth, part in enumerate(torch.modules_along(module, name))
        ]
        self.names: list[str] = []
        self.bare_names: dict[str, str] = {}  # for those that name a wrapper

    def holder(self) -> Any:
        """The tensor, or the module that has the extra state. None once every module is gone."""
        for start, name in self._starts:
            if (module := start()) is None:
                continue
            found = self._held_at(module, name)
            others = self.names[1:] if name == self.names[0] else ()
            if found is None:
                change = f"no longer has {self.names[0]!r}"
            elif others and any(self._held_at(module, each) is not found for each in others):
                change = f"no longer ties {self.names}"
            else:
                return found
            raise ValueError(f"the module {change}; call of_module and share again")
        return None

    def find(self, last: object) -> Any:
        if (found := self.holder()) is None:
            return last
        return found.get_extra_state() if self._is_extra_state else found


class Ref:
    """A reference to `value`, which this process owns. It keeps the value alive.

    Any thread may create and share one. Only torch RPC can pickle it.

    `value` is any array, even a strided one or one on the CPU, or plain data without NumPy's arrays
    and scalars.
    """

    __slots__ = ("__weakref__", "_hold", "_id", "_owner", "_rref", "_source", "_spec", "_value")
    __module__ = "ncclink.refs"

    def __init__(self, value: object) -> None:
        self._value: Any = value
        self._id = ""  # "process:serial", from when it is first announced
        self._owner: int | None = None
        self._source: _InModule | None = None
        self._spec: Spec | None = None  # off the owner
        self._hold: Hold | None = None  # off the owner
        self._rref: Any = None

    def is_owner(self) -> bool:
        """Whether this process owns the value."""
        return self._value is not _ABSENT

    def owner(self) -> int | None:
        """The owner's rank in the communicator, or RPC world, that last carried this reference."""
        return self._owner

    def local_value(self) -> Any:
        """The very object, on the owner."""
        if self._source is not None:
            self._value = self._source.find(self._value)
        if self._value is _ABSENT:
            raise Error(
                f"local_value: the owner of this value is rank {self._owner}; use refs.fetch, or "
                "to_here() under torch RPC"
            )
        return self._value

    @property
    def shape(self) -> Any:
        """The array's shape. Off the owner, it is as it was when it was shared."""
        return self.local_value().shape if self.is_owner() else self._array("shape").shape

    @property
    def dtype(self) -> Any:
        """As the owner's library has it, or its name where that library is missing."""
        if self.is_owner():
            return self.local_value().dtype
        spec = self._array("dtype")
        try:
            return _adapters.hooks_of(spec.library or "numpy").dtype_named(spec.dtype)
        except (ImportError, TypeError):
            return spec.dtype

    def _array(self, attribute: str) -> Spec:
        if self._spec is None:
            raise AttributeError(f"this reference is not to an array, so it has no {attribute}")
        return self._spec

    def to_here(self) -> Any:
        """The value on the owner, and elsewhere a copy that comes through torch RPC."""
        if self.is_owner():
            return self.local_value()
        return _rpc.require("to_here").rpc_sync(self._worker(), _value_of, (self._id,))

    def as_rref(self) -> Any:
        """A `torch.distributed.rpc.RRef` to the value."""
        rpc = _rpc.require("as_rref")
        if self.is_owner():
            return rpc.RRef(self.local_value())
        # The RRef among the arguments keeps the value alive until the call has run.
        return rpc.remote(self._worker(), _value_of, (self._id, self._rref))

    def _worker(self) -> Any:
        if self._rref is not None:
            return self._rref.owner()
        return _rpc.find_worker(self._id, _is_of_this_process)

    def __reduce__(self) -> tuple[Any, ...]:
        rpc = _rpc.running()
        if rpc is None:
            raise TypeError(
                "a Ref can only be pickled by torch RPC, which is not initialised; use refs.share"
            )
        if not self.is_owner():
            return _arrive, (self._id, self._owner, self._spec, self._rref)
        # The RRef keeps this reference alive for as long as any copy of it lives.
        spec = describe(self.local_value())
        return _arrive, (announce(self), rpc.get_worker_info().id, spec, rpc.RRef(self))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        if self.is_owner():
            return f"<Ref to {show(self._value)}, owned here>"
        return f"<Ref to {self._spec or 'a value'}, owned by rank {self._owner}>"


def announce(ref: Ref) -> str:
    """The identity by which other processes know `ref`."""
    with _lock:
        if ref.is_owner() and not _is_of_this_process(ref._id):
            ref._id = f"{_process}:{next(_serials):08x}"
            _announced[ref._id] = ref
    return ref._id


def _is_of_this_process(identity: str) -> bool:
    return identity.startswith(_process)


def announced(identity: str) -> Ref | None:
    return _announced.get(identity)


def remote_ref(identity: str, owner: int | None, spec: Spec | None) -> Ref:
    ref = Ref(_ABSENT)
    ref._id, ref._owner, ref._spec = identity, owner, spec
    with _lock:
        ref._hold = _holds.setdefault(identity, Hold())
    return ref


def _value_of(identity: str, _keeper: object = None) -> Any:
    ref = announced(identity)
    if ref is None:
        raise Error("the owner has released this value")
    return ref.local_value()


def _arrive(identity: str, owner: int | None, spec: Spec | None, rref: Any) -> Ref:
    if (own := announced(identity)) is not None:
        return own
    ref = remote_ref(identity, owner, spec)
    ref._rref = rref
    return ref


def of_module(model: object) -> dict[str, Ref]:
    """A reference to each parameter, buffer and extra state, by name. Tied weights share one.

    Each follows its name, so it still finds a buffer or a layer that the module has replaced.
    """
    hooks = _adapters.hooks_for(model)
    if (tensors := hooks.module_tensors(model, True)) is None:
        raise TypeError(f"of_module: model must be a torch.nn.Module, not {show(model)}")
    holders = tensors | (hooks.extra_states(model) or {})
    by_holder: dict[int, Ref] = {}
    for name, bare in _adapters.hooks_of("torch").bare_names(model, holders).items():
        ref = by_holder.setdefault(id(holders[name]), Ref(None))
        source = ref._source = ref._source or _InModule(model, name, name not in tensors)
        source.names.append(name)
        if bare != name:
            source.bare_names[name] = bare
        ref.local_value()  # which it keeps, for when the module is gone
    return {name: by_holder[id(holder)] for name, holder in holders.items()}
