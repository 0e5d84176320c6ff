"""The simulated GPU finds races, accepts every kind of order, and is asynchronous."""

import ctypes
import re
import time

import pytest

import ncclink
from tests.doubles.control import Cuda
from tests.gpu.libraries import A_SECOND, Torch
from tests.support.processes import SIMULATED_TORCH, on_ranks
from tests.support.timing import await_file, in_thread

# Each has the two uses that the report must name. `side` has just written `x`.
RACES = {
    "y = x + 1": ("aten.add", "aten.fill_"),
    "x.cpu()": ("aten.copy_", "aten.fill_"),
    "time.sleep(0.1); side.query(); x.zero_()": ("aten.zero_", "aten.fill_"),
    "comm.all_reduce(x[7:])": ("NCCL's AllReduce", "aten.fill_"),
    "import cupy; cupy.asarray(x).__iadd__(1)": ("CuPy's cupy_add", "aten.fill_"),
    "del x; torch.zeros(8, device='cuda')": ("aten.zero_", "aten.fill_"),
    "side.synchronize(); comm.all_reduce(x, out, stream=side); x.zero_()": ("aten.zero_", "NCCL's"),
}


@pytest.mark.parametrize("program", RACES)
def test_a_race_fails_the_test_and_names_both_uses(program, capfd):
    @on_ranks(1, [SIMULATED_TORCH])
    def race(comm):
        import torch

        names = {"torch": torch, "time": time, "comm": comm, "side": torch.cuda.Stream()}
        names |= {name: torch.empty(8, device="cuda") for name in ("x", "out")}
        with torch.cuda.stream(names["side"]):
            names["x"].fill_(1)
        exec(program, names)

    with pytest.raises(ncclink.Error, match="SIGABRT"):
        race(engine=SIMULATED_TORCH)
    later, earlier = RACES[program]
    assert re.search(f"a race: {later}.* not ordered after {earlier}", capfd.readouterr().err)


@on_ranks(1, [SIMULATED_TORCH])
def test_every_kind_of_order_is_accepted():
    import cupy
    import torch

    def polled():
        event = side.record_event()
        while not event.query():
            pass

    x, side = torch.zeros(4, 2, device="cuda"), torch.cuda.Stream()
    blocking = torch.cuda.ExternalStream((kept := cupy.cuda.Stream()).ptr)
    for stream, order in [
        (side, lambda: torch.cuda.current_stream().wait_stream(side)),
        (side, side.synchronize),
        (side, torch.cuda.synchronize),
        (side, polled),
        (side, lambda: cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(1))),
        (blocking, lambda: kept),  # the default stream waits for such a stream by itself
    ]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(A_SECOND // 50), x.add_(1)
        order()
        x.add_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x[:, 0].neg_()
    assert x[:, 1].tolist() == [12] * 4  # the other column has other bytes


@on_ranks(2, [SIMULATED_TORCH])
def test_a_call_and_the_kernels_behind_it_return_before_the_peer_has_come(comm, tmp_path):
    import torch

    x, Cuda().queue_length = torch.ones(4, device="cuda"), 8
    if comm.rank == 1:
        await_file(tmp_path / "queued")
    y = comm.all_reduce(x) @ x
    if comm.rank == 0:
        filling = in_thread(lambda: [x.add_(1) for _ in range(8)])
        freeing = in_thread(
            lambda: Cuda().library.cudaFree(ctypes.c_void_p(Cuda().array().pointer))
        )
        time.sleep(0.3)
        assert Torch().is_busy(torch.cuda.default_stream())
        assert not filling.done() and not freeing.done()
        (tmp_path / "queued").touch()
        assert filling.result(60)[0].tolist() == [10] * 4 and freeing.result(60) == 0
    assert y.item() == 16


@on_ranks(1, [SIMULATED_TORCH])
def test_a_capture_runs_nothing_and_refuses_what_cuda_does():
    import cupy

    x, stream, other = cupy.zeros(2, "f"), Torch().new_stream(), cupy.cuda.Stream(non_blocking=True)
    stream = cupy.cuda.ExternalStream(stream.cuda_stream)

    def capture(mistake):
        with stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            x[...] += 1
            try:
                mistake()
            finally:
                graph = stream.end_capture()
        return graph

    def unjoined():
        other.wait_event(stream.record())
        with other:
            x.fill(0)

    x += 1
    graph = capture(lambda: None)
    assert x.tolist() == [1, 1]
    graph.launch(stream), graph.launch(stream), stream.synchronize()
    assert x.tolist() == [3, 3]
    for mistake in (stream.synchronize, lambda: cupy.cuda.runtime.malloc(1), unjoined):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            capture(mistake)
