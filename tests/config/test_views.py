"""Views of the real libraries' configs."""

import gc
import struct

import pytest

import ncclink
from ncclink import Config
from tests.support.layouts import SAMPLES, decode, struct_bytes
from tests.support.processes import on_unkind


@on_unkind()
def test_torch_configs_are_viewed_live_and_create_communicators(nccl):
    from torch.distributed import ProcessGroupNCCL

    theirs = ProcessGroupNCCL.NCCLConfig()
    view = Config.view(theirs)
    exposed = [name for name in dir(theirs) if name[0] != "_" and name != "unsafe_get_ptr"]
    assert len(exposed) >= 10
    for name in exposed:
        setattr(view, name, SAMPLES[name])
        assert getattr(theirs, name) == SAMPLES[name]
    theirs.max_ctas = 17
    view.net_name = None  # torch's own setter crashes on this
    assert (view.max_ctas, theirs.net_name) == (17, None)
    if ProcessGroupNCCL.get_build_nccl_version() < (2, 32, 3):
        with pytest.raises(ncclink.UnsupportedError, match="nvls_host_mode"):
            view.nvls_host_mode = 1

    options = ProcessGroupNCCL.Options()
    Config.view(options).shrink_share = True  # a field that torch does not expose
    options.config.max_ctas = 5
    for _ in range(2):
        ncclink.Communicator.create(1, 0, ncclink.unique_id(), config=options).close()
        assert decode(nccl.calls("Init")[-1].config) == {"max_ctas": 5, "shrink_share": 1}

    view = Config.view(options)
    del options
    gc.collect()
    churn = [ProcessGroupNCCL.Options() for _ in range(100)]
    assert view.max_ctas == 5 and churn[0].config.max_ctas != 5


@on_unkind()
def test_cupy_configs_are_viewed_live_and_made_from_ours(nccl):
    import cupy.cuda.nccl as cupy_nccl

    if not hasattr(cupy_nccl, "NcclConfig"):
        with pytest.raises(ncclink.UnsupportedError, match="needs CuPy 14"):
            ncclink.cupy.as_config(Config())
        return
    theirs = cupy_nccl.NcclConfig(split_share=1)
    view = Config.view(theirs)
    assert view == Config(split_share=True)
    view.split_share = False
    assert theirs.split_share == 0
    size, _, version = struct.unpack_from("QII", struct_bytes(view.unsafe_get_ptr()))
    assert version == cupy_nccl.get_build_version() and size < 120

    fields = {"min_ctas": 2, "max_ctas": 8, "cga_cluster_size": 1, "net_name": "Socket"}
    made = ncclink.cupy.as_config(Config(**fields))
    gc.collect()
    cupy_nccl.NcclCommunicator(1, ncclink.unique_id(), 0, made).destroy()
    assert decode(nccl.calls("Init")[-1].config[:44]) == fields == Config.view(made).to_dict()
    with pytest.raises(ncclink.UnsupportedError, match="max_p2p_peers needs .* 2.30.3"):
        ncclink.cupy.as_config(Config(max_p2p_peers=2))
    with pytest.raises(ValueError, match="min_ctas=2 is above max_ctas=1"):
        ncclink.cupy.as_config(Config(min_ctas=2, max_ctas=1))


@on_unkind()
def test_nccl4py_spells_and_places_all_fields_as_we_do():
    import nccl.bindings.nccl
    import nccl.core

    dataclass = nccl.core.NCCLConfig(**SAMPLES)
    copy = Config.view(dataclass)
    assert copy.to_dict() == SAMPLES
    copy.max_ctas = 50
    assert dataclass.max_ctas == SAMPLES["max_ctas"]
    assert (
        Config.view(nccl.core.NCCLConfig(host_cft_mode=nccl.core.NcclHostCftMode.DEFAULT))
        == Config()
    )

    ours = Config(**SAMPLES)
    theirs = nccl.bindings.nccl.Config.from_ptr(ours.unsafe_get_ptr())
    assert {name: getattr(theirs, name) for name in SAMPLES} == SAMPLES
    Config.view(theirs).max_ctas = 50
    assert theirs.max_ctas == 50
