"""The copies that FSDP2 keeps of its shards, from a forward pass until it reshards."""

from typing import Any

from . import needed_for


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


@needed_for("updating tensors in a process that uses FSDP")
def gathered_parameters() -> list[tuple[Any, Any, Any]]:
    """For each in this process: the module that reshards it, its shard, and the copy in use."""
    from torch.distributed import _composable_state, fsdp

    found = []
    for module in list(_composable_state._module_state_mapping):
        if isinstance(module, fsdp.FSDPModule):
            for group in _groups_of(module._get_fsdp_state()):
                for each in () if group.is_sharded else group.fsdp_params:
                    place = each._module_info
                    copy = getattr(place.module, place.param_name)
                    found.append((module, each.sharded_param, copy))
    return found
