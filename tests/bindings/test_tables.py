"""The tables in `comm/shared`, and the few places that must follow them by hand."""

import re
import typing

import ncclink
from ncclink._bindings._tables import COLLECTIVES, REDUCTIONS, Reduction, not_a_reduction
from tests.doubles import ROOT
from tests.support.processes import HOST, on_ranks


def test_type_checkers_and_errors_name_the_same_reductions():
    assert list(typing.get_args(Reduction)) == REDUCTIONS
    assert set(re.findall(r"'(\w+)'", str(not_a_reduction("reduce", 1)))) == set(REDUCTIONS)


def test_a_transpose_swaps_what_is_read_and_written():
    for each in COLLECTIVES.values():
        other = COLLECTIVES[each.transpose]
        assert (other.has_input, other.has_output) == (each.has_output, each.has_input)
        assert (other.cuts, other.joins) == (each.joins, each.cuts)
        assert {each.root, other.root} in ({None}, {"sends", "receives"})


def test_few_files_name_a_collective():
    suffixes = (".py", ".pyx", ".pxd", ".c", ".h")
    sources = [path for path in (ROOT / "comm").rglob("*") if path.suffix in suffixes]
    naming = [path for path in sources if re.search("(?i)reduce.?scatter", path.read_text())]
    assert 0 < len(naming) <= 12, naming


@on_ranks(2, (HOST,))
def test_calls_and_ops_move_the_same_narrow_types_and_reduce_none_of_them(comm):
    import pytest
    import torch

    for dtype in torch.float8_e8m0fnu, torch.float4_e2m1fn_x2:
        x = torch.tensor([10 + comm.rank, 20], dtype=torch.uint8).view(dtype)
        for gathered in comm.all_gather(x), ncclink.ops.all_gather(x, comm):
            assert gathered.dtype == dtype
            assert gathered.view(torch.uint8).tolist() == [10, 20, 11, 20]
        refusal = f"op='sum' for x of type {str(dtype).removeprefix('torch.')};"
        with pytest.raises(ValueError, match=refusal):
            comm.all_reduce(x)
        with pytest.raises(ValueError, match=refusal):
            ncclink.ops.all_reduce(x, comm)
    unlisted = torch.full((2, 3), comm.rank, dtype=torch.uint8).view(torch.bits8)
    gathered = ncclink.ops.all_gather(unlisted, comm).view(torch.uint8)
    assert gathered.tolist() == [[0] * 3] * 2 + [[1] * 3] * 2
