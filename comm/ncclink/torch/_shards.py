"""Which part of a DTensor this rank holds, and the copies that torch keeps of tensors."""

import bisect
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from .._arrays._kind import Unreadable
from .._arrays._views import View
from .._base._adapters import Box
from ._compat import fsdp, loading, tensors


def is_sharded(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _order_of_cuts(placements: tuple[Any, ...], mesh: tuple[int, ...]) -> list[int]:
    """The mesh's axes that cut the tensor, in the order in which they do.

    That can differ from the mesh's order. FSDP's axis comes first in the mesh, but it cuts the
    parts that tensor parallelism has made.
    """
    order: list[int] = []
    for axis, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        places = []
        if (factor := tensors.earlier_parts(placement)) is not None:
            parts = [mesh[each] if placements[each].dim == placement.dim else 1 for each in order]
            places = [at for at in range(len(order) + 1) if math.prod(parts[:at]) == factor]
        if not places:
            raise Unreadable(
                f"has the placement {placement!r}, which is no plain block of its values; "
                "redistribute it to Shard or Replicate"
            )
        order.insert(places[0], axis)
    return order


@functools.lru_cache(maxsize=1024)
def _box(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], at: tuple[int, ...]
) -> Box:
    box = [(0, length) for length in shape]
    for axis in _order_of_cuts(placements, mesh):
        start, stop = box[placements[axis].dim]
        step = -((start - stop) // mesh[axis])  # as torch.chunk cuts
        first = min(start + at[axis] * step, stop)
        box[placements[axis].dim] = first, min(first + step, stop)
    return tuple(box)


def _refuse_unclear_place(x: Any, at: Any) -> None:
    """Some of torch's functions go by the mesh's order, and others by its groups' order."""
    if tensors.has_own_shard_order(x):
        raise Unreadable(
            "has a shard_order of its own, so its placements do not say where its shards lie; "
            "pass its full_tensor()"
        )
    for axis, placement in enumerate(x.placements):
        if not placement.is_replicate() and x.device_mesh.get_local_rank(axis) != at[axis]:
            raise Unreadable(
                "is on a mesh whose ranks are in another order than its process group's, so torch "
                "has two answers to where its shards lie; list the mesh's ranks in rising order"
            )


def shard_of(x: Any) -> tuple[torch.Tensor, tuple[int, ...], Box | None]:
    """The local tensor, the whole shape, and the local box, which is None outside the mesh."""
    mesh, shape = x.device_mesh, tuple(x.shape)
    with torch.no_grad():
        local = x.to_local()
    if hasattr(local, "wait"):  # the result of a redistribution that is still on its way
        local = local.wait()
    if (at := mesh.get_coordinate()) is None:
        return local, shape, None
    _refuse_unclear_place(x, at)
    box = _box(shape, tuple(x.placements), tuple(mesh.shape), tuple(at))
    lengths = tuple(stop - start for start, stop in box)
    if lengths != local.shape and (local.numel() or 0 not in lengths):
        raise Unreadable(
            f"has a local tensor of shape {tuple(local.shape)}, but the placements "
            f"{x.placements} give this rank {lengths} of {shape}; cut it as torch.chunk does"
        )
    return local, shape, box


def _start_of(view: View) -> int:
    """An empty shard has no address, but its storage does, and all ranks must reshard alike."""
    is_tensor = view.kind.library == "torch"
    return int(view.array.untyped_storage().data_ptr() if is_tensor else view.pointer)


def refuse_frozen(names: Iterable[object]) -> None:
    for name in names:
        raise ValueError(
            f"into[{name!r}] is frozen in a graph that Inductor has compiled, which would keep its "
            "old values; compile the model without freezing"
        )


def outdated_copies(names: Collection[Any], written: list[View]) -> list[Callable[[], None]]:
    """Functions that make FSDP drop the full parameters that it has gathered from these shards.

    Writing into such a full parameter is refused, since FSDP would discard the new values. So is
    writing into a tensor that Inductor has frozen.
    """
    if frozen := loading.frozen_tensors(view.array for view in written):
        # Inductor's own constants can have an opaque layout, and no storage.
        storages = {x.untyped_storage().data_ptr() for x in frozen if x.layout == torch.strided}
        pairs = zip(names, written, strict=True)
        refuse_frozen(name for name, view in pairs if view.size and _start_of(view) in storages)
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    gathered = fsdp.gathered_parameters()
    starts = sorted(map(_start_of, written if gathered else ()))

    def is_written(x: Any) -> bool:
        with torch.no_grad():
            storage = (x.to_local() if is_sharded(x) else x).untyped_storage()
        first, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        return bisect.bisect_left(starts, first) < bisect.bisect_left(starts, end)

    if any(is_written(copy) and not is_written(shard) for _, shard, copy in gathered):
        raise ValueError(
            "into has a parameter that FSDP has gathered, so the update would be lost when it "
            "reshards; pass the module, or its state_dict(), to weights.receive"
        )
    return list({module.reshard for module, shard, _ in gathered if is_written(shard)})
