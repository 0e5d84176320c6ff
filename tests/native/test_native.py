"""The operator library, apart from Python."""

import ctypes
import importlib
import importlib.util
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import ncclink
from ncclink._bindings._locate import HOST_FOLDER
from tests.doubles import SHARED
from tests.ops.cases import cases, check_gradient, inputs
from tests.support.processes import GPU_TORCH, HOST, OLD_HOST, STANDIN, TIMEOUT, on_ranks, on_unkind
from tests.support.timing import in_thread

LIBRARY = Path(ncclink.get_library_dir()) / "libncclink_ops.so"


def bind(library, name, comm):
    chosen = os.environ["NCCLINK_LIBRARY"]
    nccl = None if chosen == "host" else ctypes.CDLL(chosen)._handle
    return library.ncclinkOpsBind(name, *map(ctypes.c_void_p, (comm.unsafe_get_ptr(), nccl)))


def test_the_library_needs_neither_python_nor_torch_to_load():
    needed = subprocess.check_output(["ldd", LIBRARY], text=True)
    symbols = subprocess.check_output(["nm", "-D", LIBRARY], text=True)
    assert "libc.so" in needed and "ncclinkOpsBind" in symbols
    assert not any(word in needed + symbols for word in ("python", " Py", "torch", "c10"))


def test_a_cpp_program_with_no_python_calls_an_op_and_runs_a_package(tmp_path):
    package = str(tmp_path / "model.pt2")

    def build_and_run_from_python(comm):
        import torch

        from ncclink import ops

        class Model(torch.nn.Module):
            def forward(self, x):
                total = ops.all_reduce(2 * x, comm)
                ops.barrier(comm)
                return ops.all_gather(total + x, comm, dim=1)

        ops.register(comm, "tp")
        x = torch.full((2, 3), comm.rank + 1.0)
        if comm.rank == 0:
            program = torch.export.export(Model(), (x,))
            torch._inductor.aoti_compile_and_package(program, package_path=package)
        comm.barrier()
        importlib.import_module("torch._inductor.codecache")  # torch's loader forgets to
        return torch._inductor.aoti_load_package(package)(x).sum().item()

    assert ncclink.testing.run(build_and_run_from_python, 2, 400, host=True) == [90, 90]

    torch = Path(importlib.util.find_spec("torch").origin).parent
    includes = [torch / "include", SHARED, ncclink.get_include()]
    folders = [torch / "lib", HOST_FOLDER, LIBRARY.parent]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", *(f"-I{each}" for each in includes)]
    source, code = Path(__file__).with_name("no_python.cpp"), tmp_path / "program.o"
    subprocess.run([*compiler, "-c", source, "-o", code], check=True)
    libraries = ["-lncclink_host", "-ltorch_cpu", "-lc10", "-lncclink_ops"]
    for order in (libraries, libraries[::-1]):  # it decides whose constructors run first
        paths = [flag for each in folders for flag in (f"-L{each}", f"-Wl,-rpath,{each}")]
        subprocess.run([*compiler, code, *paths, *order, "-o", tmp_path / "program"], check=True)
        env = os.environ | {"LD_LIBRARY_PATH": str(torch / "lib")}  # the package needs libtorch.so
        command = [tmp_path / "program", package]
        output = subprocess.check_output(command, env=env, text=True, timeout=TIMEOUT)
        assert sorted(output.splitlines()) == ["package 90"] * 2 + ["sum 3"] * 2


@pytest.mark.parametrize("copy_first", [False, True])
@on_ranks(1, (HOST,), fresh=True)
def test_it_registers_once_however_it_is_loaded(comm, tmp_path, copy_first):
    copies = [shutil.copy(LIBRARY, tmp_path / f"copy{i}.so") for i in range(2)]
    if copy_first:
        early = ctypes.CDLL(copies[0])
        early.ncclinkOpsLastError.restype = ctypes.c_char_p
        assert (
            early.ncclinkOpsRegister() != 0 and b"load torch first" in early.ncclinkOpsLastError()
        )
    import torch

    torch.ops.load_library(copies[1] if copy_first else LIBRARY)
    assert hasattr(torch.ops.ncclink, "all_reduce")
    from ncclink import ops

    ops.register(comm, "python")
    importlib.reload(ops)
    libraries = [ctypes.CDLL(path) for path in (*copies, LIBRARY)]
    for number, library in enumerate(libraries):
        assert library.ncclinkOpsRegister() == 0 == bind(library, b"c%d" % number, comm)
        assert bind(library, b"python", comm) != 0  # all copies share one table
    for name in ("python", "c0", "c1", "c2"):
        x = torch.ones(2, requires_grad=True)
        ops.all_reduce(x, name).sum().backward()
        assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (HOST, OLD_HOST))
def test_a_rank_bound_from_c_works_with_a_python_peer_until_the_close(comm, blocking):
    import torch

    from ncclink import ops

    for end in ("close", "abort"):
        other = comm.split(0, config=ncclink.Config(blocking=blocking))
        assert bind(ctypes.CDLL(LIBRARY), b"c", other) == 0
        group = "c" if comm.rank else other
        for name, case in cases(2).items():
            run = lambda x: case.run(x, group, comm.rank)  # noqa: B023, E731
            check_gradient(run, case.expect, inputs(2), comm.rank, name)
        ops.barrier(group)
        comm.barrier()
        getattr(other, end)()
        with pytest.raises(ncclink.Error, match="no open group has the name 'c'"):
            torch.ops.ncclink.all_reduce(torch.ones(1), "c", 2, "sum")


@on_ranks(2, (STANDIN,))
def test_a_group_bound_from_c_takes_cuda_tensors(comm):
    import torch

    from ncclink import ops

    assert bind(ctypes.CDLL(LIBRARY), b"c", comm) == 0
    x = torch.tensor([comm.rank + 1.0]).to(f"cuda:{comm.device}")
    assert ops.all_gather(x, "c").cpu().tolist() == [1, 2]


@on_ranks(2, (GPU_TORCH,))
def test_a_barrier_on_a_group_bound_from_c_waits_for_its_stream(comm, tmp_path):
    from ncclink import ops

    assert bind(ctypes.CDLL(LIBRARY), b"c", comm) == 0
    ops.barrier("c")
    if comm.rank == 1:
        time.sleep(0.5)
        (tmp_path / "arrived").touch()
    ops.barrier("c")
    assert (tmp_path / "arrived").exists()


@on_unkind()
def test_a_group_bound_from_c_keeps_the_buffers_of_a_call_that_failed_on_its_way(nccl):
    import torch

    from ncclink import ops

    comm, x = nccl.create(blocking=False), torch.empty(4, device="cuda")
    assert bind(ctypes.CDLL(LIBRARY), b"c", comm) == 0
    nccl.peer_absent, before = True, torch.cuda.memory_allocated()
    calling = in_thread(ops.all_reduce, x, "c")
    nccl.await_call("AllReduce")
    nccl.async_error, nccl.peer_absent = 6, False
    assert isinstance(calling.exception(20), ncclink.Error)
    assert torch.cuda.memory_allocated() > before
    comm.abort()
