import copy
import gc
import os
import pickle
import threading
import weakref

import numpy as np
import pytest

import ncclink
from ncclink import refs
from tests.support.processes import HOST, on_ranks, python


class Value:
    pass


def test_a_reference_needs_no_communicator_rpc_or_torch():
    python("""
        import sys
        from ncclink import refs
        ref = refs.Ref(value := object())
        assert ref.local_value() is ref.to_here() is value and ref.is_owner()
        assert ref.owner() is None and not hasattr(ref, "shape")
        assert not {"torch", "numpy", "cupy"} & set(sys.modules)
        assert "libnccl" not in open("/proc/self/maps").read()
    """)


def test_without_rpc_a_reference_says_what_is_missing():
    ref = refs.Ref(np.ones((2, 3), np.int8))
    assert (ref.shape, ref.dtype) == ((2, 3), np.int8) and copy.deepcopy([ref])[0] is ref
    with pytest.raises(ncclink.UnsupportedError, match="as_rref: torch RPC is not initialised"):
        ref.as_rref()
    with pytest.raises(TypeError, match="use refs.share"):
        pickle.dumps(ref)
    with pytest.raises(TypeError, match="must be a torch.nn.Module"):
        refs.of_module({})


@on_ranks(2, (HOST,))
def test_a_reference_made_before_any_group_outlives_them_all(rank):
    ref = refs.Ref(value := Value())
    with ncclink.init() as comm:
        shared = refs.share(comm, ref if rank == 1 else None, root=1)
    assert ref.local_value() is value
    assert shared.owner() == 1 and shared.is_owner() == (shared is ref) == (rank == 1)
    if rank == 0:
        with pytest.raises(ncclink.Error, match="the owner of this value is rank 1"):
            shared.local_value()
        with pytest.raises(ncclink.UnsupportedError, match="to_here: torch RPC is not"):
            shared.to_here()


@on_ranks(2, (HOST,))
def test_share_keeps_the_form_and_describes_arrays_without_reading_them(comm):
    import torch

    huge = torch.zeros((), dtype=torch.bfloat16).expand(1 << 20, 1 << 20)
    own = [refs.Ref(huge), refs.Ref(np.ones(3, np.int8)), refs.Ref(lambda: "anything")]
    listed = refs.share(comm, own if comm.rank == 0 else None)
    assert [(r.shape, r.dtype) for r in listed[:2]] == [(huge.shape, huge.dtype), ((3,), np.int8)]
    assert not hasattr(listed[2], "dtype")
    named = refs.share(comm, {"b": own[1], 7: own[0], "a": own[1]})  # the others' are ignored
    assert list(named) == ["b", 7, "a"] and named["a"] is named["b"]
    assert refs.share(comm, []) == [] and refs.share(comm, {}) == {}
    assert all(ref.is_owner() == (comm.rank == 0) for ref in (*listed, *named.values()))


@pytest.mark.parametrize("end", ["release", "release all", "close", "abort", "detach"])
@on_ranks(2, (HOST,))
def test_the_owner_holds_a_shared_value_until_the_end_and_no_longer(comm, end):
    gc.disable()
    child = comm.split(0)
    used = ncclink.borrow(child) if end == "detach" else child
    alive = weakref.ref(value := np.arange(3))
    shared = refs.share(used, refs.Ref(value))
    del value
    if comm.rank == 0:
        del shared
    assert (alive() is not None) == (comm.rank == 0)

    shared = refs.share(used, shared if comm.rank == 1 else None, root=1)  # hands it back
    assert shared.owner() == 0 and refs.fetch(used, shared).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="out of range"):  # nor may a refusal hold it
        refs.fetch(used, shared, to=9)
    if end.startswith("release"):
        refs.release(used, shared if end == "release" else None)
        with pytest.raises(ValueError, match="was released"):
            refs.fetch(used, shared)
    else:
        comm.barrier()
        used.abort() if end == "abort" else used.close()
        refs.release(used, shared)  # which has nothing left to do
    del shared
    assert alive() is None
    child.close()


