"""A module's tensors and state, by name."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._base._adapters import EXTRA_STATE
from ._compat import tensors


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


class ModuleState:
    """A module's `state_dict`, under the bare model's names."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._state = module, module.state_dict(keep_vars=True)
        self._keys = {bare: key for key, bare in bare_names(module, self._state).items()}
        self.values = {bare: self._state[key] for bare, key in self._keys.items()}
        parameters, buffers = set[int](), set[int]()
        for part in module.modules():
            own_parameters, own_buffers = tensors.tensor_tables(part)
            parameters.update(map(id, own_parameters.values()))
            buffers.update(map(id, own_buffers.values()))
        others = {name: id(x) for name, x in self.values.items() if id(x) not in parameters}
        self.buffers = {name for name, identity in others.items() if identity in buffers}
        self._has_copies = len(others) > len(self.buffers)

    def load(self, replaced: Mapping[str, Any]) -> None:
        """After `values` were written in place: a hook may have made copies for them."""
        if replaced or self._has_copies:
            self._state.update({self._keys[name]: value for name, value in replaced.items()})
            self._module.load_state_dict(self._state)


def module_state(module: object) -> ModuleState | None:
    return ModuleState(module) if isinstance(module, torch.nn.Module) else None
