import json
import os

import pytest

from ncclink import Config
from ncclink._config import _environment
from ncclink._config._effective import effective_settings
from ncclink._config._environment import read_variables
from tests.support.layouts import SAMPLES
from tests.support.optional import installed_nccl
from tests.support.processes import on_unkind, python

AWKWARD_FILE = (
    b"\xef\xbb\xbfNCCL_AFTER_BOM=1\n# NCCL_COMMENT=1\n#NCCL_COMMENT=2\nNCCL_CRLF=4\r\n\n"
    b"NCCL_TWICE=first\nNCCL_TWICE=second\nNCCL_SPACED = 3\n NCCL_INDENTED=1\n"
    b"export NCCL_EXPORTED=1\n"
    b'NCCL_QUOTED="IB"\nNCCL_EMPTY=\nNCCL_EQUALS=a=b # no comment\nNCCL_PRESET=file\n'
    b"NCCL_BLANK=file\nNCCL_NO_VALUE\nNCCL_LATIN=\xe9\nNCCL_LONG=" + b"x" * 2000 + b"\nNCCL_LAST=5"
)


@pytest.fixture(autouse=True)
def system_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_environment, "SYSTEM_FILE", str(tmp_path / "system.conf"))
    return tmp_path / "system.conf"


def test_files_are_read_as_the_real_nccl_reads_them(tmp_path):
    installed_nccl()
    (tmp_path / "nccl.conf").write_bytes(AWKWARD_FILE)
    program = """
        import ctypes, json, os, ncclink
        from ncclink._bindings import _nccl
        from ncclink._config import _environment

        assert not ncclink.library_info().is_host
        ours = {n: v.text for n, v in _environment.read_variables(_nccl.version()).items()}
        ncclink.unique_id()  # makes NCCL copy its files into the C environment
        environ, theirs = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ"), {}
        while entry := environ[len(theirs)]:
            theirs.update([os.fsdecode(entry).split("=", 1)])
        sides = [{n: v for n, v in side.items() if "NCCL" in n} for side in (ours, theirs)]
        print(json.dumps(sides))
    """
    env = {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf"), "NCCL_PRESET": "env", "NCCL_BLANK": ""}
    ours, theirs = json.loads(python(program, env=env).stdout)
    assert ours == theirs and theirs["NCCL_TWICE"] == "first"


def test_the_environment_beats_the_user_file_which_beats_the_system_file(
    tmp_path, monkeypatch, system_file
):
    system_file.write_text("NCCL_MAX_CTAS=1\nNCCL_NVLS_NCHANNELS=1\nNCCL_P2P_MAX_PEERS=1\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_MAX_CTAS=2\nNCCL_NVLS_NCHANNELS=2\n")
    monkeypatch.delenv("NCCL_CONF_FILE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NCCL_MAX_CTAS", "3")
    settings = effective_settings({"max_ctas": 9, "comm_name": "a"}, 23007)
    assert settings["max_ctas"] == (3, "NCCL_MAX_CTAS")
    assert settings["nvls_ctas"] == (2, f"NCCL_NVLS_NCHANNELS in {tmp_path}/.nccl.conf")
    assert settings["max_p2p_peers"] == (1, f"NCCL_P2P_MAX_PEERS in {system_file}")
    assert settings["comm_name"] == ("a", "config") and settings["blocking"] == (True, "default")


def test_older_releases_ignore_the_file_variable_and_keep_carriage_returns(tmp_path, monkeypatch):
    (tmp_path / "chosen").write_bytes(b"NCCL_NET=IB\r\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "chosen"))
    assert "NCCL_NET" not in read_variables(22203)
    assert read_variables(22304)["NCCL_NET"].text == "IB\r"
    assert read_variables(23003)["NCCL_NET"].text == "IB"


@pytest.mark.parametrize(
    ("variable", "text", "name", "given", "expected"),
    [
        ("NCCL_MAX_CTAS", "0x10", "max_ctas", 4, 16),
        ("NCCL_MAX_CTAS", " 010 # octal", "max_ctas", 4, 8),
        ("NCCL_MAX_CTAS", "0", "max_ctas", 4, 4),
        ("NCCL_MAX_CTAS", "", "max_ctas", 4, 4),
        ("NCCL_MAX_CTAS", "9" * 30, "max_ctas", 4, 4),
        ("NCCL_MAX_CTAS", "1000", "max_ctas", 4, 64),
        ("NCCL_MIN_CTAS", "100", "min_ctas", None, 64),
        ("NCCL_COMM_BLOCKING", "true", "blocking", True, False),
        ("NCCL_COMM_BLOCKING", "5", "blocking", False, False),
        ("NCCL_CGA_CLUSTER_SIZE", "20", "cga_cluster_size", 2, 8),
        ("NCCL_COMM_SPLIT_SHARE_RESOURCES", "2", "split_share", True, False),
        ("NCCL_COMM_SHRINK_SHARE_RESOURCES", "2", "shrink_share", False, True),
        ("NCCL_NCHANNELS_PER_NET_PEER", "100", "n_channels_per_net_peer", 4, 100),
        ("NCCL_NCHANNELS_PER_NET_PEER", "0", "n_channels_per_net_peer", 4, 4),
        ("NCCL_NUM_RMA_CTX", "0", "num_rma_ctx", 4, 0),
        ("NCCL_COLLNET_ENABLE", "", "collnet_enable", True, False),
        ("NCCL_NVLS_NCHANNELS", "0", "nvls_ctas", 4, None),
        ("NCCL_GRAPH_MIXING_SUPPORT", "1", "graph_usage_mode", 0, 2),
        ("NCCL_GRAPH_STREAM_ORDERING", "0", "graph_stream_ordering", None, 1),
        ("NCCL_CTA_POLICY", "efficiency", "cta_policy", 0, 1),
        ("NCCL_CTA_POLICY", "ZERO|EFFICIENCY", "cta_policy", 0, 2),
        ("NCCL_CTA_POLICY", "7", "cta_policy", 1, 1),
        ("NCCL_IB_TC", "106", "traffic_class", 3, 106),
        ("NCCL_NET", "IB", "net_name", "Socket", "IB"),
    ],
)
def test_a_variable_acts_as_in_nccl(monkeypatch, variable, text, name, given, expected):
    monkeypatch.setenv(variable, text)
    fields = {} if given is None else {name: given}
    assert effective_settings(fields, 23007)[name].value == expected


@pytest.mark.parametrize(
    ("version", "variable", "text", "name", "expected"),
    [
        (22703, "NCCL_CTA_POLICY", "2", "cta_policy", 0),
        (22809, "NCCL_CTA_POLICY", "2", "cta_policy", 2),
        (22809, "NCCL_CTA_POLICY", "3", "cta_policy", 0),
        (22907, "NCCL_NUM_RMA_CTX", "0", "num_rma_ctx", 1),
    ],
)
def test_an_older_release_takes_fewer_values(monkeypatch, version, variable, text, name, expected):
    monkeypatch.setenv(variable, text)
    assert effective_settings({name: 1}, version)[name].value == expected


def test_an_unset_nvls_host_mode_enables_everything():
    assert effective_settings({}, 23207)["nvls_host_mode"] == (0, "default")


@on_unkind(22105, env={"NCCL_CONF_FILE": os.devnull})
def test_effective_follows_the_loaded_version():
    settings = Config(max_ctas=50, comm_name="a").effective()
    assert list(settings) == list(SAMPLES)
    assert settings["max_ctas"] == (32, "config")
    assert settings["comm_name"] == (None, "unsupported")
