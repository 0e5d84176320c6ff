"""A module's tensors and state, by name."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._base._adapters import EXTRA_STATE, is_extra_state
from . import _shards
from ._compat import loading, tensors


def _joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def module_tensors(module: object, with_buffers: bool) -> dict[str, Any] | None:
    """By every name that each has."""
    if not isinstance(module, torch.nn.Module):
        return None
    return {
        _joined(prefix, key): tensor
        for prefix, part in module.named_modules(remove_duplicate=False)
        for table in tensors.tensor_tables(part)[: 1 + with_buffers]
        for key, tensor in table.items()
        if tensor is not None
    }


def extra_states(module: object) -> dict[str, Any] | None:
    """The modules that have extra state, by its key."""
    if not isinstance(module, torch.nn.Module):
        return None
    return {
        _joined(prefix, EXTRA_STATE): part
        for prefix, part in module.named_modules(remove_duplicate=False)
        if type(part).get_extra_state is not torch.nn.Module.get_extra_state
    }


def _bare_name(module: Any, key: str) -> str:
    """Some wrappers have taken their own name out of a `state_dict`'s keys, and some have not."""
    kept = []
    for step in key.split("."):
        while module is not None and (inner := tensors.wrapped_name(module)):
            module = tensors.children_of(module)[inner]
            if inner == step:
                break
        else:
            kept.append(step)
            children: Any = () if module is None else tensors.children_of(module)
            module = children[step] if step in children else None  # noqa: SIM401  (none has get)
    return ".".join(kept)


def bare_names(module: torch.nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """For each key, the one that the model would have without its wrappers."""
    if not any(map(tensors.wrapped_name, module.modules())):
        return {key: key for key in keys}
    return {key: _bare_name(module, key) for key in keys}


def _by_bare_name(module: torch.nn.Module, keys: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, bare in bare_names(module, keys).items():
        if found.setdefault(bare, key) != key:
            raise ValueError(
                f"the module has both {found[bare]!r} and {key!r}, which without its wrappers "
                f"would both be called {bare!r}; rename the wrapper's own"
            )
    return found


class ModuleState:
    """A module's `state_dict`, under the bare model's names."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._state = module, module.state_dict(keep_vars=True)
        self._keys = _by_bare_name(module, self._state)
        self.values = {bare: self._state[key] for bare, key in self._keys.items()}
        parameters, buffers, wrapper_has_tensors = set[int](), set[int](), False
        for part in module.modules():
            own_parameters, own_buffers = tensors.tensor_tables(part)
            parameters.update(map(id, own_parameters.values()))
            buffers.update(map(id, own_buffers.values()))
            if (own_parameters or own_buffers) and tensors.wrapped_name(part):
                wrapper_has_tensors = True
        others = {name: id(x) for name, x in self.values.items() if id(x) not in parameters}
        self.buffers = {name for name, identity in others.items() if identity in buffers}
        self._needs_loading = len(others) > len(self.buffers)  # a hook has made copies
        if wrapper_has_tensors:  # its hook may have put one in the place of another
            _by_bare_name(module, module_tensors(module, True) or ())
        if self._needs_loading:
            named = (name for name, _ in module.named_buffers(remove_duplicate=False))
            self.buffers |= self.values.keys() & bare_names(module, named).values()

    def stand_ins(self) -> dict[str, Any]:
        """New tensors, for the values that must not be written in place. Call it before `load`.

        Code that gets the state before torch copies from it may change it, or still need the old
        values. So what it sees must not be the module's own memory.
        """
        module, guarded = self._module, list[str]()
        if self._needs_loading:  # only the copies have been checked
            named = dict(module.named_parameters())
            frozen = {*map(id, loading.frozen_tensors(named.values()))}
            _shards.refuse_frozen(name for name, x in named.items() if id(x) in frozen)
        for prefix, part in module.named_modules(remove_duplicate=False):
            if loading.sees_values_first(part):
                guarded.append(prefix)
            if loading.hooks_after_loading(part):
                self._needs_loading = True
        if loading.is_users(module.load_state_dict):
            guarded.append("")
        if not guarded:
            return {}
        self._needs_loading = True
        starts = tuple(bare_names(module, [_joined(each, "") for each in guarded]).values())
        loaded = {
            name: x
            for name, x in self.values.items()
            if isinstance(x, torch.Tensor) and not is_extra_state(name)
        }
        distinct = {id(x): x for name, x in loaded.items() if name.startswith(starts)}
        new = {identity: torch.empty_like(x) for identity, x in distinct.items()}
        found = {name: new[id(x)] for name, x in loaded.items() if id(x) in new}  # ties stay
        self._state.update({self._keys[name]: x for name, x in found.items()})
        return found

    def load(self, replaced: Mapping[str, Any]) -> None:
        """After `values` and the stand-ins were written. It does what is left, if anything is."""
        if not (replaced or self._needs_loading):
            return
        state = self._state
        for key, x in state.items():
            if isinstance(x, torch.Tensor):
                state[key] = x.detach()  # as in any other state, which a hook may edit in place
        state.update({self._keys[name]: value for name, value in replaced.items()})
        is_inference = any(x.is_inference() for x in self._module.parameters())
        with torch.inference_mode() if is_inference else contextlib.nullcontext():
            self._module.load_state_dict(state)


def after_loading(module: object) -> None:
    """For a module whose tensors were written directly: has it derive from them what it does."""
    if isinstance(module, torch.nn.Module):
        for child in module.children():  # in the order that torch has
            after_loading(child)
        for hook in loading.hooks_after_loading(module):
            hook(module, torch.nn.Module().load_state_dict({}))  # that is: no key was amiss


def module_state(module: object) -> ModuleState | None:
    return ModuleState(module) if isinstance(module, torch.nn.Module) else None
