"""Sources, destinations and the iterator."""

import contextlib
import os
import signal
import socket

import numpy as np
import pytest

import ncclink
from ncclink import weights
from ncclink.weights._planning import Planner
from tests.refs.test_fetch import assert_equal, mixed_state
from tests.refs.test_refusals import refused
from tests.support.processes import GPU, HOST, on_ranks
from tests.support.usage import peak_growth

LARGE = 1 << 20  # elements, which end a batch


def sync(comm, source, into, **options):
    """Rank 0 sends. Returns what an iterator got."""
    if comm.rank == 0:
        return weights.send(comm, source, **options)
    return dict(weights.receive(comm)) if into is None else weights.receive(comm, into)


@on_ranks(3, (HOST, *GPU))
def test_every_type_arrives_in_place_and_one_at_a_time_from_any_form_of_source(comm, arrays):
    def state(seed):
        return mixed_state(seed) | {"larger": np.full(LARGE, seed), "last": np.full(2, seed)}

    for seed, form in enumerate([dict, list, iter]):
        own = {name: arrays.put(x) for name, x in state(seed if comm.rank == 0 else 9).items()}
        got = sync(comm, form(own.items()), own if comm.rank == 1 else None)
        assert_equal(arrays, got or own, state(seed))


@on_ranks(2, (HOST,))
def test_a_stream_may_reuse_its_memory_and_takes_little_extra_memory(comm):
    def stream():
        memory = np.empty(4 * LARGE, "f")
        for number in range(60):
            (x := memory[: len(memory) if number % 3 == 0 else 1000])[:] = number
            yield f"layer {number}", x

    def run():
        if comm.rank == 0:
            return weights.send(comm, stream(), dtype="float16")
        for name, x in weights.receive(comm):
            assert x.dtype == "e" and x[0] == x[-1] == int(name[6:])
            names.append(name)
            del x
        return None

    names = []
    with refused(comm, ValueError, "both be called 'x'"):
        sync(comm, stream(), None, rename=lambda _: "x")
    with refused(comm, ValueError, "the source has no tensors"):
        sync(comm, stream(), None, rename=lambda name: None)
    extra = peak_growth(run)
    assert len(names) == 60 * comm.rank
    assert extra < (16 + (8 if comm.rank else 16)) << 20


@on_ranks(3, (HOST,))
def test_the_plan_is_kept_until_something_changes(comm):
    plans, add = [], Planner.add
    Planner.add = lambda *arguments: (plans.append(1), add(*arguments))[1]

    def plans_made(names="ab", shape=(2, 3), sender=0, strided=False, **options):
        plans.clear()
        own = {name: np.full(shape, float(ord(name) * (comm.rank == sender))) for name in names}
        if strided:
            own = {name: np.asfortranarray(x) for name, x in own.items()}
        if comm.rank == sender:
            weights.send(comm, own, **options)
        else:
            weights.receive(comm, own)
        assert all((x == ord(name)).all() for name, x in own.items())
        return len(plans)

    assert [plans_made(), plans_made(), plans_made(strided=comm.rank != 1)] == [1, 0, 0]
    assert [plans_made("ac"), plans_made(shape=(3, 2))] == [1, 1]
    assert [plans_made(sender=2), plans_made(sender=2)] == [1, 0]
    with refused(comm, ValueError, "'a' is float32"):
        plans_made(sender=2, dtype=lambda _: np.float32)

    # Each view of a communicator keeps a plan, and the ranks may hold different ones.
    for view, names in ((comm, "ab"), (ncclink.borrow(comm), "ba"), (comm, "ab")):
        into = {name: np.zeros(2) for name in "ab"}
        sync(
            comm if comm.rank else view, {name: np.full(2, ord(name), "d") for name in names}, into
        )
        assert comm.rank == 0 or [x[0] for x in into.values()] == [97, 98]
    for value in (True, 1, 1.0):
        got = sync(comm, {"_extra_state": value}, None)
        assert comm.rank == 0 or repr(got["_extra_state"]) == repr(value)


@on_ranks(3, (HOST,))
def test_a_mistake_on_one_rank_raises_on_all_and_writes_nothing(comm):
    def fails():
        yield "a", np.ones(2)
        raise ValueError("the disk is gone")

    block, square = np.zeros(3), np.zeros((2, 2))
    source = {"a": np.ones(2), "b": np.full(2, 2.0)}
    for kind, text, sent, into, options in [
        (ValueError, "the source has 'b', but into does not", source, {"a": np.zeros(2)}, {}),
        (ValueError, "into has 'b', but no source does", iter([("a", np.ones(2))]), None, {}),
        (ValueError, "into has float64 of shape (3,)", source, {"a": block, "b": np.zeros(2)}, {}),
        (ValueError, "shares memory", source, {"a": block[:2], "b": block[1:]}, {}),
        (ValueError, "but their values differ", source, {"a": square[0], "b": square[0]}, {}),
        (ValueError, "the disk is gone", fails(), None, {}),
        (TypeError, "source must be a module", np.ones(2), None, {}),
        (TypeError, "must give pairs", [np.ones(2)], None, {}),
        (TypeError, "source['a'] must be an array", {"a": 1}, None, {}),
        (TypeError, "a name in source must be a str", {1: np.ones(1)}, None, {}),
        (TypeError, "into must be a module", source, [block], {}),
        (TypeError, "dtype must be a floating-point type", source, None, {"dtype": np.int8}),
        (TypeError, "rename must be a function", source, None, {"rename": {"a": "b"}}),
        (TypeError, "timeout must be seconds", source, None, {"timeout": "1"}),
    ]:
        sound = {"a": np.zeros(2), "b": np.zeros(2)}
        with refused(comm, kind, text, "nothing has changed"):
            sync(comm, sent, into if comm.rank == 2 and into else sound, **options)
        assert not any(x.any() for x in (*sound.values(), block, square))
    with refused(comm, ValueError, "no rank calls receive"):
        weights.send(comm, source)
    with refused(comm, ValueError, "on another sender"):
        weights.send(comm, {"a": np.ones(comm.rank)}) if comm.rank else weights.receive(comm, {})
    with refused(comm, KeyError if comm.rank == 0 else ValueError, "'b'"):
        sync(comm, source, sound, rename={"a": "a"}.__getitem__)

    late = {"a": np.zeros(LARGE), "b": np.zeros(1)}
    with refused(comm, ValueError, "partly written", "'b' is float64 of shape (2,)"):
        sync(comm, iter({"a": np.ones(LARGE), "b": np.ones(2)}.items()), late)
    with refused(comm, ValueError, "partly written", "no screen"):
        sync(comm, late, late, progress=lambda *_: float("no screen"))


