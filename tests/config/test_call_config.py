"""`CallConfig` by itself: its struct against NCCL's and nccl4py's, and its values."""

import copy
import ctypes
import inspect
import pickle
import struct

import pytest

import ncclink
from ncclink import CallConfig, Config
from ncclink._config._algorithms import collectives_served
from tests.config.test_layout import HEADERS, compiled_layout
from tests.host.api import ARGUMENT, FLOAT32, OK, through_c
from tests.support.layouts import struct_bytes
from tests.support.optional import installed_nccl

SAMPLES = {
    "ext": 2**40 + 8, "min_ctas": 2, "max_ctas": 9, "nvls_ctas": 5, "cga_cluster_size": 0,
    "alg_selection": "ring", "force_alg_selection": False, "cta_policy": 1,
    "user_profiler_tag": 2**62 + 1, "launch_completion_event": 2**41 + 16,
}  # fmt: skip
PLAIN = {name: v for name, v in SAMPLES.items() if name not in ("ext", "launch_completion_event")}


@pytest.mark.parametrize("header", HEADERS, ids=["installed", "newest"][: len(HEADERS)])
def test_every_field_of_a_compiled_header_is_settable_at_its_offset(header, tmp_path):
    header = header or installed_nccl() / "include/nccl.h"
    if "ncclCollConfig_t" not in header.read_text():
        pytest.skip("this NCCL has no config for one call")
    offsets, size = compiled_layout(header, tmp_path, "ncclCollConfig")
    ours, config = {name.replace("_", ""): name for name in SAMPLES}, CallConfig(**SAMPLES)
    data = struct_bytes(config.unsafe_get_ptr())
    assert len(offsets) >= 9 and size <= len(data)
    for (c_name, start), end in zip(offsets.items(), [*offsets.values(), size][1:], strict=True):
        value, expected = int.from_bytes(data[start:end], "little"), SAMPLES[ours[c_name.lower()]]
        assert (ctypes.string_at(value).decode() if expected == "ring" else value) == expected


def test_the_struct_starts_as_nccl4pys_and_a_view_is_live_both_ways():
    theirs = pytest.importorskip("nccl.bindings.nccl").CollConfig()
    blank, view = CallConfig(), CallConfig.view(theirs)
    ours, original = struct_bytes(blank.unsafe_get_ptr()), struct_bytes(theirs.ptr)
    assert (ours[:12], ours[16:]) == (original[:12], original[16:])  # all but the version
    assert view == blank and view.unsafe_get_ptr() == theirs.ptr
    for name, value in SAMPLES.items():
        setattr(view, name, value)
        assert getattr(theirs, name.replace("event", "event_handle")) == value
    theirs.max_ctas = 3
    assert view.copy().to_dict() == SAMPLES | {"max_ctas": 3}
    for name in SAMPLES:
        setattr(view, name, None)
    assert struct_bytes(theirs.ptr) == original


def test_nccl4pys_dataclass_is_copied_and_the_two_kinds_are_never_confused():
    core = pytest.importorskip("nccl.core")
    theirs = core.NCCLCollConfig(**PLAIN | {"cta_policy": core.CTAPolicy.EFFICIENCY})
    assert CallConfig.view(theirs) == CallConfig(**PLAIN)
    option = core.VendorOption(vendor_id=1, option_id=2, int_value=3)
    with pytest.raises(ncclink.UnsupportedError, match="vendor_options"):
        CallConfig.view(core.NCCLCollConfig(vendor_options=(option,)))
    for kind, others in [
        (Config, (theirs, CallConfig())),
        (CallConfig, (core.NCCLConfig(), Config(), {"max_ctas": 1})),
    ]:
        for other in others:
            with pytest.raises(TypeError, match=f"must be an ncclink.{kind.__name__}"):
                kind.view(other)
    assert CallConfig(max_ctas=1) != Config(max_ctas=1)


def test_a_view_of_the_first_releases_struct_lacks_the_event():
    memory = ctypes.create_string_buffer(struct_bytes((blank := CallConfig()).unsafe_get_ptr()))
    struct.pack_into("QII", memory, 0, 64, 0xCAFEBEEF, 23102)
    view = CallConfig.from_ptr(ctypes.addressof(memory), owner=memory)
    with pytest.raises(ncclink.UnsupportedError, match="CallConfig: launch_completion_event needs"):
        view.launch_completion_event = 8
    assert view == blank


def test_a_value_that_nccls_initializer_also_has_reads_back():
    given = {"force_alg_selection": True, "user_profiler_tag": 0}
    assert CallConfig(**given).copy().to_dict() == given and CallConfig().to_dict() == {}


def test_copies_pickles_and_the_signature_keep_every_field():
    config = CallConfig(**PLAIN)
    assert eval(repr(config)) == pickle.loads(pickle.dumps(config)) == copy.copy(config) == config
    assert list(inspect.signature(CallConfig).parameters) == list(SAMPLES)
    with pytest.raises(TypeError, match="holds an address"):
        pickle.dumps(CallConfig(launch_completion_event=8))
    with pytest.raises(AttributeError, match="CallConfig has no .*did you mean 'max_ctas'"):
        config.maxCTAs = 1


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_ctas", 0, ValueError),
        ("max_ctas", 65, ValueError),
        ("min_ctas", 1.0, TypeError),
        ("cga_cluster_size", 9, ValueError),
        ("force_alg_selection", 2, ValueError),
        ("cta_policy", 4, ValueError),
        ("user_profiler_tag", 2**63, ValueError),
        ("user_profiler_tag", -1, ValueError),
        ("alg_selection", ["ring"], TypeError),
        ("blocking", True, TypeError),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value, error):
    with pytest.raises(error, match=f"CallConfig.*{name}"):
        CallConfig(**{name: value})


def test_a_selection_serves_the_collectives_that_nccl_lets_it():
    most = {"all_reduce", "all_gather", "reduce_scatter"}
    for selection, served in {
        " Ring_LL ": most | {"broadcast", "reduce"},
        "tree,pat": most,
        "nvls+^nvls_": {"all_reduce"},
        "^ring+^genk": most,
    }.items():
        assert collectives_served(selection) == served
    for selection in ("rign", "ring+tree", "^", "ring,+", "ll"):
        with pytest.raises(ValueError, match="no algorithm"):
            collectives_served(selection)


@through_c(2)
def test_the_host_library_checks_a_config_as_nccl_does(api):
    comm, x = api.ready(), (ctypes.c_float * 1)(1)

    def all_reduce(offset=16, value=0):
        config = CallConfig(max_ctas=2)
        ctypes.c_int.from_address(config.unsafe_get_ptr() + offset).value = value
        address, one = ctypes.c_void_p(config.unsafe_get_ptr()), ctypes.c_size_t(1)
        return api.AllReduceConfig(x, x, one, FLOAT32, 0, comm, None, address)

    # The magic, forceAlgSelection and CTAPolicy; and a maxCTAs that NCCL only lowers.
    assert [all_reduce(8, 0), all_reduce(48, 2), all_reduce(52, 4)] == [ARGUMENT] * 3
    assert all_reduce() == all_reduce(28, 1000) == OK and x[0] == 4
