"""Views of the real libraries' configs."""

import copy
import ctypes
import dataclasses
import gc
import pickle
import struct
from unittest import mock

import pytest

import ncclink
from ncclink import Config
from ncclink._config._use import write_into
from tests.support.layouts import MAGIC, NEWEST, SAMPLES, UNSET, decode, initial_bytes, struct_bytes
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
    if version < 23003:  # as in cupy-cuda12x, but not in cupy-cuda13x
        with pytest.raises(ncclink.UnsupportedError, match="max_p2p_peers needs .* 2.30.3"):
            ncclink.cupy.as_config(Config(max_p2p_peers=2))
    else:
        assert Config.view(ncclink.cupy.as_config(Config(max_p2p_peers=2))).max_p2p_peers == 2
    with pytest.raises(ValueError, match="min_ctas=2 is above max_ctas=1"):
        ncclink.cupy.as_config(Config(min_ctas=2, max_ctas=1))


@on_unkind()
def test_nccl4py_spells_and_places_all_fields_as_we_do():
    import nccl.bindings.nccl
    import nccl.core

    from ncclink.nccl4py._hooks import view_config

    dataclass = nccl.core.NCCLConfig(**SAMPLES)
    copied = Config.view(dataclass)
    assert copied.to_dict() == SAMPLES
    copied.max_ctas = 50
    assert dataclass.max_ctas == SAMPLES["max_ctas"]
    assert (
        Config.view(nccl.core.NCCLConfig(host_cft_mode=nccl.core.NcclHostCftMode.DEFAULT))
        == Config()
    )

    later = dataclasses.make_dataclass("Later", [("max_ctas", int, None), ("novel", int, None)])
    with mock.patch.object(nccl.core, "NCCLConfig", later):
        assert view_config(later(max_ctas=2)) == Config(max_ctas=2)
        with pytest.raises(ncclink.UnsupportedError, match="sets novel"):
            view_config(later(novel=0))

    ours = Config(**SAMPLES)
    theirs = nccl.bindings.nccl.Config.from_ptr(ours.unsafe_get_ptr())
    assert {name: getattr(theirs, name) for name in SAMPLES} == SAMPLES
    Config.view(theirs).max_ctas = 50
    assert theirs.max_ctas == 50


@pytest.mark.parametrize("version", [23007, 24000])
@on_unkind()
def test_a_field_of_a_later_nccl_is_kept_or_refused_and_never_lost(version, nccl):
    # The first new field takes over our padding, and zero is a value like any other.
    later_fields = struct.pack("iii", 7, 0, UNSET)
    data = initial_bytes(NEWEST)[:-4] + later_fields
    struct.pack_into("QII", data, 0, len(data), MAGIC, 24000)
    theirs = ctypes.create_string_buffer(bytes(data), len(data))
    view = Config.from_ptr(ctypes.addressof(theirs), theirs)
    view.max_ctas = 4
    for other in (view.copy(), copy.copy(view), copy.deepcopy(view), view.replace(min_ctas=None)):
        assert other == view != Config(max_ctas=4)
        assert struct_bytes(other.unsafe_get_ptr()) == theirs.raw
        other.max_ctas = 5
    assert view.max_ctas == 4
    with pytest.raises(ncclink.UnsupportedError, match="NCCL 2.40.0.*cannot be pickled"):
        pickle.dumps(view)
    with pytest.raises(ncclink.UnsupportedError, match="does not know"):
        write_into("as_options", Config(), view, version)
    if version < 24000:
        with pytest.raises(ncclink.UnsupportedError, match="NCCL 2.30.7 would ignore"):
            ncclink.Communicator.create(1, 0, ncclink.unique_id(), config=view)
        struct.pack_into("i", theirs, len(data) - 12, UNSET)
        assert pickle.loads(pickle.dumps(view)) == Config(max_ctas=4)
    ncclink.Communicator.create(1, 0, ncclink.unique_id(), config=view).close()
    assert nccl.calls("Init")[-1].config == theirs.raw
