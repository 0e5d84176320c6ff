"""Collectives as torch operators: they have gradients, and compile, export and checkpoint.

An op runs on the current stream. Unless it is given sizes, its result has the same shape on every
rank. Sizes are a list or a tensor, and may contain 0. A tensor's are read on the host, which waits
for the GPU. The operator itself takes the group's name and size: `torch.ops.ncclink.all_reduce(x,
ops.box(comm), comm.size, "sum")`.

**Derivatives.** An op's backward is its mirror image. The pairs are `broadcast` and `reduce`,
`all_gather` and `reduce_scatter`, `gather` and `scatter`, and `send` and `recv`; the rest mirror
themselves. Of the reductions, only `sum` and `avg` have a gradient. An op's backward runs only if
the loss uses its result, and it leads to a gradient that was asked for. A tangent goes through the
op in a call of its own, so give an input one on all ranks or on none. Under `vmap`, `jacfwd` and
`jacrev` an op makes one call for the whole batch, and under `is_grads_batched` one for each member.

**Threads.** To keep backward in order, a GPU op that records a gradient calls
`torch.autograd.set_multithreading_enabled(False)` for its thread, so that backward runs there. If
work on several threads makes backward reach a compiled graph or a custom op before a later op, it
raises `Error` before it issues anything. The order is not checked under compiled autograd, nor for
ops inside an `autograd.Function`, so use one thread for those.

**Tracing.** While `make_fx` traces real tensors, the ops return NaN, or 0 for integers, and under
`draft_export` their results have no values. `torch.fx.symbolic_trace` records them too. They are
refused in `torch.jit.trace`, `torch.cond`, traced loops and nested compile regions, and on a torch
where ncclink cannot be sure to keep their order. These limits come from torch:

- Compiled code gives zeros, and not None, to an input that only its unused outputs need. An op that
  made this input in another graph then runs a backward that eager code skips. Compile on all ranks
  or on none, or detach that input.
- Compiled autograd runs the backward of unused outputs too, and can fail on one if it is enabled
  only after the forward pass. Use every output in the loss.
- `run_decompositions()` drops `no_grad`, so backward can communicate more. Use `detach()`.
- torch cannot load a `no_grad` or `autocast` block with no result, such as a lone `send`. Move the
  op out.
- `activation_memory_budget=0` is refused, so use 0.001. Before torch 2.14, any budget under 1 fails
  in a graph without a matrix product.
- Inductor keeps the ops out of its CUDA graphs. Capture a communicator's own calls instead.
- Under Dynamo, AOTInductor or `inference_mode`, our errors keep their message but not their type.
"""

from .._base._errors import missing_package as _missing_package

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise _missing_package("ops", "PyTorch", "it with `pip install torch`") from _error

from ._boxing import box, unbox
from ._checkpoint import checkpoint_context
from ._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    copy_to,
    gather,
    recv,
    reduce,
    reduce_from,
    reduce_scatter,
    scatter,
    send,
    sendrecv,
)
from ._custom import custom_op
from ._dispatch._group_names import register
from ._pending import wait
from ._registration import complete_operators as _complete_operators

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "box",
    "broadcast",
    "checkpoint_context",
    "copy_to",
    "custom_op",
    "gather",
    "recv",
    "reduce",
    "reduce_from",
    "reduce_scatter",
    "register",
    "scatter",
    "send",
    "sendrecv",
    "unbox",
    "wait",
]

_complete_operators()
