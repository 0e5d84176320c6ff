"""Moves a model's weights from a trainer's ranks to workers, or to vLLM and SGLang servers.

Every rank raises before anything is written if names, shapes or types do not match, or for one of
these:

- a tensor subclass with state of its own, unless a `state_dict` hook gives plain tensors for it;
- a DTensor that is `Partial`, has a `shard_order` of its own, or lies on a mesh whose ranks are out
  of order;
- a wrapper's own tensor with the name of one in its model;
- different values for two names that the worker ties;
- a destination that Inductor has frozen, or that FSDP2 has gathered, as `parameters()` gives after
  a forward pass.

Three mistakes are found only once the model is partly written: one in a generator, an error in a
load hook, and unequal values for a tie that come from different ranks. An error from your own code
is raised as it is on its rank.

A rank needs two buckets of 8 MiB, and keeps one for the next call, on a GPU for the life of the
process. Comparing replicas takes three more for a moment. The iterator also needs its largest
tensor, and so does a tie whose names arrive apart. If your own code sees a state before torch loads
it, in a pre-hook or an overridden method, that module's tensors arrive in a second copy. A rank's
names and shapes, with its plain data, are limited to 128 MiB.
"""

from ._calls import receive, send
from ._engines._sglang import SGLang
from ._engines._vllm import VLLM

__all__ = ["VLLM", "SGLang", "receive", "send"]
