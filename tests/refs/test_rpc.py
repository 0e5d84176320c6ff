import os

import pytest

import ncclink
from ncclink import refs
from tests.support.processes import HOST, on_ranks


def parameters_of_a_new_layer():
    import torch

    layer = torch.nn.Linear(2, 1)
    torch.nn.init.constant_(layer.weight, 5)
    return list(refs.of_module(layer).values())


def inspect(ref):
    return ref.is_owner(), ref.owner(), ref.to_here().tolist(), ref


def is_own_value(ref):
    return ref.is_owner() and ref.local_value() is ref.to_here()


@on_ranks(3, (HOST,), env={"TP_SOCKET_IFNAME": "lo"})
def test_references_travel_through_rpc(comm):
    import torch
    from torch.distributed import rpc

    early = refs.share(comm, refs.Ref(torch.tensor([7.0])), root=2)  # before RPC starts
    address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
    options = rpc.TensorPipeRpcBackendOptions(init_method=address, _transports=["uv"])
    rpc.init_rpc(f"w{comm.rank}", rank=comm.rank, world_size=3, rpc_backend_options=options)
    if comm.rank == 0:
        own = refs.Ref(value := torch.ones(2))
        *facts, returned = rpc.rpc_sync("w1", inspect, (own,))
        assert facts == [False, 0, [1, 1]] and returned.local_value() is value
        assert own.as_rref().local_value() is value

        weight, bias = rpc.rpc_sync("w1", parameters_of_a_new_layer)
        assert (weight.shape, bias.dtype, weight.owner()) == ((1, 2), torch.float32, 1)
        assert weight.to_here().tolist() == [[5, 5]] and weight.as_rref().owner().name == "w1"
        assert rpc.rpc_sync("w1", is_own_value, (weight,))
        assert rpc.rpc_sync("w2", inspect, (weight,))[:3] == (False, 1, [[5, 5]])
        with pytest.raises(ncclink.Error, match="rank 1"):
            weight.local_value()

        assert early.to_here().item() == early.as_rref().to_here().item() == 7
        assert early.as_rref().owner().name == "w2" and rpc.rpc_sync("w2", is_own_value, (early,))
        del weight, bias, returned
    rpc.shutdown()
    if comm.rank == 0:
        assert own.local_value() is own.to_here() is value
        with pytest.raises(ncclink.UnsupportedError, match="RPC is not initialised"):
            early.to_here()
