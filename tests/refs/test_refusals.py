"""A refusal reaches every rank, changes nothing, and leaves the communicator usable."""

import contextlib
import json
import os
import pickle
import signal
import threading

import numpy as np
import pytest

import ncclink
from ncclink import refs
from ncclink._transfer import _agreement, _moving
from tests.support.processes import HOST, on_ranks


@contextlib.contextmanager
def refused(comm, kind, *texts):
    with pytest.raises(kind) as caught:
        yield
    assert [text for text in texts if text not in str(caught.value)] == [], caught.value
    assert comm.all_reduce(np.ones(1)).item() == comm.size


@on_ranks(3, (HOST,))
def test_every_rank_lists_the_differences_and_no_destination_changes(comm):
    named = refs.share(comm, {name: refs.Ref(np.ones(2, "f")) for name in "abcd"})
    into = {name: np.zeros(2, "f") for name in "abcd"}
    if comm.rank == 1:
        into |= {"a": np.zeros((1, 2), "f"), "b": np.zeros(2, "d"), "e": into.pop("c")}
    if comm.rank == 2:
        strided = np.zeros(4, "f")
        into |= {"a": strided[::2], "b": strided[::2], "d": np.broadcast_to(np.zeros(1, "f"), 2)}
    with refused(
        comm,
        ValueError,
        "on rank 1: 'a' is float32 of shape (2,), but into has float32 of shape (1, 2)",
        "on rank 1: 'b' is float32 of shape (2,), but into has float64",
        "on rank 1: refs has 'c', but into does not",
        "on rank 1: into has 'e', but refs does not",
        "on rank 2: into ties 'b' to 'a', but their values are not tied",
        "on rank 2: into['d'] is read-only",
    ):
        refs.fetch(comm, named, into)
    assert not any(x.any() for x in into.values())


@on_ranks(2, (HOST,))
def test_one_ranks_bad_argument_raises_on_both(comm):
    own = {"a": refs.Ref(np.ones(2)), "b": refs.Ref(np.ones(2))}
    named = refs.share(comm, own)
    swapped = {"a": named["b"], "b": named["a"]}
    for kind, text, arguments in [
        (ValueError, "refs has 'b' on rank 0, but not on rank 1", {"refs": {"a": named["a"]}}),
        (ValueError, "refs['a'] is another reference on rank 1", {"refs": swapped}),
        (ValueError, "never shared on this communicator", {"refs": own}),
        (TypeError, "refs must be a Ref, or a list or dict of them, not None", {"refs": None}),
        (TypeError, "refs['a'] must be a Ref", {"refs": {"a": np.ones(2)}}),
        (ValueError, "to is [0, 1] on rank 0, but [1] on rank 1", {"to": 1}),
        (ValueError, "to=2 is out of range", {"to": [2]}),
        (ValueError, "bucket_bytes is 8388608 on rank 0, but 64", {"bucket_bytes": 64}),
        (ValueError, "bucket_bytes=0 is out of range", {"bucket_bytes": 0}),
        (TypeError, "into must be a dict or a module", {"into": [np.ones(2)] * 2}),
        (TypeError, "into['a'] must be an array, not a list", {"into": {"a": [0], "b": [0]}}),
    ]:
        with refused(comm, kind, text):
            refs.fetch(comm, **{"refs": named} | (arguments if comm.rank else {}))
    assert list(refs.fetch(comm, dict(sorted(named.items(), reverse=comm.rank == 1))).values())

    with refused(comm, ValueError, "on rank 0: into['a'] is the value of another reference"):
        refs.fetch(comm, named, {"a": own["b"].local_value(), "b": own["a"].local_value()})
    with refused(comm, TypeError, "on rank 0: refs must be a Ref"):
        refs.share(comm, None)
    with refused(comm, ValueError, "different roots"):
        refs.share(comm, own, root=comm.rank)
    with refused(comm, ValueError, "root=2 is out of range"):
        refs.share(comm, own, root=2 * comm.rank)
    with refused(comm, ValueError, "instead"):
        (refs.fetch if comm.rank else refs.share)(comm, named)
    with comm.split(0) as other, refused(other, ValueError, "let its owner share it"):
        refs.share(other, named, root=1)
    with ncclink.group(), pytest.raises(ncclink.Error, match="move it out"):
        refs.fetch(comm, named)
    with pytest.raises(TypeError, match="comm must be an ncclink.Communicator"):
        refs.share(None, own)


@on_ranks(2, (HOST,))
def test_what_cannot_travel_is_refused_by_name(comm):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group("gloo")
    sharded = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    (loop := []).append(loop)
    for value, text in [
        ({1, 2}, "holds a set"),
        ({"inner": [np.ones(1)]}, "holds a numpy.ndarray"),
        (torch.nn.ReLU(), "holds a torch.nn.modules.activation.ReLU"),
        (loop, "holds data that contains itself"),
        (np.array(["text"]), "has the type <U4"),
        (torch.ones(2).to_sparse(), "has no plain memory"),
        (torch.ones(2, device="meta"), "has no plain memory"),
        (torch.nn.Parameter(sharded), "(DTensor) holds no memory of its own"),
    ]:
        named = refs.share(comm, {"fine": refs.Ref(1), "odd": refs.Ref(value)})
        with refused(comm, TypeError, f"on rank 0: refs['odd'] {text}"):
            refs.fetch(comm, named)
    ref = refs.share(comm, refs.Ref(sharded.full_tensor()))
    with refused(comm, TypeError, "into[0] (DTensor) holds no memory"):
        refs.fetch(comm, ref, sharded)
    with refused(comm, ValueError, "is an expanded view"):
        refs.fetch(comm, ref, torch.zeros(1).expand(4))
    assert refs.fetch(comm, ref).tolist() == [1] * 4
    dist.destroy_process_group()


