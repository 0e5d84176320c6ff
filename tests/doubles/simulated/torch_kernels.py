"""Replaces each of torch's CUDA kernels by its CPU twin, which takes its place on the stream.

On an idle stream the twin runs at once. Otherwise it first runs on zeros, which gives the shapes of
its results, and then again when its turn comes. Like a real kernel, it holds only addresses.
"""

import ctypes
import itertools
import math
import os
import traceback
import warnings
from functools import cache, partial

import torch

# These launch no kernel, so torch's own work on the stand-in. So do all that return a view.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to"),
    *("_local_scalar_dense", "is_pinned", "_pin_memory"),
}
_CYCLES_PER_MICROSECOND = 2000
_MOST_SPANS = 4096  # a tensor in more pieces counts as using the gaps between them too
_CPU = torch.device("cpu")
_cuda = ctypes.CDLL(None)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)
_queued, _numbers = {}, itertools.count(1)


class _Launch(ctypes.Structure):
    """As in `cuda/standin.h`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("spans", ctypes.POINTER(ctypes.c_size_t)),
        ("span_count", ctypes.c_size_t),
        ("run", _Callback),
        ("release", ctypes.c_void_p),
        ("context", ctypes.c_size_t),
        ("chain", ctypes.c_void_p),
        ("is_python", ctypes.c_int),
    )


@_Callback
def _run_queued(number):
    body, is_captured = _queued[number]
    if not is_captured:
        del _queued[number]
    try:
        with torch.inference_mode():  # the one mode in which any tensor can be written
            body()
    except BaseException:
        traceback.print_exc()
        os.abort()


def _stream_of(device):
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))


def _check(error):
    if error:
        raise RuntimeError(f"CUDA error {error}")


def _spans(x, writes):
    if not x.numel():
        return []
    run, axes = 1, sorted((step, n) for step, n in zip(x.stride(), x.shape, strict=True) if step)
    while axes and (axes[0][0] <= run or math.prod(n for _, n in axes) > _MOST_SPANS):
        step, length = axes.pop(0)
        run += step * (length - 1)
    starts = map(sum, itertools.product(*(range(0, step * n, step) for step, n in axes)))
    size = x.element_size()
    address = x.untyped_storage().data_ptr() + x.storage_offset() * size
    return [number for at in starts for number in (address + at * size, run * size, writes)]


def _launch(name, device, read, written, body=None):
    stream, number = _stream_of(device), next(_numbers)
    spans = [n for writes, xs in ((1, written), (0, read)) for x in xs for n in _spans(x, writes)]
    if body is not None:
        _queued[number] = body, _cuda.standin_is_capturing(stream)
    table, run = (ctypes.c_size_t * len(spans))(*spans), _run_queued if body else _Callback()
    launch = _Launch(name.encode(), table, len(spans) // 3, run, None, number, None, True)
    _check(_cuda.standin_launch(stream, ctypes.byref(launch)))


def _like(x, storage):
    y = torch.empty(0, dtype=x.dtype, device=_CPU)
    y.set_(storage, x.storage_offset(), x.shape, x.stride())
    y = y.conj() if x.is_conj() else y
    return torch._neg_view(y) if x.is_neg() else y


def _alias(x):
    """A CPU tensor over the same memory, which it does not keep."""
    theirs = x.untyped_storage()
    if not x.numel():  # which may be an `out`, and so must be able to grow
        return torch.empty(x.shape, dtype=x.dtype, device=_CPU)
    if not theirs.nbytes():
        raise RuntimeError("CUDA error: a kernel was given a tensor whose storage is freed")
    wrap = torch._C._construct_storage_from_data_pointer
    return _like(x, wrap(theirs.data_ptr(), _CPU, theirs.nbytes()))


def _zeros(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_CPU).zero_()


def _map(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(function, v) for v in value)
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    return function(value)


def _tensors(value):
    found = []
    _map(lambda x: isinstance(x, torch.Tensor) and found.append(x), value)
    return found


class _Call:
    """An op's arguments, with a CPU tensor from `convert` in place of each CUDA tensor."""

    def __init__(self, op, arguments, convert):
        self.op, self.convert, self.twins = op, convert, {}
        self.args, self.kwargs = _map(self._down, arguments)

    def _down(self, x):
        if isinstance(x, torch.device):
            return _CPU
        if not isinstance(x, torch.Tensor):
            return None if isinstance(x, torch.Generator) else x
        if id(x) not in self.twins:
            self.twins[id(x)] = self.convert(x) if x.is_cuda else x.clone()
        return self.twins[id(x)]

    def __call__(self):
        return self.op(*self.args, **self.kwargs)


def _run_seeded(call, device):
    """With numbers that follow from the state of the device's generator, as a real kernel's do."""
    theirs, ours = torch.cuda.default_generators[device.index], torch.default_generator
    saved, offset = ours.get_state(), theirs.get_offset()
    theirs.set_offset(offset + 4)
    ours.manual_seed(hash((theirs.initial_seed(), offset)))
    try:
        return call()
    finally:
        ours.set_state(saved)


