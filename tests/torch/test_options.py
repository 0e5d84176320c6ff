"""The bytes that NCCL receives when torch is given our config."""

import gc

import pytest

import ncclink
from ncclink import Config
from tests.support.layouts import C_NAMES, LAYOUTS, SAMPLES, decode
from tests.support.processes import on_unkind


@on_unkind(23207)
def test_every_field_of_torchs_struct_reaches_nccl_from_every_kind_of_group(nccl):
    import torch
    import torch.distributed as dist

    major, minor, patch = torch.cuda.nccl.version()[:3]
    built_for = major * 10000 + minor * 100 + patch
    offsets = [layout for layout in LAYOUTS if layout["version"] <= built_for][-1]["offsets"]
    fields = {name: value for name, value in SAMPLES.items() if C_NAMES[name] in offsets}
    fields["blocking"] = True  # torch waits for a nonblocking child without the polls that we need

    def options(**changes):
        made = ncclink.torch.as_options(Config(**fields | changes))
        gc.collect()  # the config is gone, and its strings must not be
        assert isinstance(made, dist.ProcessGroupNCCL.Options)
        return made

    def check_received(**changes):
        read, expected = dict(offsets), fields | changes
        if torch.__version__.startswith("2.15."):  # which puts its own name for the group there
            del read["commName"], expected["comm_name"]
        assert decode(nccl.calls("Init", "Split")[-1].config, read) == expected
        assert len(expected) >= 14

    dist.init_process_group("nccl", pg_options=options(), device_id=torch.device("cuda", 0))
    check_received()
    dist.new_group(pg_options=options(max_ctas=20, comm_name="new"))
    check_received(max_ctas=20, comm_name="new")
    dist.split_group(split_ranks=[[0]], pg_options=options(max_ctas=21, comm_name="split"))
    check_received(max_ctas=21, comm_name="split")
    dist.destroy_process_group()


@on_unkind(23207)
def test_a_field_that_torchs_struct_lacks_is_refused():
    import torch

    if torch.cuda.nccl.version() < (2, 32, 3):
        with pytest.raises(ncclink.UnsupportedError, match="nvls_host_mode needs .* 2.32.3"):
            ncclink.torch.as_options(Config(nvls_host_mode=1))
    else:  # it has every field that we know
        assert Config.view(ncclink.torch.as_options(Config(nvls_host_mode=1))).nvls_host_mode == 1
    with pytest.raises(ValueError, match="min_ctas=2 is above max_ctas=1"):
        ncclink.torch.as_options(Config(min_ctas=2, max_ctas=1))


@on_unkind()
def test_pg_options_configure_our_own_backend(nccl):
    import torch.distributed as dist

    config = Config(max_ctas=6, comm_name="ours")
    options = ncclink.torch.as_options(config)
    dist.init_process_group("ncclink", pg_options=config)
    dist.new_group(pg_options=options)
    dist.new_group(pg_options=options.config)
    assert [decode(call.config) for call in nccl.calls("Init")] == [config.to_dict()] * 3
    dist.destroy_process_group()
    assert [name for name, _ in nccl.endings()] == ["Destroy"] * 3
