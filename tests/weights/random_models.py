"""A random model goes from four trainers to two workers. It arrives as torch says, or is refused.

The judges are torch's: `full_tensor()` for what the trainers hold, and `load_state_dict` for what a
worker makes of it. The ranks agree on a case by drawing from generators with the same seed.
"""

import random

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import init_device_mesh as new_mesh

from ncclink import weights
from tests.support.models import Quantised, with_a_bias_of_its_own

LAYERS = "abcdef"
FAULTS = ("replica", "mesh", "order", "subclass", "wrapper")


def moved_bytes(call, *arguments, **options):
    reports = [(0, 0)]
    call(*arguments, **options, progress=lambda *each: reports.append(each))
    assert reports == sorted(reports) and reports[-1][1] in (reports[-1][0], None)
    return reports[-1][0]


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone()


class Layer(torch.nn.Module):
    def __init__(self, x, is_buffer):
        super().__init__()
        if is_buffer:
            self.register_buffer("bias", x)
        else:
            self.bias = torch.nn.Parameter(x, requires_grad=x.is_floating_point())
        self.derived = torch.zeros(())


def _derive(layer, _keys):
    layer.derived = layer.bias.detach() * 3


def _add_the_old_value(layer, state, prefix, *_):
    state[f"{prefix}bias"] = state[f"{prefix}bias"] + layer.bias.detach()


def _negate_in_place(_layer, state, prefix, *_):
    state[f"{prefix}bias"].neg_()


HOOKS = [
    lambda layer: None,
    lambda layer: layer.register_load_state_dict_post_hook(_derive),
    lambda layer: layer.register_load_state_dict_pre_hook(_add_the_old_value),
    lambda layer: layer.register_load_state_dict_pre_hook(_negate_in_place),
]


class Cases:
    def __init__(self, comm, sends):
        self.comm, self.sends = comm, sends
        shapes = [(2, 2), (4,), (1, 4)] if sends else [(1, 2), (2,)]
        self.meshes = [new_mesh("cpu", shape) for shape in shapes]
        self.reversed = DeviceMesh("cpu", [3, 2, 1, 0] if sends else [1, 0])

    def placed(self, x, own):
        mesh, choices = own.choice(self.meshes), [Replicate(), *map(Shard, range(x.ndim))]
        placements = [own.choice(choices) for _ in range(mesh.ndim)]
        if own.random() < 0.15:
            return x.clone()
        return distribute_tensor(x.clone(), mesh, placements, src_data_rank=None)

    def spoiled(self, x, fault, shared):
        """`x` is whole, and has elements."""
        if fault == "replica":
            x = x.clone()
            place, rank = shared.randrange(x.numel()), shared.randrange(4)
            x.view(-1)[place] += self.comm.rank == rank
            return x
        if fault == "mesh":
            return distribute_tensor(x, self.reversed, [Shard(0)], src_data_rank=None)
        if fault == "order":
            x = distribute_tensor(x, self.meshes[0], [Shard(0), Shard(0)], src_data_rank=None)
            (entry,) = x._spec.shard_order
            x._spec.shard_order = (entry._replace(mesh_dims=(1, 0)),)
            return x
        return Quantised.of(x, 2.0) if fault == "subclass" else x

    def check(self, seed):
        """Returns the fault that the case had, or None."""
        comm, sends = self.comm, self.sends
        shared, own = random.Random(seed), random.Random(2 * seed + sends + 1000)
        torch.manual_seed(seed)
        # Every third case has a fault. They take turns, on the trainers and then on the workers.
        turn, place = divmod(seed // 3, len(FAULTS))
        fault = None if seed % 3 else FAULTS[place]
        is_spoiled = fault and sends == (fault == "replica" or turn % 2 == 0)
        form = "module" if fault else shared.choice(["module", "module", "dict", "stream"])
        way, is_partial = shared.choice(["none", "one type", "by name"]), shared.random() < 0.3
        held, plain, types = {}, {}, {}
        for name in LAYERS:
            shape = [shared.choice([0, 1, 2, 3, 5, 8, 9]) for _ in range(shared.randrange(4))]
            shape = [701, 1103] if shared.random() < 0.05 else shape
            shape = [8, 3] if fault and name == "a" else shape
            x = torch.randn(shape) if name != "f" else torch.randint(99, shape)
            is_narrow = way != "none" and name != "f" and shared.random() < 0.7
            types[f"{name}.bias"] = torch.bfloat16 if is_narrow else x.dtype
            is_buffer = name != "a" and shared.random() < 0.3
            if not sends and is_partial and name != "a" and own.random() < 0.5:
                continue
            x = x if sends else torch.ones(shape, dtype=types[f"{name}.bias"])
            held[name], plain[name] = Layer(self.placed(x, own), is_buffer), Layer(x, is_buffer)
            hook = HOOKS[0] if sends else own.choice(HOOKS)
            hook(held[name]), hook(plain[name])
        if is_spoiled:
            held["a"] = Layer(
                self.spoiled(plain["a"].bias.detach(), fault, shared), fault == "order"
            )
        model, judge = torch.nn.ModuleDict(held), torch.nn.ModuleDict(plain)
        given = model
        if is_spoiled and fault == "wrapper":
            given["a"] = with_a_bias_of_its_own(given["a"])
        elif sends and form != "module":
            given = model.state_dict() if form == "dict" else iter(model.state_dict().items())

        def sync():
            if not sends:
                return -moved_bytes(weights.receive, comm, given, partial=is_partial)
            dtype = {"none": None, "one type": torch.bfloat16, "by name": types.get}[way]
            return moved_bytes(weights.send, comm, given, dtype=dtype)

        if fault:
            with pytest.raises((TypeError, ValueError), match=r"(?s)nothing has changed.*a\.bias"):
                sync()
            locals_ = (getattr(x, "to_local", lambda x=x: x)() for x in model.state_dict().values())
            assert sends or all((x == 1).all() for x in locals_), seed
            return fault

        moved = sync()
        assert comm.all_reduce(torch.tensor([moved])).item() == 0, seed
        sent = {name: whole(x) for name, x in model.state_dict().items()} if sends else None
        sent = weights_of_the_first_rank(comm, sent)
        if not sends:
            state = model.state_dict()
            assert -moved == sum(
                getattr(x, "to_local", lambda x=x: x)().nbytes for x in state.values()
            )
            judge.load_state_dict({name: sent[name].to(types[name]) for name in state})
            for name, layer in model.items():
                assert torch.equal(whole(layer.bias), judge[name].bias), (seed, name)
                assert torch.equal(whole(layer.derived), judge[name].derived), (seed, name)
        return None


def weights_of_the_first_rank(comm, state):
    """By plain broadcasts, so that the judge relies on nothing that it judges."""
    found = {}
    for layer in LAYERS:
        x, header = state and state[f"{layer}.bias"], torch.full((4,), -1)
        if state:
            header[: x.ndim] = torch.tensor(x.shape, dtype=torch.int64)
        shape = [length for length in comm.broadcast(header, root=0).tolist() if length >= 0]
        if not state:
            x = torch.empty(shape, dtype=torch.int64 if layer == "f" else torch.float32)
        found[f"{layer}.bias"] = comm.broadcast(x.contiguous(), root=0)
    return found