class Explodes:
    def __reduce__(self):
        return os._exit, (9,)


def impersonate(comm, caller, terms, body, size=None, magic=_agreement._MAGIC, complains=False):
    """One round of the protocol by hand, as rank 0, with any message."""
    digest = _agreement.hashlib.blake2b(repr(terms).encode(), digest_size=16).digest()
    header = _agreement._HEADER.pack(magic, caller, digest, size or len(body), complains, False)
    comm.all_gather(np.frombuffer(header, "B"))
    if body and not size and magic == _agreement._MAGIC:
        comm.broadcast(np.frombuffer(body, "B").copy(), root=0)


@on_ranks(2, (HOST,))
def test_a_malformed_or_oversized_description_is_refused(comm):
    def offer(spec, owner=0, form="one"):
        return json.dumps({"form": form, "names": [[0, "id"]], "values": {"id": [owner, spec, {}]}})

    sound = ["float32", [2], "numpy", True]
    bodies = ["", "{", "[" * 100_000, "null", "[]", '{"form": 1, "names": 2, "values": 3}']
    bodies += [offer(sound, owner=2), offer(sound, form="set"), offer(["object", *sound[1:]])]
    bodies += [offer(["float32", shape, "numpy", True]) for shape in ([-1], [2**30] * 3, "ab")]
    bodies += [offer([*sound[:2], "os", True]), offer(sound[:3])]
    attempts = [{"body": body.encode()} for body in bodies]
    attempts += [{"body": pickle.dumps(Explodes())}, {"body": b"7", "complains": True}]
    attempts += [{"body": b"", "size": 1 << 60}, {"body": b"", "magic": b"nclkref9"}]
    for attempt in attempts:
        if comm.rank == 0:
            impersonate(comm, b"share", 0, **attempt)
            comm.all_reduce(np.ones(1))
        else:
            limit = ["the limit is 134217728"] * ("size" in attempt)
            with refused(comm, ncclink.Error, "the description from rank 0 is malformed", *limit):
                refs.share(comm, None)
    if comm.rank == 0:
        impersonate(comm, b"share", 0, offer(sound).encode())  # so it was the faults that failed
    else:
        assert refs.share(comm, None).shape == (2,)

    with refused(comm, ValueError, "and the limit is 134217728"):
        refs.fetch(comm, refs.share(comm, refs.Ref("x" * (128 << 20))))


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (HOST,))
def test_after_a_peer_dies_in_a_fetch_the_survivor_syncs_with_a_new_one(comm, blocking):
    def join(rank, uid):
        config = ncclink.Config(blocking=blocking)
        return ncclink.Communicator.create(2, rank, uid, config=config, timeout=30)

    def own_refs(value):
        return [refs.Ref(np.full(1 << 18, value)) for _ in range(4)]

    ids = [ncclink.unique_id() for _ in range(2)]
    first, second = refs.fetch(comm, refs.share(comm, refs.Ref(ids), root=1))
    if comm.rank == 0:
        if (child := os.fork()) == 0:
            pair, moves = join(0, first), iter(range(2))
            move = _moving.Transfer._move

            def dies_halfway(*arguments):
                if next(moves, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                move(*arguments)

            _moving.Transfer._move = dies_halfway
            refs.fetch(pair, refs.share(pair, own_refs(1)))
        os.waitpid(child, 0)
        with join(0, second) as pair:
            refs.fetch(pair, refs.share(pair, own_refs(2)))
        return
    into, pair = [np.zeros(1 << 18, int) for _ in range(4)], join(1, first)
    with pytest.raises(ncclink.NcclError, match="has exited or died.* may be partly updated"):
        refs.fetch(pair, refs.share(pair, None), into)
    assert [x[0] for x in into] == [1, 1, 0, 0]
    pair.abort()
    with join(1, second) as pair:
        refs.fetch(pair, refs.share(pair, None), into)
    assert all((x == 2).all() for x in into)


@on_ranks(2, (HOST,))
def test_a_timeout_or_ctrl_c_ends_a_fetch_that_no_peer_joins(comm):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for kind, seconds in [(TimeoutError, 1), (KeyboardInterrupt, 60)]:
        comm.barrier()
        other = comm.split(0, timeout=seconds)
        ref = refs.share(other, refs.Ref(np.ones(1)))
        if comm.rank == 1:
            if kind is KeyboardInterrupt:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(kind, match="may be partly updated"):
                refs.fetch(other, ref)
        comm.barrier()
        other.abort()


@on_ranks(2, (HOST,))
def test_ctrl_c_between_the_rounds_forbids_a_second_try(comm):
    class Interrupts(dict):
        def __iter__(self):
            raise KeyboardInterrupt

    other = comm.split(0)
    named = refs.share(other, {"x": refs.Ref(np.ones(1))})
    with pytest.raises(KeyboardInterrupt if comm.rank else ncclink.NcclError):
        refs.fetch(other, named, Interrupts(x=np.zeros(1)) if comm.rank else None)
    with pytest.raises(ncclink.Error, match="unusable since fetch|failed earlier"):
        refs.fetch(other, named)
    other.abort()