def _fill(targets, results):
    for target, result in zip(targets, _tensors(results), strict=True):
        if target is not None:
            target.copy_(result)


@cache
def _look_up(name):
    """The op, its parameters' names, those that it writes, and its tags."""
    base, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, base), overload or "default")
    parameters = op._schema.arguments
    changed = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    return op, [p.name for p in parameters], changed, {tag.name for tag in op.tags}


def _twin(name, *args, **kwargs):
    op, parameters, changed, tags = _look_up(name)
    given = [x for x in _tensors((args, kwargs)) if x.is_cuda]
    device = given[0].device if given else torch.empty(0, device=kwargs["device"]).device
    if any(x.device != device for x in given):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
    values = dict(zip(parameters, args, strict=False)) | kwargs
    written = [x for x in _tensors([values.get(each) for each in changed]) if x.is_cuda]
    stream, is_random = _stream_of(device), "nondeterministic_seeded" in tags

    has_no_mask = name.startswith("index.") and all(x.dtype != torch.bool for x in given[1:])
    if tags & {"dynamic_output_shape", "data_dependent_output"} and not has_no_mask:
        _check(_cuda.cudaStreamSynchronize(stream))  # as the real kernel has to
    is_queued = not (is_random or _cuda.standin_is_idle(stream))
    if is_queued:
        try:
            results = (first := _Call(op, (args, kwargs), _zeros))()
        except RuntimeError:  # zeros are no valid input, so it has to see the real one
            is_queued = False
    if not is_queued:
        if _cuda.standin_is_capturing(stream):
            raise NotImplementedError(f"the simulated GPU cannot capture {op}")
        _cuda.standin_catch_up(stream)
        first = _Call(op, (args, kwargs), _alias)
        results = _run_seeded(first, device) if is_random else first()

    for x in written:
        if (twin := first.twins[id(x)]).shape != x.shape:
            x.resize_(twin.shape)
            if not is_queued:
                _alias(x).copy_(twin)
    originals, targets = {id(first.twins[id(x)]): x for x in written}, []

    def up(y):
        if not isinstance(y, torch.Tensor):
            return y
        if (x := originals.get(id(y))) is None:
            written.append(
                x := torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device=device)
            )
        targets.append(None if id(y) in originals else _alias(x))
        return x

    returned = _map(up, results)
    if is_queued:
        call = _Call(op, (args, kwargs), _alias)
        _launch(str(op), device, given, written, lambda: _fill(targets, call()))
    else:
        _fill(targets, results)
        _launch(str(op), device, given, written)
    return returned


def _copy(target, source, non_blocking=False):
    device = (target if target.is_cuda else source).device
    host = next((x for x in (target, source) if not x.is_cuda), None)
    is_direct = host is None or (non_blocking and host.is_pinned())
    to = _alias(target) if target.is_cuda else target.data
    values = _alias(source) if source.is_cuda else source.data if is_direct else source.clone()
    values = values.expand(to.shape) if values.ndim <= to.ndim else values
    crosses = source.is_cuda and source.device != device
    if crosses:
        torch.cuda.current_stream(device).wait_stream(torch.cuda.current_stream(source.device))
    body = partial(to.copy_, values)
    with torch.cuda.device(device):
        if _cuda.standin_is_idle(_stream_of(device)):
            body, _ = None, body()
        uses = ([x] * x.is_cuda for x in (source, target))
        _launch("aten.copy_", device, *uses, body)
        if not is_direct and not (non_blocking and target.is_cuda):
            _check(_cuda.cudaStreamSynchronize(_stream_of(device)))
    if crosses:
        torch.cuda.current_stream(source.device).wait_stream(torch.cuda.current_stream(device))
    return target


def _sleep(cycles):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _check(_cuda.standin_sleep(stream, ctypes.c_long(cycles // _CYCLES_PER_MICROSECOND)))


def install(_torch):
    global _library
    if torch.version.cuda is None:
        return
    _library = torch.library.Library("aten", "IMPL")
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for kernel in (_twin, _copy):
        frames.set_code_exec_strategy(kernel.__code__, skip)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            space, _, full = name.partition("::")
            base, _, overload = full.partition(".")
            if space == "aten" and base not in _KEPT:
                returns = torch._C._get_schema(f"aten::{base}", overload).returns
                if not any(each.alias_info and not each.alias_info.is_write for each in returns):
                    _library.impl(full, partial(_twin, full), "CUDA", allow_override=True)
        _library.impl("copy_", _copy, "CUDA", allow_override=True)
    torch._C._cuda_sleep = _sleep
    # These are libraries of kernels, with no twins.
    torch._C._set_cudnn_enabled(False)
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
