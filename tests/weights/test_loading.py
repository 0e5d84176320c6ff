"""A worker ends up with what `load_state_dict` would give, in the types that it keeps."""

import collections.abc
import json
import types

import numpy as np
import pytest

from ncclink import refs, weights
from ncclink._transfer import _agreement
from ncclink.weights._planning import Planner
from tests.refs.test_refusals import refused
from tests.support.processes import HOST, on_ranks
from tests.weights.test_sync import sync


def router(dtype, buffer_dtype):
    import torch

    from tests.support.models import Scaled

    model = Scaled(1.01, torch.tensor([1.01])).to(dtype)
    model.register_buffer("bias", torch.tensor([9, 9.01, 9.02], dtype=buffer_dtype))
    model.register_buffer("steps", torch.tensor(1001))
    model.codes = torch.nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn), requires_grad=False)
    return model


def types_follow_the_receiver(comm):
    import torch

    wide, narrow = torch.float32, torch.bfloat16
    source = router(wide, wide)

    def check(got, **types):
        wanted = {name: x.to(types.get(name, x.dtype)) for name, x in source.state_dict().items()}
        if comm.rank:
            torch.testing.assert_close(dict(got), wanted, rtol=0, atol=0)

    check(sync(comm, source, None, dtype=narrow), weight=narrow)
    for kept in ([(narrow, wide)] * 2, [(narrow, narrow), (wide, wide)], [(wide, narrow)] * 2):
        weight, bias = kept[comm.rank - 1]
        into = router(weight, bias)
        with torch.no_grad():
            into.weight.zero_(), into.bias.zero_(), into.steps.zero_(), into.scale.zero_()
        sync(comm, source, into, dtype=narrow)
        check(into.state_dict(), weight=weight, bias=bias)
    with refused(comm, ValueError, "'weight' is bfloat16 of shape (), but into has float16"):
        sync(comm, source, router(torch.float16, wide), dtype=narrow)

    types = {}
    for asked in ({"bias": torch.float16, "codes": wide}, {"weight": narrow, "steps": torch.int64}):
        types.clear(), types.update(asked)
        check(sync(comm, source, None, dtype=types.get), **types)
    got = sync(
        comm,
        {"a": np.ones(1), "n": np.ones(1, int)},
        None,
        rename=str.upper,
        dtype={"A": "float16", "N": np.float32}.get,
    )
    assert comm.rank == 0 or [x.dtype for x in got.values()] == ["e", int]
    with refused(comm, TypeError, "dtype('weight') must return a floating-point type or None"):
        sync(comm, source, None, dtype=lambda name: torch.int8)


def hooks_run_as_in_torch(comm):
    import torch

    from tests.support.models import Quantised

    def derives(model):
        model[0].register_load_state_dict_post_hook(
            lambda layer, _: setattr(layer, "total", layer.weight.sum().item())
        )

    def swaps(model):
        def swap(_model, state, *_):
            state["0.bias"], state["1.bias"] = state["1.bias"], state["0.bias"]

        model.register_load_state_dict_pre_hook(swap)

    def transposes(model):
        def transpose(_layer, state, prefix, *_):
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T

        model[1].register_state_dict_post_hook(transpose)
        model[1].register_load_state_dict_pre_hook(transpose)

    class Averages(torch.nn.Linear):
        def _load_from_state_dict(self, state, prefix, *others):
            state[f"{prefix}bias"] = (state[f"{prefix}bias"] + self.bias) / 2
            super()._load_from_state_dict(state, prefix, *others)

    class Counts(torch.nn.Sequential):
        def load_state_dict(self, state):
            self[0].total = (state["0.bias"] - self[0].bias).sum().item()
            return super().load_state_dict(state)

    def hides_a_subclass(model):
        def show(layer, state, prefix, _):
            state[f"{prefix}bias"] = layer.bias.as_subclass(torch.Tensor) * layer.bias.scale

        def quantise(layer, state, prefix, *_):
            layer.bias.scale = state[f"{prefix}bias"].abs().max().item()
            state[f"{prefix}bias"] = state[f"{prefix}bias"] / layer.bias.scale

        del model[0].bias
        model[0].register_buffer("bias", Quantised.of(torch.ones(2), 2.0))
        model[0].register_state_dict_post_hook(show)
        model[0].register_load_state_dict_pre_hook(quantise)

    def ties(model):
        model[1].weight = model[0].weight
        transposes(model)
        model[1]._state_dict_hooks.clear()

    def made(seed, change=id):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[0].total = None
        change(model)
        return model

    changes = [derives, swaps, transposes, hides_a_subclass, ties]
    changes += [lambda model: setattr(model[1], "__class__", Averages)]
    changes += [lambda model: setattr(model, "__class__", Counts)]
    for change in changes:
        into, judge = made(9, change), made(9, change)
        addresses = [x.data_ptr() for x in into.parameters()]
        for seed in range(2):
            source = made(seed, ties if change is ties else id)
            sync(comm, source, into)
            judge.load_state_dict(source.state_dict())
            if comm.rank:
                torch.testing.assert_close(into.state_dict(), judge.state_dict(), rtol=0, atol=0)
                assert into[0].total == judge[0].total
        assert addresses == [x.data_ptr() for x in into.parameters()]

    source = made(0)
    with torch.inference_mode():
        into = made(9, derives)
    sync(comm, source, into)
    assert comm.rank == 0 or into[0].total == source[0].weight.sum().item()
    into, named = made(9, derives), refs.share(comm, refs.of_module(source))
    for value in (1, 2):
        torch.nn.init.constant_(source[0].weight, value)
        refs.fetch(comm, named, into)
        assert into[0].total == 4 * value
    order, nested = [], torch.nn.Sequential(made(9), made(9))
    for part in nested.modules():
        part.register_load_state_dict_post_hook(lambda part, _: order.append(part))
    nested.load_state_dict(nested.state_dict())
    torchs, order = order, []
    refs.fetch(comm, refs.share(comm, refs.of_module(nested)), nested)
    assert comm.rank == 0 or order == torchs
    into[1].register_load_state_dict_post_hook(lambda *_: float("a bad hook"))
    with refused(comm, ValueError, "partly written", "a bad hook"):
        sync(comm, source, into)


