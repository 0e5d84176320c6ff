"""A fetch on a busy GPU: each way in which bytes pass through the bucket is in order."""

import time

import pytest

import ncclink
from ncclink import refs
from ncclink._transfer._moving import Transfer
from tests.gpu.libraries import A_MOMENT, A_SECOND, Torch
from tests.support.processes import GPU_TORCH, on_ranks
from tests.support.timing import await_file

FORMS = {  # from a tensor of 2 by n
    "plain": lambda x: x[0],
    "strided": lambda x: x.view(-1)[::2],
    "pinned": lambda x: x[0].cpu().pin_memory(),
    "strided on the host": lambda x: x.cpu().view(-1)[::2],
}


@on_ranks(2, (GPU_TORCH,))
def test_every_form_arrives_behind_late_work_and_before_the_next(comm):
    import torch

    library, sizes = Torch(), [8, 8, 3000, 500, 500, 8, 1 << 17]
    stream = library.new_stream()
    for sent, received in [(a, b) for a in FORMS for b in FORMS if a == b or "plain" in (a, b)]:
        sources, targets = (
            [FORMS[form](torch.zeros(2, size, device="cuda")) for size in sizes]
            for form in (sent, received)
        )
        shared = refs.share(comm, [refs.Ref(x) for x in sources])
        library.synchronize()
        with library.using(stream):
            library.spin(A_MOMENT // 4)
            for number, x in enumerate((*sources, *targets)):
                x.fill_(number)
            refs.fetch(comm, shared, targets, bucket_bytes=1 << 16)  # rank 0 copies to itself
        for x in sources if comm.rank == 0 else ():  # it has waited, so any stream may go on
            x.fill_(-1)
        arrived = [set(x.tolist()) for x in targets]
        assert arrived == [{number} for number in range(len(sizes))], (sent, received)


@on_ranks(1, (GPU_TORCH,))
def test_growing_the_bucket_has_a_deadline_although_freeing_waits_for_the_gpu(arrays):
    from ncclink._calls._channel import DEFAULT_BUCKET, Channel
    from ncclink._communicator import open_handle

    with ncclink.init() as comm, Channel(open_handle(comm, "test"), "test", None, 0.2) as channel:
        channel.reserve(1)
        Torch().spin(2 * A_SECOND)
        with pytest.raises(TimeoutError, match="the device's work"):
            channel.reserve(2 * DEFAULT_BUCKET)


@pytest.mark.parametrize("step", ["all_gather", "broadcast", "receive"])
@on_ranks(2, (GPU_TORCH,))
def test_plain_data_times_out_where_a_copy_to_the_host_would_block(comm, step, tmp_path):
    from ncclink._calls._channel import Channel
    from ncclink._communicator import open_handle

    comm.barrier()
    if comm.rank == 0:
        with Channel(open_handle(comm, "test"), "test", None, 0.2) as channel:
            start = time.monotonic()
            with pytest.raises(TimeoutError):
                if step == "all_gather":
                    channel.all_gather(b"x")
                else:  # NCCL can finish a small send by itself
                    channel.broadcast(bytes(1 << 24), 1 << 24, int(step == "receive"))
            assert time.monotonic() - start < 30
        (tmp_path / "done").touch()
    await_file(tmp_path / "done")
    comm.abort()


@on_ranks(2, (GPU_TORCH,))
def test_a_fetch_of_host_memory_times_out_behind_a_busy_stream(comm):
    import torch

    library, arrays = Torch(), [torch.zeros(8, device="cuda"), torch.zeros(8)]
    shared, stream = refs.share(comm, [refs.Ref(x) for x in arrays]), library.new_stream()
    refs.fetch(comm, shared, arrays)
    with library.using(stream), pytest.raises(TimeoutError):
        library.spin(4 * A_SECOND)
        refs.fetch(comm, shared, arrays, timeout=1)
    assert library.is_busy(stream)
    comm.abort()


@on_ranks(1, (GPU_TORCH,))
def test_an_interrupted_fetch_leaves_no_copy_behind_to_overwrite_the_next_write(comm):
    import torch

    library, (source, into) = Torch(), torch.ones(2, 8, device="cuda")
    shared, stream = refs.share(comm, refs.Ref(source)), library.new_stream()
    refs.fetch(comm, shared, into)
    copy = Transfer._copy

    def interrupted(*arguments):
        copy(*arguments)
        raise KeyboardInterrupt

    Transfer._copy = interrupted
    with library.using(stream):
        library.spin(A_MOMENT)
        with pytest.raises(KeyboardInterrupt):
            refs.fetch(comm, shared, into)
        into.fill_(7)
    library.synchronize()
    assert into.tolist() == [7] * 8
    comm.abort()
