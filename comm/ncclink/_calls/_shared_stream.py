"""`ncclink.stream`: one current stream for torch and CuPy."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._base._adapters import hooks_for, hooks_if_imported, hooks_of
from .._base._arguments import show
from .._base._errors import Error
from .._bindings import _cuda
from ._group import is_inside_group

_LIBRARIES = ("torch", "cupy")


def _describe(stream: object) -> tuple[int, int]:
    """Its address, and its device, which is -1 for some of CuPy's."""
    names = hooks_for(stream).stream_attributes(stream)
    if names is None:
        raise TypeError(
            f"ncclink.stream: s must be a torch or CuPy CUDA stream, not {show(stream)}; wrap an "
            "address in torch.cuda.ExternalStream"
        )
    return getattr(stream, names[0]), getattr(stream, names[1])


def _current_streams(device: int) -> dict[str, object]:
    found = {name: hooks_if_imported(name).stream_in_use(device) for name in _LIBRARIES}
    return {name: stream for name, stream in found.items() if stream is not None}


def chosen_stream(device: int) -> int:
    """For work that has no array to go by: a current stream other than the default, or that one."""
    addresses = (_describe(stream)[0] for stream in _current_streams(device).values())
    return next(filter(None, addresses), 0)


@contextlib.contextmanager
def stream(s: Any = None) -> Iterator[Any]:
    """A context manager in which `s` is the current stream of both torch and CuPy.

    `s` is a stream of either, and by default torch's current one. It applies to each of the two
    that has been imported, and makes the stream's device current as well. On entry `s` waits for
    the streams that it replaces, and on exit they wait for it. The host never waits. Without a GPU
    it does nothing.

    Enter it outside any `group`. torch takes its streams to last for ever, so a CuPy stream that
    you pass is never destroyed. Create it once, and not at every step.
    """
    if is_inside_group():
        raise Error(
            "ncclink.stream: the calls of a group only start at its end, after this block has "
            "ended; put the `with ncclink.group()` block inside this one"
        )
    device = -1 if s is None else _describe(s)[1]
    replaced = {}
    if _cuda.device_count():
        device = device if device >= 0 else _cuda.current_device()
        replaced = _current_streams(device)
    if not replaced:
        yield s
        return
    s = next(iter(replaced.values())) if s is None else s
    gpu, address = _cuda.open_device(device), _describe(s)[0]
    assert gpu is not None
    others = {_describe(each)[0] for each in replaced.values()} - {address}
    # A capture cannot be ordered with a stream outside it, so only the captured ones count then.
    if any(map(_cuda.is_capturing, (address, *others))):
        others = set(filter(_cuda.is_capturing, others))
    with contextlib.ExitStack() as stack:
        for other in others:
            gpu.order(other, address)
            stack.callback(gpu.order, address, other)
        for library in replaced:
            stack.enter_context(hooks_of(library).using_stream(s, address, device))
        yield s
