"""Fetching into modules, and into the same arrays again."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ncclink import refs
from ncclink._arrays._views import View
from ncclink._transfer._memory import overlaps, why_unwritable
from tests.refs.test_refusals import refused
from tests.support.processes import HOST, on_ranks
from tests.support.usage import peak_growth


@on_ranks(2, (HOST,))
def test_wrappers_extra_state_and_cached_casts_do_not_leave_old_values(comm):
    import torch

    from tests.support.models import (
        Scaled,
        model_with_a_layer_called_module,
        wrapped_on_either_rank,
    )

    wanted, x = model_with_a_layer_called_module(0), torch.ones(2)
    for model, bare in wrapped_on_either_rank(comm.rank):
        assert list(refs.of_module(model)) == [name for name, _ in model.named_parameters()]
        with torch.autocast("cpu"):
            bare(x)
            refs.fetch(comm, refs.share(comm, refs.of_module(model)), into=model)
            assert torch.equal(bare(x), wanted(x))

    model = Scaled(1, torch.tensor(1.0)) if comm.rank else Scaled(3, torch.tensor(1.0))
    named = refs.share(comm, refs.of_module(model))
    for scale in (torch.tensor(2.0), torch.tensor(4.0), 5, 6):
        if comm.rank == 0:
            model.scale = scale
        refs.fetch(comm, named, into=model)
        assert torch.equal(model(x), x * 3 * scale)
    with refused(comm, ValueError, "into has the extra state '_extra_state'"):
        refs.fetch(comm, {"weight": named["weight"]}, into=model)

    net = torch.nn.Linear(1, 1)
    named = refs.share(comm, refs.of_module(torch.nn.ModuleDict({"actor": net})))
    net.bias = torch.nn.Parameter(torch.tensor([7.0 + comm.rank]))
    assert refs.fetch(comm, named)["actor.bias"].item() == 7

    packed = torch.tensor([0x12 + comm.rank], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    got = refs.fetch(comm, refs.share(comm, refs.Ref(packed)))
    assert (got.dtype, got.view(torch.uint8).item()) == (packed.dtype, 0x12)


@on_ranks(2, (HOST,))
def test_a_repeated_fetch_notices_each_change(comm):
    own = {"a": np.ones((2, 2)), "b": np.full((2, 2), 2.0)}
    named, w = refs.share(comm, {name: refs.Ref(x) for name, x in own.items()}), np.zeros((2, 2))
    into = {"a": w, "b": np.zeros((2, 2))}

    def fetch_twice():
        for _ in range(2):
            own["a"] += np.eye(2, k=1)
            got = refs.fetch(comm, named, into)
            assert all(got[n] is into[n] and (into[n] == own[n]).all() for n in own)

    for a, b in [(w, into["b"]), (w.T, into["b"]), (into["b"], w)]:
        into = {"a": a, "b": b} if comm.rank else into
        fetch_twice()
    with refused(comm, ValueError, "on rank 1: into['b'] shares memory with into['a']"):
        refs.fetch(comm, named, {"a": w, "b": w.T} if comm.rank else into)
    fetch_twice()
    with refused(comm, ValueError, "on rank 0: into['b'] shares memory with the value of refs"):
        refs.fetch(comm, named, {"a": w, "b": own["a"].T})
    fetch_twice()
    own["b"].shape = (4,)
    with refused(comm, ValueError, "'b' is float64 of shape (4,)"):
        refs.fetch(comm, named, into)
    own["b"].shape = (2, 2)
    fetch_twice()
    if comm.rank == 0:
        refs.release(comm, named["a"])
    with refused(comm, ValueError, "was released"):
        refs.fetch(comm, named, into)


axes = st.lists(st.tuples(st.integers(1, 4), st.integers(-9, 9)), min_size=1, max_size=3)


@given(axes, axes, st.integers(-20, 20))
def test_shared_memory_is_found_exactly(first, second, distance):
    memory = np.arange(400, dtype=np.int16)

    def strided(axes, start):
        shape, steps = zip(*axes, strict=True)
        return np.lib.stride_tricks.as_strided(memory[start:], shape, [2 * step for step in steps])

    a, b = strided(first, 200), strided(second, 200 + distance)
    assert bool(why_unwritable(View(a))) == (len({*a.flat}) < a.size)
    found = list(overlaps({"a": View(a)}, {"b": View(b)}))
    assert found == [("a", "b")] * bool({*a.flat} & {*b.flat})


@on_ranks(2, (HOST,))
def test_a_long_description_is_refused_in_little_extra_memory_and_timeouts_are_the_calls_own(comm):
    def fetch():
        with refused(comm, ValueError, "the limit is 134217728"):
            refs.fetch(comm, ref)

    for value in ([[[0.5] * 1000] * 1000] * 1000, bytes(101 << 20), ["\0" * (1 << 20)] * 22):
        ref = refs.share(comm, refs.Ref(value))
        assert peak_growth(fetch) < 8 << 20
    for call in (refs.share, refs.fetch):
        other = comm.split(0)
        ref = refs.share(other, refs.Ref(1), timeout=60)
        if comm.rank == 0:
            with pytest.raises(TimeoutError, match=" 0.2 s"):
                call(other, ref, timeout=0.2)
        comm.barrier()
        other.abort()
