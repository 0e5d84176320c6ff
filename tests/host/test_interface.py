"""The host library's exports, against the real NCCL's."""

import ctypes
import struct
import subprocess

import pytest

from ncclink._bindings._locate import HOST_LIBRARY
from tests.host.api import ARGUMENT, OK, USAGE, through_c
from tests.support.optional import installed_nccl


@pytest.fixture
def real_nccl():
    return installed_nccl() / "lib/libnccl.so.2"


def exports(path):
    lines = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).splitlines()
    return {line.split()[-1] for line in lines if line.split()[1] == "T"}


def test_every_function_of_nccl_is_defined_and_nothing_else_is_exported(real_nccl):
    ours, real = exports(HOST_LIBRARY), exports(real_nccl)
    assert {name for name in real if name.startswith("nccl")} - ours == set()
    assert {name for name in ours if not name.startswith(("nccl", "_"))} == set()


@through_c(1)
def test_a_function_that_it_lacks_returns_an_error_with_its_name(api):
    for name in ("PutSignal", "GroupSimulateEnd", "DevCommCreate"):
        assert getattr(api, name)(api.ready(), None, None) == USAGE
        assert f"nccl{name} is not available" in api.last_error()


@through_c(1)
def test_the_version_and_the_error_strings_are_nccls(api, real_nccl):
    version, real = ctypes.c_int(), ctypes.CDLL(real_nccl)
    assert api.GetVersion(ctypes.byref(version)) == 0 and version.value == 23102
    real.ncclGetErrorString.restype = ctypes.c_char_p
    for code in (-1, *range(8), 99):
        assert api.GetErrorString(code) == real.ncclGetErrorString(code)
    assert api.GetErrorString(8) == b"timeout"


@through_c(2)
def test_the_properties_are_filled_as_far_as_the_callers_version_has_them(api):
    comm = api.ready()

    def query(version, size=56, magic=0xCAFEBEEF):
        memory = ctypes.create_string_buffer(
            struct.pack("QII", size, magic, version) + b"\xff" * 64
        )
        return api.CommQueryProperties(comm, memory), memory.raw[16:80]

    identity = struct.pack("4i", api.rank, 2, 0, 0)
    # No device API, multimem, GIN or one-sided calls, and one team of ranks that share memory.
    abilities = struct.pack("??ii?i", False, False, 0, 1, False, 0)
    assert query(23007) == (OK, identity + abilities + bytes(4) + b"\xff" * 24)
    assert query(22902, size=40) == (OK, identity + bytes(4) + b"\xff" * 44)
    for refused in (query(23007, magic=0), query(23203), query(0)):
        assert refused == (USAGE, b"\xff" * 64)
    assert api.CommQueryProperties(comm, None) == ARGUMENT
