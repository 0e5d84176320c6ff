"""The names of groups: the only form in which a group enters the dispatcher or a saved program."""

import itertools
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from ..._base._arguments import is_torch_non_member, show
from ..._base._errors import ClosedError, Error, UnsupportedError
from ..._communicator import Communicator, open_handle
from ...torch._compat import compiler, groups, lent_groups
from . import _native

Group = Communicator | dist.ProcessGroup | str
_OUR_GROUPS = (Communicator, lent_groups.NamedGroup)

_lock = threading.RLock()  # a collection can call `forget` while it is held
_keys = itertools.count()
by_id: dict[int, "Entry"] = {}
by_name: dict[str, "Entry"] = {}
by_key: dict[int, "Entry"] = {}
_compiled_sizes: dict[str, int] = {}  # by name
# Dynamo traces a function again when a global that it has read changes. Code that was given a group
# reads the first, which changes when a name passes to another group. Code that was given a name
# reads the second, which changes only if the new group has another size.
_holders_edition = _sizes_edition = "0"


class Entry:
    """One group that has a name. It holds the group weakly."""

    def __init__(self, group: Communicator | dist.ProcessGroup) -> None:
        self.key, self._id = next(_keys), id(group)
        self.group: Callable[[], Any] = weakref.ref(group)
        self._finalizer = weakref.finalize(group, self.forget)  # which never runs during exit
        self._finalizer.atexit = False
        # Two groups of one kind use the same NCCL communicator only if their channels are equal. A
        # communicator and a process group always might, since either can be made from the other.
        if isinstance(group, Communicator):
            self.size, self.rank = group.size, group.rank
            self.channel = "communicator", open_handle(group, "register").pointer
        else:
            self.size, self.rank = group.size(), group.rank()
            self.channel = "process group", self.key
        self.names: list[str] = []
        # Random, so that a saved program never meets another process's group under this name.
        self.automatic_name = f"unnamed_{secrets.token_hex(6)}"
        self.name_and_size = self.automatic_name, self.size

    def open(self, caller: str) -> Any:
        group = self.group()
        if group is None:
            raise ClosedError(f"{caller}: the group no longer exists; keep a reference to it")
        _require_open(caller, group)
        return group

    def bind(self, name: str) -> None:
        group = self.open("register")
        if isinstance(group, Communicator):
            handle = open_handle(group, "register")
            _native.bind_communicator(name, self.key, handle, self.group, self.open)
        else:
            _native.bind_process_group(name, self.key, self.size, self.rank, self.open)
        if name not in self.names:
            self.names.append(name)
        by_name[name] = by_id[self._id] = by_key[self.key] = self

    def forget(self) -> None:
        with _lock:
            if by_key.pop(self.key, None) is not None:
                _native.unbind(self.key, self.names)
                del by_id[self._id]
                for name in self.names:
                    del by_name[name]
                    if name == self.automatic_name or name == self.compiled_name:
                        _compiled_sizes.pop(name, None)
                self._finalizer.detach()

    @property
    def compiled_name(self) -> str:
        """Unlike the random name, it is the same in every run, so torch.compile's caches work."""
        return f"compiled_{self.key}"


def _require_open(caller: str, group: Communicator | dist.ProcessGroup) -> None:
    if isinstance(group, Communicator):
        open_handle(group, caller)
    elif groups.was_destroyed(group):
        raise ClosedError(f"{caller}: this process group was destroyed")


def _entry_of(caller: str, group: object) -> Entry:
    """Names the group if it has no name yet."""
    group = groups.real_group(group)
    if is_torch_non_member(group):
        raise ValueError(
            f"{caller}: this rank is not a member of the group; call it on members only"
        )
    if not isinstance(group, Communicator | dist.ProcessGroup):
        raise TypeError(
            f"{caller}: group must be a Communicator, a ProcessGroup or a registered name, not "
            f"{show(group)}; torch's default group is torch.distributed.group.WORLD, and a mesh's "
            "is mesh.get_group(dim)"
        )
    _require_open(caller, group)
    with _lock:
        entry = by_id.get(id(group))
        if entry is None:
            entry = Entry(group)
            entry.bind(entry.automatic_name)
        return entry


