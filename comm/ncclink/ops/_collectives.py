"""The twelve ops as Python functions. None changes its input, and ranks are those of `group`."""

from torch import Tensor

from .._bindings._tables import Reduction
from ._names import Group, name_and_size
from ._operators import OPS, call
from ._rules import plain_int


def all_reduce(x: Tensor, group: Group, op: Reduction = "sum") -> Tensor:
    """Reduces `x` over all ranks."""
    name, size = name_and_size("all_reduce", group)
    return call(OPS.all_reduce, x, name, size, op)


def broadcast(x: Tensor, group: Group, root: int = 0) -> Tensor:
    """The root's `x`. Off the root, `x` gives only shape, type and device."""
    name, size = name_and_size("broadcast", group)
    return call(OPS.broadcast, x, name, size, plain_int("broadcast", "root", root))


def reduce(x: Tensor, group: Group, root: int = 0, op: Reduction = "sum") -> Tensor:
    """Reduces `x` onto the root. The others get zeros."""
    name, size = name_and_size("reduce", group)
    return call(OPS.reduce, x, name, size, plain_int("reduce", "root", root), op)


def all_gather(x: Tensor, group: Group, dim: int = 0) -> Tensor:
    """Joins every rank's `x` along `dim`."""
    name, size = name_and_size("all_gather", group)
    return call(OPS.all_gather, x, name, size, plain_int("all_gather", "dim", dim))


def reduce_scatter(x: Tensor, group: Group, dim: int = 0, op: Reduction = "sum") -> Tensor:
    """Reduces `x`, cuts it along `dim`, and gives each rank its part."""
    name, size = name_and_size("reduce_scatter", group)
    return call(OPS.reduce_scatter, x, name, size, plain_int("reduce_scatter", "dim", dim), op)


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """Cuts `x` along dim 0, sends part i to rank i, and joins the parts that arrive."""
    name, size = name_and_size("all_to_all", group)
    return call(OPS.all_to_all, x, name, size)


def gather(x: Tensor, group: Group, root: int = 0) -> Tensor:
    """Joins every rank's `x` along dim 0 on the root. The others get zeros of that shape."""
    name, size = name_and_size("gather", group)
    return call(OPS.gather, x, name, size, plain_int("gather", "root", root))


def scatter(x: Tensor, group: Group, root: int = 0) -> Tensor:
    """This rank's part of the root's `x`, cut along dim 0. Every `x` has the root's shape."""
    name, size = name_and_size("scatter", group)
    return call(OPS.scatter, x, name, size, plain_int("scatter", "root", root))


def barrier(group: Group) -> None:
    """Blocks the host until every rank has called it."""
    name, size = name_and_size("barrier", group)
    call(OPS.barrier, name, size)


def send(x: Tensor, group: Group, peer: int) -> Tensor:
    """Sends `x`, and returns a 0-d zero whose backward receives the gradient of `x`."""
    name, size = name_and_size("send", group)
    return call(OPS.send, x, name, size, plain_int("send", "peer", peer))


def recv(like: Tensor, group: Group, peer: int) -> Tensor:
    """Receives a tensor like `like`. If that requires grad, backward sends the gradient back."""
    name, size = name_and_size("recv", group)
    return call(OPS.recv, like, name, size, plain_int("recv", "peer", peer))


def sendrecv(x: Tensor, group: Group, dst: int, src: int) -> Tensor:
    """Sends `x` to `dst`, and at the same time receives a tensor like it from `src`."""
    name, size = name_and_size("sendrecv", group)
    dst, src = plain_int("sendrecv", "dst", dst), plain_int("sendrecv", "src", src)
    return call(OPS.sendrecv, x, name, size, dst, src)
