import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncclink
from ncclink import refs
from ncclink._numpy import dtype_named
from ncclink._transfer._memory import boxes
from tests.support.arrays import cupy_over
from tests.support.processes import GPU, GPU_TORCH, HOST, OLD_HOST, on_ranks
from tests.support.usage import peak_growth

ENGINES = (HOST, *GPU)
BUCKETS = (1, 100, 4096, 8 << 20)


def mixed_state(seed):
    generator = np.random.default_rng(seed)
    shapes = [(), (0,), (3, 0), (1,), (7, 3), (100,), (33, 65)]
    types = [
        np.float32,
        np.int8,
        np.float64,
        dtype_named("bfloat16"),
        np.bool_,
        np.complex64,
        np.int16,
    ]
    return {
        f"{np.dtype(dtype).name} {shape}": np.array(generator.integers(0, 99, shape)).astype(dtype)
        for shape in shapes
        for dtype in types
    } | {"large": generator.random(100_000)}


def assert_equal(arrays, got, wanted):
    assert list(got) == list(wanted)
    for name, value in wanted.items():
        copied = arrays.get(got[name])
        assert (copied.dtype, copied.shape) == (value.dtype, value.shape), name
        assert copied.tobytes() == value.tobytes(), name


@on_ranks(3, (*ENGINES, OLD_HOST))
def test_every_type_and_shape_arrives_new_or_in_place_with_any_bucket(comm, arrays):
    def put(seed):
        return {name: arrays.put(value) for name, value in mixed_state(seed).items()}

    own = put(comm.rank)
    named = refs.share(comm, {name: refs.Ref(x) for name, x in own.items()}, root=1)
    for bucket in BUCKETS[1:]:
        values = refs.fetch(comm, named, bucket_bytes=bucket)
        assert_equal(arrays, values, mixed_state(1))
        assert all(type(values[name]) is type(x) for name, x in own.items())
        assert all((values[name] is x) == (comm.rank == 1) for name, x in own.items())

        into = put(9)  # on the owner too
        values = refs.fetch(comm, named, into=into, bucket_bytes=bucket)
        assert_equal(arrays, into, mixed_state(1))
        assert all(values[name] is x for name, x in into.items())


@on_ranks(4, (HOST, GPU_TORCH), blocking=False)
def test_only_the_ranks_in_to_receive_and_values_may_have_several_owners(comm, arrays):
    own = [arrays.put(np.full(n, comm.rank, "f")) for n in (2, 100_000)]
    listed = [ref for root in (0, 3) for ref in refs.share(comm, [*map(refs.Ref, own)], root)]
    for to in (2, [1, 2], [0], [3, 1, 2], (), range(4)):
        into = [arrays.put(np.full(n, -1, "f")) for n in (2, 100_000) * 2]
        values = refs.fetch(comm, listed, into, to)
        receives = comm.rank in ([to] if to == 2 else to)
        assert (values is not None) == receives
        wanted = [{0}, {0}, {3}, {3}] if receives else [{-1}] * 4
        assert [set(arrays.get(x).tolist()) for x in into] == wanted


@on_ranks(2, (HOST, GPU_TORCH))
def test_strided_arrays_and_host_memory_work_on_either_side(comm, engine):
    import torch

    device = "cuda" if engine == GPU_TORCH else "cpu"  # the stand-in has no kernels to rearrange
    wanted = torch.arange(2 * 3 * 5 * 7.0).view(2, 3, 5, 7) * (1 + 2j)
    forms = [
        lambda x: x.to(device, copy=True),
        lambda x: x.to(device, memory_format=torch.channels_last),
        lambda x: torch.stack([x, x], -1).to(device)[..., 0],
        lambda x: x.conj().resolve_conj().to(device).conj(),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.flip(0).numpy()[::-1],
    ]
    for source in forms:
        ref = refs.share(comm, refs.Ref(source(wanted)))
        for bucket in BUCKETS:
            for target in forms:
                into = target(torch.zeros_like(wanted))
                refs.fetch(comm, ref, into, bucket_bytes=bucket)
                got = torch.from_numpy(into.copy()) if isinstance(into, np.ndarray) else into.cpu()
                assert torch.equal(got, wanted)

    whole = torch.zeros(4, 4, device=device)
    refs.fetch(comm, refs.share(comm, refs.Ref(torch.ones(()).expand(4))), whole[:, 1])
    assert whole.tolist() == [[0, 1, 0, 0]] * 4
    scalar = refs.share(comm, refs.Ref(torch.tensor(1 + 2j).conj()))
    assert refs.fetch(comm, scalar, torch.tensor(0j).conj()).item() == 1 - 2j


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_boxes_cover_exactly_the_range_in_order(shape, data):
    count = math.prod(shape)
    start = data.draw(st.integers(0, count))
    stop = data.draw(st.integers(start, count))
    numbers = np.arange(count).reshape(shape)
    found = [numbers[index].ravel().tolist() for index in boxes(shape, start, stop)]
    assert sum(found, []) == list(range(start, stop)) and len(found) < 2 * len(shape)  # noqa: RUF017


