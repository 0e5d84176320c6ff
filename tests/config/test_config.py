import copy
import ctypes
import gc
import inspect
import pickle
import pydoc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncclink
from ncclink import Config
from tests.support.layouts import NEWEST, SAMPLES, UNSET, decode, struct_bytes


def test_fields_start_unset_and_none_unsets_them():
    config = Config(**SAMPLES)
    assert config.to_dict() == SAMPLES
    for name in SAMPLES:
        assert getattr(Config(), name) is None
        setattr(config, name, None)
    assert struct_bytes(config.unsafe_get_ptr()) == struct_bytes(
        (blank := Config()).unsafe_get_ptr()
    )
    assert blank.to_dict() == {}


def test_padding_is_unset_because_a_later_nccl_reads_it():
    config = Config()
    assert ctypes.c_int.from_address(config.unsafe_get_ptr() + NEWEST["sizeof"] - 4).value == UNSET


def test_fields_are_keyword_only():
    with pytest.raises(TypeError):
        Config(1)


@pytest.mark.parametrize(
    ("typo", "nearest"),
    [("max_cta", "max_ctas"), ("maxCTAs", "max_ctas"), ("commname", "comm_name")],
)
def test_a_misspelt_field_suggests_the_nearest(typo, nearest):
    message = f"'{typo}'.*did you mean '{nearest}'"
    with pytest.raises(TypeError, match=message):
        Config(**{typo: 1})
    with pytest.raises(TypeError, match=message):
        Config().replace(**{typo: 1})
    with pytest.raises(AttributeError, match=message):
        setattr(Config(), typo, 1)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("blocking", 2, ValueError),
        ("blocking", "no", TypeError),
        ("cga_cluster_size", -1, ValueError),
        ("max_ctas", 0, ValueError),
        ("max_ctas", 2**31, ValueError),
        ("max_ctas", 4.0, TypeError),
        ("max_ctas", True, TypeError),
        ("traffic_class", UNSET, ValueError),
        ("cta_policy", 4, ValueError),
        ("n_channels_per_net_peer", 65, ValueError),
        ("graph_usage_mode", 3, ValueError),
        ("host_cft_mode", 0, ValueError),
        ("nvls_host_mode", 4, ValueError),
        ("net_name", b"IB", TypeError),
        ("comm_name", "a\0b", ValueError),
    ],
)
def test_a_bad_value_is_refused_by_name_and_changes_nothing(name, value, error):
    config = Config(**SAMPLES)
    with pytest.raises(error, match=name):
        setattr(config, name, value)
    assert config.to_dict() == SAMPLES


def test_numpy_integers_and_0_or_1_for_flags_are_accepted():
    config = Config(max_ctas=np.int64(4), blocking=0)
    assert config.max_ctas == 4 and config.blocking is False


def test_a_string_outlives_its_source_and_its_config():
    config = Config(net_name="".join(["Sock", "et"]), comm_name="größe " * 2000)
    data = struct_bytes(config.unsafe_get_ptr())
    assert config.net_name == "Socket"
    config.net_name = "IB"
    del config
    gc.collect()
    churn = [bytes(range(7)) + bytes([i % 256]) for i in range(50_000)]
    assert decode(data) == {"net_name": "Socket", "comm_name": "größe " * 2000}
    del churn


def test_copies_are_independent():
    config = Config(max_ctas=8, comm_name="a")
    for other in (config.copy(), config.replace(), copy.copy(config), copy.deepcopy(config)):
        assert other == config and other.unsafe_get_ptr() != config.unsafe_get_ptr()
    assert config.replace(max_ctas=4, comm_name=None) == Config(max_ctas=4) != config
    assert config.max_ctas == 8


def test_initialising_again_keeps_the_address():
    config = Config()
    address = config.unsafe_get_ptr()
    config.__init__(max_ctas=2)
    assert config.unsafe_get_ptr() == address


@given(st.sets(st.sampled_from(list(SAMPLES))), st.text().filter(lambda text: "\0" not in text))
def test_repr_pickle_and_the_struct_agree(names, comm_name):
    fields = {name: SAMPLES[name] for name in names} | {"comm_name": comm_name}
    config = Config(**fields)
    assert eval(repr(config)) == config == pickle.loads(pickle.dumps(config))
    assert decode(struct_bytes(config.unsafe_get_ptr())) == fields


def test_a_pickle_of_format_1_opens_whole():
    stored = (
        b"\x80\x02cncclink\nConfig\nq\x00)Rq\x01K\x01}q\x02(X\x08\x00\x00\x00blockingq\x03\x89X\x08"
        b"\x00\x00\x00max_ctasq\x04K\x08X\t\x00\x00\x00comm_nameq\x05X\x03\x00\x00\x00w\xc3\xa9q"
        b"\x06u\x86q\x07b."
    )
    assert pickle.loads(stored) == Config(blocking=False, max_ctas=8, comm_name="wé")
    with pytest.raises(ncclink.UnsupportedError, match="newer ncclink"):
        pickle.loads(stored.replace(b"K\x01}", b"K\x02}"))


def test_view_refuses_what_is_no_config():
    with pytest.raises(TypeError, match=r"not a dict.*Config\(\*\*fields\)"):
        Config.view({"max_ctas": 1})


def test_the_signature_and_the_help_explain_every_field():
    parameters = inspect.signature(Config).parameters
    assert list(parameters) == list(SAMPLES)
    assert {(p.kind, p.default) for p in parameters.values()} == {
        (inspect.Parameter.KEYWORD_ONLY, None)
    }
    text = pydoc.render_doc(Config, renderer=pydoc.plaintext)
    sentences = {getattr(Config, name).__doc__.splitlines()[0] for name in SAMPLES}
    assert len(sentences) == len(SAMPLES) and all(sentence in text for sentence in sentences)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_config._effective", "Setting"),
        ("_bindings._library", "LibraryInfo"),
        ("_lifecycle._pausing", "MemoryStats"),
        ("_calls._premultiplied", "PremulSum"),
    ],
)
def test_stored_results_find_their_classes(module, name):
    assert pickle.loads(f"cncclink.{module}\n{name}\n.".encode()).__name__ == name


def test_a_subclass_keeps_its_own_signature():
    class Narrow(Config):
        def __init__(self, width):
            super().__init__(max_ctas=width)

    assert "max_ctas" not in inspect.signature(Narrow).parameters
    assert "max_ctas" in inspect.signature(type("Plain", (Config,), {})).parameters
