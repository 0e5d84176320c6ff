"""torch's list-shaped and uneven collectives, made from NCCL's. Each runs inside a group."""

import itertools
from collections.abc import Sequence

import torch

from .._bindings._tables import Reduction
from ._work import Staging

Tensor = torch.Tensor


def one_for_each_rank(caller: str, tensors: Sequence[Tensor], size: int) -> None:
    if len(tensors) != size:
        raise ValueError(
            f"{caller}: the list has {len(tensors)} tensors; pass one for each of the {size} ranks"
        )


def same_size_and_type(caller: str, own: Tensor, listed: Tensor) -> None:
    if (own.numel(), own.dtype) != (listed.numel(), listed.dtype):
        raise ValueError(
            f"{caller}: this rank's entry in the list has {listed.numel()} elements of "
            f"{listed.dtype}, but its own tensor has {own.numel()} of {own.dtype}; make them match"
        )


def all_apart(caller: str, outputs: Sequence[Tensor]) -> None:
    """A group checks the memory that NCCL writes, but results may also arrive by a copy."""
    dense = [each for each in outputs if each.layout == torch.strided and each.numel()]
    # Of a strided tensor, only the first element is compared.
    spans = sorted((t.data_ptr(), t.nbytes if t.is_contiguous() else t.itemsize) for t in dense)
    if any(
        after < start + size for (start, size), (after, _) in itertools.pairwise(spans) if start
    ):
        raise ValueError(f"{caller}: the output tensors overlap; pass separate ones")


def _is_even(tensors: Sequence[Tensor]) -> bool:
    return len({(tensor.numel(), tensor.dtype) for tensor in tensors}) == 1


def all_gather(staging: Staging, outputs: Sequence[Tensor], x: Tensor) -> None:
    comm, source = staging.comm, staging.source(x)
    if _is_even(outputs):
        joined = comm.all_gather(source.view(1, x.numel()))
        staging.copies += zip(outputs, joined, strict=True)
        return
    for root, output in enumerate(outputs):
        target = staging.target(output)
        comm.broadcast(source if root == comm.rank else target, target, root=root)


def reduce_scatter(
    staging: Staging, output: Tensor, inputs: Sequence[Tensor], op: Reduction
) -> None:
    comm, target = staging.comm, staging.target(output)
    if _is_even(inputs):
        joined = output.new_empty(comm.size, output.numel())
        for row, x in zip(joined, inputs, strict=True):
            row.view(x.shape).copy_(x)
        comm.reduce_scatter(joined, target, op=op)
        return
    for root, x in enumerate(inputs):
        comm.reduce(staging.source(x), target if root == comm.rank else None, root=root, op=op)


def transfer(staging: Staging, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
    """Both map a peer to a tensor."""
    for peer, x in sends.items():
        staging.comm.send(staging.source(x), peer)
    for peer, output in receives.items():
        staging.comm.recv(staging.target(output), peer)


def cut(caller: str, name: str, tensor: Tensor, sizes: Sequence[int], size: int) -> list[Tensor]:
    """The parts of `tensor` along axis 0: of the given sizes, or equal if there are none."""
    rows = tensor.shape[0] if tensor.ndim else -1
    lengths = list(sizes) or [rows // size] * size
    if len(lengths) != size or min(lengths) < 0 or sum(lengths) != rows:
        raise ValueError(
            f"{caller}: {name} of shape {tuple(tensor.shape)} cannot be cut along axis 0 into "
            f"{list(sizes) or 'equal parts'} for {size} ranks; pass split sizes that add up to it"
        )
    return list(tensor.detach().split_with_sizes(lengths))