@pytest.mark.parametrize("alone", [False, True])
@on_ranks(3, (HOST,))
def test_a_value_is_freed_once_no_rank_holds_a_reference(comm, alone):
    gc.disable()
    used, values = comm.split(comm.rank if alone else 0), []

    def share_a_new_one():
        values.append(weakref.ref(value := np.full(2, len(values))))
        return refs.share(used, refs.Ref(value))

    def alive():
        found = [number for number, value in enumerate(values) if value() is not None]
        return comm.broadcast(np.array([*found, -1, -1, -1][:3]), root=0).tolist()

    for step in range(5):
        assert refs.fetch(used, share_a_new_one(), into=np.zeros(2, int))[0] == step
    steady = share_a_new_one()
    assert alive() == [5, -1, -1] and len(ncclink._communicator.kept_by(used, "").refs.entries) == 1
    if not alone:
        kept, into = share_a_new_one(), np.zeros(2, int)
        kept = kept if comm.rank == 2 else None
        for _ in range(2):
            refs.fetch(used, steady, into)
        assert alive() == [5, 6, -1]
        kept = refs.share(used, kept, root=2)
        assert refs.fetch(used, kept)[0] == 6
        refs.fetch(used, steady, into)
        refs.release(used, kept) if comm.rank == 1 else (kept := None)
        refs.fetch(used, steady, into)  # which repeats its plan
        assert alive() == [5, -1, -1]
    used.close()


@on_ranks(2, (HOST,))
def test_threads_can_create_and_share_references_at_once(comm):
    common, got = refs.Ref("common"), []

    def work(number):
        for step in range(20):
            own = [refs.Ref((number, step)), common]
            got.append(refs.share(comm, own if comm.rank == 0 else None))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    everything = refs.share(comm, [ref for pair in got for ref in pair], root=1)
    values = refs.fetch(comm, everything)
    assert sorted(values[::2]) == [(number, step) for number in range(4) for step in range(20)]
    assert values[1::2] == ["common"] * 80


@on_ranks(1, (HOST,))
def test_a_forked_child_owns_its_copy_under_another_identity(comm):
    ref = refs.share(comm, refs.Ref([]))
    uid = ncclink.unique_id()
    child = os.fork()
    try:
        rank = int(child == 0)
        ref.local_value().append(rank)
        with ncclink.Communicator.create(2, rank, uid, timeout=20) as pair:
            values = refs.fetch(pair, [refs.share(pair, ref, root) for root in range(2)])
    finally:
        if child == 0:
            os._exit(0)
    os.waitpid(child, 0)
    assert values == [[0], [1]]


@on_ranks(1, (HOST,))
def test_of_module_covers_buffers_keeps_ties_and_follows_what_is_replaced():
    import torch

    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2, bias=False)
    )
    model[2].weight = model[0].weight
    model.register_buffer("hidden", torch.ones(1), persistent=False)
    named = refs.of_module(model)
    assert set(named) == {*model.state_dict(), "hidden"}
    assert named["0.weight"] is named["2.weight"]
    assert named["0.weight"].local_value() is model[0].weight
    model.hidden = model.hidden + 1
    assert named["hidden"].local_value() is model.hidden
    model[1] = torch.nn.BatchNorm1d(2)
    assert named["1.weight"].local_value() is model[1].weight
    if torch.__version__ < "2.16":  # which has no TorchScript
        scripted = torch.jit.script(model)
        assert refs.of_module(scripted)["1.bias"].local_value() is model[1].bias

    model[2].weight = torch.nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"no longer ties \['0.weight', '2.weight'\]"):
        named["0.weight"].local_value()
    torch.nn.utils.parametrizations.weight_norm(model[1], "bias")
    with pytest.raises(ValueError, match="no longer has '1.bias'"):
        named["1.bias"].local_value()