def what_is_more_than_its_bytes_is_refused(comm):
    import torch

    from tests.support.models import Quantised, with_a_bias_of_its_own

    class Marked(torch.nn.Parameter):
        pass

    class Scaled(np.ndarray):
        __slots__ = ("scale",)

    (slotted := np.ones(2, "f").view(Scaled)).scale = 2
    nibbles = torch.zeros(4, dtype=torch.uint8).view(torch.uint4)[::2]
    for odd, plain, text in [
        (Quantised.of(torch.ones(2), 2.0), torch.ones(2), "is a Quantised with state of its own"),
        (slotted, torch.ones(2), "is a Scaled with state of its own (scale)"),
        (nibbles, torch.ones(2, dtype=torch.uint8), "has the type torch.uint4"),
    ]:
        sync(comm, {"w": plain}, {"w": plain})
        for source in ({"w": odd}, iter([("w", odd)])):
            with refused(comm, TypeError, f"source['w'] {text}"):
                sync(comm, source, {"w": plain})
        with refused(comm, TypeError, f"into['w'] {text}"):
            sync(comm, {"w": plain}, {"w": odd})
        with refused(comm, TypeError, f"refs[0] {text}"):
            refs.fetch(comm, refs.share(comm, refs.Ref(odd)))
        with refused(comm, TypeError, f"into[0] {text}"):
            refs.fetch(comm, refs.share(comm, refs.Ref(plain)), odd)
    marked = Marked(torch.full((2,), float(comm.rank)))
    marked.loader, marked._is_hf_initialized = print, True
    sync(comm, {"w": marked}, {"w": marked})
    assert marked.tolist() == [0, 0]
    ref = refs.share(comm, refs.Ref(marked))
    refs.fetch(comm, ref, marked)
    marked.scale = 2  # which a fetch that repeats the last must notice
    with refused(comm, TypeError, "is a Marked with state of its own (scale)"):
        refs.fetch(comm, ref, marked)

    layer, compiled = torch.nn.Linear(2, 2), torch.nn.Module()
    compiled._orig_mod, compiled.bias = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(2))
    for wrapper in (compiled, with_a_bias_of_its_own(torch.nn.Linear(2, 2))):
        for ends in ((wrapper, layer), (layer, wrapper)):
            with refused(comm, ValueError, "would both be called 'bias'"):
                sync(comm, *ends)
    with refused(comm, ValueError, "two tensors that refs would call 'bias'"):
        refs.fetch(comm, refs.share(comm, refs.of_module(layer)), compiled)


@on_ranks(3, (HOST,))
def test_a_module_gets_what_torch_would_load_or_is_refused(comm):
    """The parts share their processes, which are slow to start."""
    types_follow_the_receiver(comm)
    hooks_run_as_in_torch(comm)
    what_is_more_than_its_bytes_is_refused(comm)