@on_ranks(2, (HOST,))
def test_an_unfinished_loop_guards_the_communicator_and_its_end_frees_the_sender(comm):
    source = {name: np.ones(LARGE) for name in "abc"}
    if comm.rank == 0:
        with refused(comm, ValueError, "on rank 1: the loop over the tensors was left"):
            weights.send(comm, source)
        return
    for _ in weights.receive(comm):
        with pytest.raises(ncclink.Error, match="weights.receive is not over"):
            comm.all_reduce(np.ones(1))
        break
    assert comm.all_reduce(np.ones(1)).item() == 2


@on_ranks(3, (HOST,))
def test_tied_destinations_take_one_name_or_equal_values_from_anywhere(comm):
    tied = np.zeros(4)
    for number, (first, second) in enumerate([("ab", ""), ("b", ""), ("a", "b")], 1):
        source = {
            name: np.array([number] * 3 + [np.nan]) for name in (first, second, "")[comm.rank]
        }
        weights.send(comm, source) if comm.rank < 2 else weights.receive(
            comm, {"a": tied, "b": tied}
        )
        assert comm.rank < 2 or tied[0] == number
    with refused(comm, ValueError, "but their values differ"):
        source = {"ab"[comm.rank % 2]: np.full(4, float(comm.rank))}
        weights.send(comm, source) if comm.rank < 2 else weights.receive(
            comm, {"a": tied, "b": tied}
        )


@on_ranks(2, (HOST,))
def test_a_module_gives_its_state_without_its_wrappers_and_nothing_stale_is_used(comm):
    import torch

    from tests.support.models import (
        Scaled,
        model_with_a_layer_called_module,
        wrapped_on_either_rank,
    )

    wanted, x = model_with_a_layer_called_module(0), torch.ones(2)
    for model, bare in wrapped_on_either_rank(comm.rank):
        sync(comm, model, model)
        assert torch.equal(bare(x), wanted(x))
        assert list(sync(comm, model, None) or wanted.state_dict()) == list(wanted.state_dict())

    model = torch.nn.Sequential(Scaled(1, 1))
    for scale in (torch.tensor(2.0), torch.tensor([3.0, 4.0]), 5):
        sync(comm, torch.nn.Sequential(Scaled(3, scale)), model)
        assert comm.rank == 0 or torch.equal(model(x), x * 3 * scale)

    model = model_with_a_layer_called_module(1)
    torch.nn.utils.parametrize.register_parametrization(model.block, "bias", torch.nn.Tanh())
    torch.nn.utils.parametrize.register_parametrization(wanted.block, "bias", torch.nn.Tanh())
    with torch.autocast("cpu"), torch.nn.utils.parametrize.cached():
        model(x)
        sync(comm, wanted, model)
        assert comm.rank == 0 or torch.equal(model(x), wanted(x))


@pytest.mark.parametrize("victim", [0, 2])
@on_ranks(3, (HOST,))
def test_the_others_name_a_rank_that_dies_and_a_restarted_one_joins_again(comm, rank, victim):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = int(comm.broadcast(np.array([free.getsockname()[1]]), root=0)[0])
    comm.barrier()

    def run(value, progress=None):
        state = {name: np.full(LARGE, value * (rank < 2)) for name in "abcd"}
        with ncclink.Communicator.from_address("127.0.0.1", port, 3, rank, timeout=30) as own:
            (weights.send if rank < 2 else weights.receive)(own, state, progress=progress)
        assert all((x == value).all() for x in state.values())

    if rank != victim:
        with pytest.raises(ncclink.StallError, match="(?s)died.*partly written") as caught:
            run(1)
        assert caught.value.missing == (victim,)
    elif (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            run(1, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        os._exit(1)
    else:
        os.waitpid(child, 0)
    comm.barrier()
    run(2)


@on_ranks(2, (HOST,))
def test_a_timeout_of_its_own_names_the_rank_that_never_came(comm):
    other = comm.split(0)
    if comm.rank == 0:
        with pytest.raises(ncclink.StallError, match="(?s)0.5 s.*nothing was written") as caught:
            weights.send(other, {"x": np.ones(1)}, timeout=0.5)
        assert caught.value.missing == (1,)
    comm.barrier()
    other.abort()