def make_model(seed, device, tied=True):
    import torch

    torch.manual_seed(seed)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(300, 300), torch.nn.Linear(300, 300))
    if tied:
        model[3].weight = model[2].weight
    return model.to(device, memory_format=torch.channels_last)


@on_ranks(2, (HOST, GPU_TORCH))
def test_a_module_gets_the_current_values_and_keeps_its_addresses(comm, engine):
    import torch

    device = "cuda" if engine == GPU_TORCH else "cpu"
    model, reference = make_model(comm.rank, device), make_model(0, device)
    named = refs.share(comm, refs.of_module(model))
    addresses = [(x.data_ptr(), x.stride()) for x in model.state_dict().values()]
    for _ in range(2):
        for each in (reference, model) if comm.rank == 0 else (reference,):
            each[:2](torch.ones(2, 3, 5, 5, device=device))  # changes the buffers
            each[2].weight.data += 1
        refs.fetch(comm, named, into=model)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert addresses == [(x.data_ptr(), x.stride()) for x in model.state_dict().values()]

    values = refs.fetch(comm, named)
    assert values["2.weight"] is values["3.weight"]
    with torch.inference_mode():
        untied = make_model(5, device, tied=False)
    refs.fetch(comm, named, into=untied)
    torch.testing.assert_close(untied.state_dict(), reference.state_dict(), rtol=0, atol=0)

    # Separate references to tied weights, and the classic list of them.
    for own in (
        {name: refs.Ref(x) for name, x in model.state_dict().items()},
        [refs.Ref(parameter) for parameter in model.parameters()],
    ):
        refs.fetch(comm, refs.share(comm, own), into=(other := make_model(6, device)))
        assert torch.equal(other[3].weight, reference[3].weight)

    model.to(torch.bfloat16)  # on both ranks, after the share
    refs.fetch(comm, named, into=(other := make_model(7, device).to(torch.bfloat16)))
    assert torch.equal(other[1].running_mean, reference[1].running_mean.bfloat16())


@on_ranks(2, (HOST,))
def test_backward_notices_that_a_saved_weight_was_overwritten(comm):
    import torch

    layer = torch.nn.Linear(2, 2)
    loss = layer(torch.ones(1, 2, requires_grad=True)).sum()
    refs.fetch(comm, refs.share(comm, refs.of_module(layer)), into=layer)
    if comm.rank == 0:
        loss.backward()
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(2, (HOST,))
def test_one_librarys_arrays_go_into_anothers(comm):
    import torch

    memory = np.zeros((2, 4), "f")
    own = {"torch": torch.arange(4.0), "cupy": cupy_over(np.arange(4, dtype="f"))}
    named = refs.share(comm, {name: refs.Ref(x) for name, x in own.items()})
    refs.fetch(comm, named, into={"torch": cupy_over(memory[0]), "cupy": memory[1]})
    assert memory.tolist() == [[0, 1, 2, 3]] * 2


@on_ranks(2, (HOST, GPU_TORCH))
def test_plain_data_travels_with_its_types(comm):
    data = [None, True, -3, 7**9000, 1.5, math.inf, 1j, "é\ud800", b"\0\xff", (), ["list", [1]]]
    data.append({"a": {1: [b""], (2, 3): None}, "long": "x" * (9 << 20)})
    named = refs.share(comm, {"data": refs.Ref(data), "x": refs.Ref(np.ones(1))})
    data.append("added after the share")
    into = {"x": np.zeros(1), "data": None}
    values = refs.fetch(comm, named, into)
    assert values["data"] == into["data"] == data
    assert list(map(type, values["data"])) == list(map(type, data))
    assert refs.fetch(comm, named, {"x": np.zeros(1)})["data"] == data
    step = refs.share(comm, refs.Ref({"step": 7}))
    assert refs.fetch(comm, step, into={"step": 0}) == {"step": 7}
    refs.fetch(comm, [step], into=(listed := [0]))
    assert listed == [{"step": 7}]


@on_ranks(2, (HOST,))
def test_extra_memory_is_two_buckets_whatever_the_arrays(comm):
    bucket = 4 << 20
    own = [np.ones((4096, 4096), "f").T, np.ones((2, 1 << 22), "f")[:, ::2]]
    own += [np.ones(16 << 10, "f") for _ in range(500)]
    listed = refs.share(comm, [refs.Ref(x) for x in own])
    extra = peak_growth(lambda: refs.fetch(comm, listed, own, bucket_bytes=bucket))
    assert bucket <= extra < 2 * bucket


@on_ranks(2, (HOST,))
def test_a_hundred_thousand_tensors_are_well_within_the_limit(comm):
    block = np.arange(100_000.0) * (comm.rank == 0)
    names = [f"model.layers.{i}.mlp.experts.{i % 256}.down_proj.weight" for i in range(len(block))]
    own = {name: block[i : i + 1] for i, name in enumerate(names)}
    ncclink._transfer._agreement.MOST_BYTES //= 4
    refs.fetch(comm, refs.share(comm, {name: refs.Ref(x) for name, x in own.items()}), own)
    assert block.tolist() == list(range(100_000))
