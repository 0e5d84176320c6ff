"""Saved programs hold names only, and open in every later release."""

import zipfile

import pytest

import ncclink
from tests.doubles import ROOT
from tests.ops.cases import check_gradient, inputs, torch_world
from tests.support.processes import HOST, LOOPBACK, TIMEOUT, on_ranks

DATA = ROOT / "tests" / "data"


def export_and_save(group, folder):
    """This made the programs in tests/data, on torch 2.11. The same program serves every rank."""
    import torch

    from ncclink import ops

    class Model(torch.nn.Module):
        def forward(self, x):
            ops.barrier(group)
            return ops.gather(ops.all_reduce(x.sin(), group), group, 1)

    ops.register(group, "tp")
    program = torch.export.export(Model(), (inputs(2)[0],))
    for name, each in (("exported", program), ("lowered", program.run_decompositions())):
        for node in each.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(each, folder / f"{name}.pt2")


def expect(xs, rank):
    import torch

    return torch.cat([sum(x.sin() for x in xs)] * 2) * rank


def load_and_check(comm, folders):
    import torch

    from ncclink import ops

    paths = [folder / f"{name}.pt2" for folder in folders for name in ("exported", "lowered")]
    modules, x = [torch.export.load(path).module() for path in paths], inputs(2)[comm.rank]

    def all_refuse(kind, text):
        for module in modules:
            with pytest.raises(kind, match=text):
                module(x)

    all_refuse(ncclink.Error, "no open group has the name 'tp'; give one that name with")
    with comm.split(comm.rank) as alone:
        ops.register(alone, "tp")
        all_refuse(ValueError, "made for a group of 2 ranks, but 'tp' has 1")
    all_refuse(ncclink.ClosedError, "the communicator is closed")
    with torch_world() as world:
        ops.register(world, "tp")
        for module in modules:
            check_gradient(module, expect, inputs(2), comm.rank)
    all_refuse(ncclink.ClosedError, "this process group was destroyed")
    ops.register(comm, "tp")
    for module in modules:
        check_gradient(module, expect, inputs(2), comm.rank)


def test_a_fresh_process_runs_a_saved_program_on_its_own_group(tmp_path):
    def save(comm):
        if comm.rank == 0:
            export_and_save(comm, tmp_path)
        return comm.unsafe_get_ptr()

    pointer, _ = ncclink.testing.run(save, 2, TIMEOUT, host=True)
    with zipfile.ZipFile(tmp_path / "exported.pt2") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert b'"tp"' in contents and str(pointer).encode() not in contents
    assert b"Communicator" not in contents
    ncclink.testing.run(
        lambda comm: load_and_check(comm, [tmp_path, DATA]), 2, TIMEOUT, host=True, env=LOOPBACK
    )


@on_ranks(1, (HOST,))
def test_released_schemas_never_change():
    import torch

    from ncclink.ops._dispatch._async_kernels import HALVES
    from ncclink.ops._dispatch._operators import OPERATORS

    released = (DATA / "op_schemas.txt").read_text().splitlines()
    names = [line.removeprefix("ncclink::").partition("(")[0] for line in released]
    assert [str(getattr(torch.ops.ncclink, name).default._schema) for name in names] == released
    assert len(names) == 2 * (len(OPERATORS) + len(HALVES)) + 1  # and `_after`