@on_ranks(2, (HOST,))
def test_a_model_that_inductor_has_frozen_is_refused(comm):
    import torch

    model, other = torch.nn.Linear(2, 2).eval(), torch.nn.Linear(2, 2)
    sync(comm, model, model)
    if comm.rank:
        import torch._inductor.config

        # This freezes the graph as usual, and then spares the test Inductor's C++ compiler.
        def backend(graph, inputs):
            from torch._inductor.compile_fx import compile_fx

            def run_as_it_is(frozen, *_, **__):
                return torch._functorch.aot_autograd.make_boxed_func(frozen.forward)

            return compile_fx(graph, inputs, inner_compile=run_as_it_is)

        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            torch.compile(model, backend=backend)(torch.ones(1, 2))
    for into in (model, model.state_dict()):
        with refused(comm, ValueError, "into['weight'] is frozen", "nothing has changed"):
            sync(comm, other, into)
    with refused(comm, ValueError, "into['weight'] is frozen"):
        refs.fetch(comm, refs.share(comm, refs.of_module(other)), model)
    sync(comm, model, other)
    assert comm.rank == 0 or torch.equal(other.weight, model.weight)


@on_ranks(3, (HOST,))
def test_a_worker_takes_only_its_own_names_if_it_says_so(comm):
    source = {"a": np.full(4, 1.0), "b": np.full(1 << 20, 2.0), "c._extra_state": {"step": 1}}
    name = "?ab"[comm.rank]

    def take(into, form=dict, **options):
        moved = [0]
        if comm.rank == 0:
            return weights.send(comm, form(source.items()))
        weights.receive(comm, into, progress=lambda done, _: moved.append(done), **options)
        return moved[-1]

    for form in (iter, dict):
        into = {name: np.zeros_like(source.get(name))}
        moved = take(into, form, partial=True)
        assert comm.rank == 0 or (moved == into[name].nbytes and (into[name] == comm.rank).all())
    with refused(comm, ValueError, "the source has 'b', but into does not; pass partial=True"):
        take(into)
    with refused(comm, ValueError, "into has 'd', but no source does"):
        take(into | {"d": np.zeros(1)}, partial=True)
    with refused(comm, TypeError, "so pass into"):
        list(weights.receive(comm, partial=True)) if comm.rank else take(None)
    assert take({}, partial=True) in (None, 0)


@on_ranks(2, (HOST,))
def test_a_lazy_mapping_may_reuse_its_memory(comm):
    memory = np.zeros(4)

    class Lazy(collections.abc.Mapping):
        def __iter__(self):
            return iter("abc")

        def __len__(self):
            return 3

        def __getitem__(self, name):
            memory[:] = ord(name)
            return memory[: 4 if name == "a" else 2]

    class LazyDict(dict):
        __getitem__ = Lazy.__getitem__

    for source in (Lazy(), Lazy().items(), LazyDict.fromkeys("abc")):
        for rename in (None, str.lower):
            got = sync(comm, source, None, rename=rename)
            assert comm.rank == 0 or [set(x) for x in got.values()] == [{97}, {98}, {99}]
        got = sync(comm, source, None, rename={"a": "a"}.get)  # those left out use the memory too
        assert comm.rank == 0 or got["a"].tolist() == [97] * 4
    chained = collections.ChainMap({"late": np.ones(3)}, {"a": np.ones(1 << 20)})
    with refused(comm, ValueError, "nothing has changed"):  # it is still agreed as a whole
        sync(comm, chained, {"a": np.zeros(1 << 20), "late": np.zeros(2)})


@on_ranks(2, (HOST,))
def test_a_rank_that_runs_out_of_memory_while_they_agree_tells_the_others(comm):
    def out_of_memory(*_, **__):
        raise MemoryError

    def fetch(size):
        refs.fetch(comm, refs.share(comm, refs.Ref({"size": size})))

    def send(size):
        sync(comm, {"a": np.ones(size)}, {"a": np.zeros(size)})

    def mistaken(size):
        sync(comm, {"a": np.ones(size)}, {"b": np.zeros(size)})

    # A copy, since other threads use the module too.
    own = _agreement.json = types.SimpleNamespace(dumps=json.dumps, loads=json.loads)
    cases = [(own, "dumps", 0, send), (own, "loads", 1, send), (own, "dumps", 0, fetch)]
    cases += [(Planner, "add", 1, send), (Planner, "add", 0, mistaken)]
    for size, (owner, name, rank, call) in enumerate(cases, 1):
        usual, failures = getattr(owner, name), iter([out_of_memory] * (comm.rank == rank))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, lambda *a, **k: next(failures, usual)(*a, **k))  # noqa: B023
            with pytest.raises((MemoryError, ValueError)) as caught:
                call(size)
        assert comm.rank == rank or f"on rank {rank}: MemoryError" in str(caught.value)
        send(size), fetch(size)
