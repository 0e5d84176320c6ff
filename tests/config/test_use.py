"""What NCCL receives from a config, and what is refused first."""

import warnings

import pytest

import ncclink
from ncclink import Communicator, Config
from tests.support.layouts import C_NAMES, LAYOUTS, SAMPLES, decode, struct_bytes
from tests.support.processes import on_unkind


@on_unkind(23207)
def test_one_config_reaches_nccl_whole_for_many_communicators_and_never_changes(nccl):
    config = Config(**SAMPLES)
    before = struct_bytes(config.unsafe_get_ptr())
    for _ in range(2):
        with Communicator.create(2, 0, ncclink.unique_id(), config=config) as comm:
            comm.split(0, config=config).close()
    assert [decode(call.config) for call in nccl.calls("Init", "Split")] == [SAMPLES] * 4
    assert struct_bytes(config.unsafe_get_ptr()) == before


@on_unkind()
def test_blocking_is_never_set_behind_the_users_back(nccl):
    with Communicator.create(2, 0, ncclink.unique_id(), timeout=5) as comm:
        comm.split(0).close()
    assert decode(nccl.calls("Init")[0].config) == {}
    assert nccl.calls("Split")[0].config == b""  # NULL, so that the child inherits


@pytest.mark.parametrize("version", [layout["version"] for layout in LAYOUTS[2:]])
@on_unkind()
def test_a_field_that_this_nccl_would_drop_is_refused_with_both_versions(nccl, version):
    def dotted(code):
        return f"2.{code // 100 % 100}.{code % 100}"

    for name, value in SAMPLES.items():
        since = next(each["version"] for each in LAYOUTS if C_NAMES[name] in each["offsets"])
        fields = {"max_ctas": 9, name: value}
        if since <= version:
            nccl.create(**fields).close()
            continue
        before = len(nccl.calls("Init"))
        message = f"{name}=.* needs NCCL {dotted(since)}, but {dotted(version)} is loaded"
        with pytest.raises(ncclink.UnsupportedError, match=message):
            nccl.create(**fields)
        assert len(nccl.calls("Init")) == before


@on_unkind(22803)
def test_a_value_newer_than_its_field_is_refused(nccl):
    nccl.create(cta_policy=2).close()
    with pytest.raises(ncclink.UnsupportedError, match="cta_policy=3 needs NCCL 2.29.2"):
        nccl.create(cta_policy=3)


@on_unkind()
def test_a_config_that_nccl_would_reject_never_reaches_init_or_split(nccl):
    with nccl.create() as comm:
        for fields, message in [
            ({"min_ctas": 3, "max_ctas": 2}, "min_ctas=3 is above max_ctas=2"),
            ({"num_rma_ctx": 2**31 - 1}, "num_rma_ctx=2147483647"),
        ]:
            with pytest.raises(ValueError, match=message):
                nccl.create(**fields)
            with pytest.raises(ValueError, match=message):
                comm.split(0, config=Config(**fields))
        assert len(nccl.calls("Init", "Split")) == 1
        comm.split(0).close()


@on_unkind()
def test_a_sharing_child_cannot_name_a_network_that_its_parent_lacks(nccl):
    with nccl.create(split_share=True) as comm:
        with pytest.raises(ValueError, match="net_name='IB' differs from the parent's"):
            comm.split(0, config=Config(net_name="IB"))
    with nccl.create(split_share=True, net_name="ib") as comm:
        comm.split(0, config=Config(net_name="IB")).close()


@on_unkind(env={"NCCL_MAX_CTAS": "16"})
def test_an_override_warns_with_the_field_the_variable_and_both_values(nccl):
    with pytest.warns(UserWarning, match="max_ctas=32 .* NCCL_MAX_CTAS.* 16") as caught:
        nccl.create(max_ctas=32).close()
    assert caught[0].filename.endswith("control.py")  # the caller's line, not ours
    with warnings.catch_warnings(action="error"):
        nccl.create(max_ctas=16).close()
        nccl.create().close()


@on_unkind()
def test_a_value_that_nccl_would_change_by_itself_warns_too(nccl):
    for fields, message in [
        ({"max_ctas": 100}, "max_ctas=100 is above NCCL's limit.* use 64"),
        ({"cta_policy": 3}, "cta_policy=3 .* use 2"),
        ({"graph_stream_ordering": 0}, "graph_stream_ordering=0 needs graph_usage_mode.* use 1"),
    ]:
        with pytest.warns(UserWarning, match=message):
            nccl.create(**fields).close()
    with warnings.catch_warnings(action="error"):
        nccl.create(max_ctas=64, graph_stream_ordering=0, graph_usage_mode=1).close()


@on_unkind(env={"NCCL_COMM_BLOCKING": "0"})
def test_a_communicator_that_the_environment_made_nonblocking_is_polled(nccl):
    with pytest.warns(UserWarning, match="NCCL_COMM_BLOCKING"):
        comm = nccl.create(blocking=True)
    with comm:
        comm.all_reduce(nccl.cuda.array())
        assert nccl.names()[-1] == "launch"


@pytest.mark.parametrize(("version", "most"), [(22304, 32), (23007, 64)])
@on_unkind()
def test_a_minimum_alone_is_sent_with_nccls_own_maximum(nccl, version, most):
    config = Config(min_ctas=4)
    ncclink.Communicator.create(1, 0, ncclink.unique_id(), config=config).close()
    assert decode(nccl.calls("Init")[-1].config) == {"min_ctas": 4, "max_ctas": most}
    assert config.to_dict() == {"min_ctas": 4}