def register(group: Communicator | dist.ProcessGroup, name: str) -> str:
    """Gives `group` the name that traced and saved programs use for it, and returns that.

    A name does not keep its group alive, and is free again once the group has closed. A group keeps
    its earlier names. One that has none gets a random one, so that a saved program cannot meet the
    wrong group by chance.

    Dynamo traces again for each new group, unless you pass the ops a name, and register each group
    under it. Running a program raises `Error` if no group has its name, `ClosedError` if that has
    closed, and `ValueError` if it has another size.
    """
    global _holders_edition, _sizes_edition
    if not isinstance(name, str):
        raise TypeError(f"register: name must be a str, not {show(name)}")
    if not name or not name.isprintable():
        raise ValueError(f"register: name={name!r} must be printable, and not empty")
    if isinstance(group, str):
        raise TypeError("register: pass the group first, and then its name")
    with _lock:
        entry, holder = _entry_of("register", group), by_name.get(name)
        if holder is not None and holder is not entry and _has_ended(holder):
            holder.forget()
        entry.bind(name)
        entry.name_and_size = name, entry.size
        if holder is not entry and name in _compiled_sizes:
            _holders_edition = secrets.token_hex(6)
            if _compiled_sizes[name] != entry.size:
                _sizes_edition, _compiled_sizes[name] = _holders_edition, entry.size
    return name


def _has_ended(entry: Entry) -> bool:
    try:
        entry.open("register")
    except ClosedError:
        return True
    except Error:  # it failed, and still has to be aborted
        return False
    return False


def find(caller: str, name: str) -> Any:
    """The open group with this name."""
    entry = by_name.get(name)
    if entry is None:
        raise _native.unknown_name(caller, name)
    return entry.open(caller)


def holder_of(name: str) -> object:
    entry = by_name.get(name)
    return None if entry is None else entry.group()


def explain_closed(caller: str, name: object) -> None:
    """Raises if the name's group has closed. The kernels only know that the name is gone."""
    if isinstance(name, str) and (entry := by_name.get(name)) is not None and _has_ended(entry):
        entry.open(caller)


def look_up(caller: str, group: object) -> tuple[str, int]:
    if not isinstance(group, str):
        return _entry_of(caller, group).name_and_size
    explain_closed(caller, group)
    found = _native.find(group) if group.isprintable() else None
    if found is None:
        raise _native.unknown_name(caller, group)
    return group, found[0]


@compiler.constant_under_dynamo
def _look_up_for_dynamo(caller: str, group: Any, is_id: bool) -> tuple[str, int, str]:
    """Dynamo guards on the identity of this function's arguments. A plain look-up has no guard."""
    if is_dynamo_compiling():
        raise UnsupportedError(compiler.NOT_CONSTANT)
    group = compiler.object_with_id(group) if is_id else group
    name, size = look_up(caller, group)
    with _lock:
        entry = by_name.get(name)
        if entry is not None and name == entry.automatic_name and not torch.compiler.is_exporting():
            entry.bind(name := entry.compiled_name)
        _compiled_sizes[name] = size
    return name, size, _edition(group)


def _edition(group: object) -> str:
    return _sizes_edition if isinstance(group, str) else _holders_edition


def name_and_size(caller: str, group: object) -> tuple[str, int]:
    """To save time, eager code does not check that a known group is open. The kernel does."""
    if is_dynamo_compiling():
        is_id = compiler.CONSTANTS_NEED_IDS and isinstance(group, _OUR_GROUPS)
        name, size, edition = _look_up_for_dynamo(caller, id(group) if is_id else group, is_id)
        if edition != _edition(group):  # reading it installs the guard
            raise Error(f"{caller}: a group was registered while this code was being compiled")
        return name, size
    entry = by_id.get(id(group))
    return look_up(caller, group) if entry is None else entry.name_and_size


@compiler.constant_under_dynamo
def _rank_and_edition(caller: str, name: str) -> tuple[int, str]:
    found = _native.find(name)
    if found is None:
        explain_closed(caller, name)
        raise _native.unknown_name(caller, name)
    return found[1], _holders_edition


def rank_in(caller: str, name: str) -> int:
    rank, edition = _rank_and_edition(caller, name)
    if is_dynamo_compiling() and edition != _holders_edition:  # reading it installs the guard
        raise Error(f"{caller}: a group was registered while this code was being compiled")
    return rank
