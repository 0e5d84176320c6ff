"""Every library as the owner of a handle, with every library as its guest."""

import gc
import itertools
import warnings
from importlib.util import find_spec

import numpy as np
import pytest

import ncclink
from tests.support.arrays import cupy_communicator
from tests.support.processes import GPU_TORCH, on_ranks, on_unkind

LIBRARIES = ("ncclink", "torch", "cupy", "nccl4py")
owners = pytest.mark.parametrize("owner", LIBRARIES)


def create(library, size, rank, uid):
    if library == "ncclink":
        return ncclink.Communicator.create(size, rank, uid)
    if library == "torch":
        import torch.distributed as dist

        return dist.new_group()
    if library == "cupy":
        return cupy_communicator(size, rank, uid)
    import nccl.core

    return nccl.core.Communicator.init(size, rank, nccl.core.UniqueId.from_bytes(uid))


def share(owner, guest):
    comm = ncclink.borrow(owner)
    if guest == "torch":
        return ncclink.torch.as_process_group(comm)
    return comm if guest == "ncclink" else getattr(ncclink, guest).as_communicator(comm)


def all_reduce(library, communicator, x):
    if library == "ncclink":
        communicator.all_reduce(x)
    elif library == "torch":
        communicator.allreduce([x]).wait()
    elif library == "cupy":
        communicator.allReduce(x.data_ptr(), x.data_ptr(), x.numel(), 7, 0, 0)
    else:
        communicator.allreduce(x, x, 0)


def end(library, communicator, action):
    if action == "abort":
        communicator.abort()
    elif library == "torch":
        import torch.distributed as dist

        dist.destroy_process_group(communicator)
    else:
        (communicator.close if library == "ncclink" else communicator.destroy)()


@owners
@on_ranks(2, (GPU_TORCH,))
def test_every_guest_reduces_on_the_owners_handle(comm, arrays, owner):
    import torch.distributed as dist

    dist.init_process_group("nccl")
    guests = LIBRARIES if find_spec("nccl") else LIBRARIES[:-1]  # as the owner, it skips by name
    for guest, owner_goes_first in itertools.product(guests, (False, True)):
        uid = comm.broadcast(arrays.put(np.frombuffer(ncclink.unique_id(), "B")), root=0)
        owned, x = create(owner, 2, comm.rank, arrays.get(uid).tobytes()), arrays.put([1], "f")
        shared = share(owned, guest)
        all_reduce(guest, shared, x)
        if not owner_goes_first:
            end(guest, shared, "destroy")
        all_reduce(owner, owned, x)
        assert arrays.get(x)[0] == 4, guest
        end(owner, owned, "destroy")
        with pytest.raises(ncclink.ClosedError):
            all_reduce(guest, shared, x)
    dist.destroy_process_group()


@owners
@on_unkind()
def test_in_every_order_of_teardown_the_handle_is_freed_at_most_once_and_never_used_again(
    nccl, owner
):
    import torch
    import torch.distributed as dist

    warnings.simplefilter("ignore", ResourceWarning)
    dist.init_process_group("nccl")
    x, actions = torch.empty(1, device="cuda"), ("destroy", "abort", "collect")
    gc.freeze()  # collecting torch's own objects a hundred times would take minutes
    for guest, *chosen in itertools.product(LIBRARIES, actions, actions):
        libraries, plan = (
            {"owner": owner, "guest": guest},
            dict(zip(("owner", "guest"), chosen, strict=True)),
        )
        for order in itertools.permutations(plan):
            objects = {"owner": create(owner, 1, 0, ncclink.unique_id())}
            objects["guest"] = share(objects["owner"], guest)
            made = nccl.calls("Init", "Split")[-1]  # a new torch splits its default group
            address, ended = getattr(made, "child", made.comm), set()
            nccl.clear()
            for role in order:
                if plan[role] == "collect":
                    del objects[role]
                    gc.collect()
                else:
                    end(libraries[role], objects[role], plan[role])
                    ended.add(role)
                if "guest" in objects and ended:
                    with pytest.raises(ncclink.ClosedError):
                        all_reduce(guest, objects["guest"], x)
                elif "guest" in objects:
                    all_reduce(guest, objects["guest"], x)
                if "owner" in objects and "owner" not in ended:
                    all_reduce(owner, objects["owner"], x)
            objects.clear()
            gc.collect()
            freed = [comm for _, comm in nccl.endings()].count(address)
            assert freed == 1 if "owner" in ended else freed <= 1, (guest, plan, order)
    dist.destroy_process_group()
