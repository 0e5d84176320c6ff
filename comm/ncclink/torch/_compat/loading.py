"""What a module does when its state is loaded, and what Inductor has done with its tensors."""

import gc
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch

from . import needed_for

_HOOKS = "updating a module"
# What torch and transformers note on a tensor, which says nothing about its values.
_BOOKKEEPING = re.compile(
    r"persistent|_is_(param|buffer|frozen_param|hf_initialized)|_(has_)?(dynamo|fsdp)_.*"
)


def is_bookkeeping(attribute: str) -> bool:
    return _BOOKKEEPING.fullmatch(attribute) is not None


def is_users(function: Any) -> bool:
    """torch's own hooks rename keys, or tell FSDP to reshard, and never change a value."""
    return str(getattr(function, "__module__", "")).partition(".")[0] != "torch"


@needed_for(_HOOKS)
def sees_values_first(module: Any) -> bool:
    """Whether the user's code gets a state before this module, or its children, copy from it."""
    if is_users(module._load_from_state_dict):
        return True
    hooks = module._load_state_dict_pre_hooks
    return bool(hooks) and any(is_users(getattr(each, "hook", each)) for each in hooks.values())


@needed_for(_HOOKS)
def hooks_after_loading(module: Any) -> list[Any]:
    """The user's."""
    return list(filter(is_users, module._load_state_dict_post_hooks.values()))


def with_its_own_conversions(model: Any) -> Any:
    """transformers notes how it converted the last file that a model loaded, and undoes that to
    give a checkpoint. If the file was an adapter, this returns a shallow copy without the note, for
    which transformers goes by the model's type.
    """
    noted = getattr(model, "_weight_conversions", None) or ()
    if not any("base_model" in pattern for each in noted for pattern in each.source_patterns):
        return model
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), _weight_conversions=None)
    return twin


def frozen_tensors(known: Iterable[Any]) -> list[Any]:
    """Those whose values Inductor has built into a graph, as its option `freezing` has it do.

    It only marks the tensor object, and a `state_dict` has other objects for the same memory. So
    this looks through all objects, but only in a process that has frozen something. It also looks
    at `known`, since `gc.freeze` hides objects.
    """
    if "torch._inductor.freezing" not in sys.modules:
        return []
    plain = {torch.Tensor, torch.nn.Parameter}
    found = [*known, *(x for x in gc.get_objects() if type(x) in plain)]
    return [x for x in found if getattr(x, "_is_frozen_param", False)]
