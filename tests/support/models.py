"""Small torch models with the traits that trip a weight sync."""

import collections

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel


class Scaled(torch.nn.Module):
    """It keeps its scale as extra state, as FP8 layers do."""

    def __init__(self, weight, scale):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(torch.tensor(float(weight))), scale

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state

    def forward(self, x):
        return x * self.weight * self.scale


def model_with_a_layer_called_module(seed):
    torch.manual_seed(seed)
    layers = {"block": torch.nn.Linear(2, 2), "module": torch.nn.Linear(2, 2)}
    return torch.nn.Sequential(collections.OrderedDict(layers))


def _checkpointed(model, _group):
    model.block = checkpoint_wrapper(model.block)
    return model


_WRAPPERS = [
    lambda model, _group: torch.compile(model, backend="eager"),
    lambda model, group: DistributedDataParallel(model, process_group=group),
    _checkpointed,
    lambda model, group: _WRAPPERS[0](_WRAPPERS[1](_checkpointed(model, group), group), group),
]


def wrapped_on_either_rank(rank):
    """This rank's model and its bare form, with each wrapper on each of two ranks in turn."""
    torch.distributed.init_process_group("gloo")
    alone = [torch.distributed.new_group([each]) for each in range(2)][rank]
    for wrap in _WRAPPERS:
        for wrapped in range(2):
            bare = model_with_a_layer_called_module(rank)
            yield wrap(bare, alone) if rank == wrapped else bare, bare
    torch.distributed.destroy_process_group()


class Quantised(torch.Tensor):
    """Its bytes are codes, and its scale is an attribute."""

    @classmethod
    def of(cls, codes, scale):
        x = codes.as_subclass(cls)
        x.scale = scale
        return x

    def detach(self):  # which `Parameter` calls
        return self.of(super().detach(), self.scale)


def with_a_bias_of_its_own(model):
    wrapper = checkpoint_wrapper(model)
    wrapper._buffers["bias"] = torch.ones(2)  # `register_buffer` would see the model's
    return wrapper
