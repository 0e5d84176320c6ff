"""A user's extension, in Cython and in C, takes our handle and config."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import ncclink
from tests.support.processes import TIMEOUT

CYTHON = """
cimport ncclink

ctypedef int (*AllReduce)(void*, void*, size_t, int, int, ncclink.ncclComm*, void*) noexcept nogil
ncclink.ncclinkImport()

def all_reduce(comm, size_t address, size_t count):
    cdef AllReduce function = <AllReduce>ncclink.ncclinkFunction("ncclAllReduce")
    cdef ncclink.ncclinkTurn turn
    ncclink.ncclinkAcquire(comm, &turn)
    with nogil:
        result = function(<void*>address, <void*>address, count, 7, 0, turn.comm, NULL)
    ncclink.ncclinkRelease(&turn, NULL)
    return result

def find(bytes name):
    return <size_t>ncclink.ncclinkFunction(name)
"""
C = """
#include <Python.h>
#include "ncclink.h"
#include "nccl_abi.h"

static PyObject *max_ctas(PyObject *module, PyObject *given) {
    ncclConfig_t *config = ncclinkConfig(given);
    return config ? PyLong_FromLong(config->maxCTAs) : NULL;
}

static PyObject *fail_in_turn(PyObject *module, PyObject *comm) {
    ncclinkTurn turn;
    if (ncclinkAcquire(comm, &turn)) return NULL;
    PyErr_SetString(PyExc_KeyError, "the extension's own");
    ncclinkRelease(&turn, NULL);
    return NULL;
}

static PyMethodDef methods[] = {
    {"max_ctas", max_ctas, METH_O}, {"fail_in_turn", fail_in_turn, METH_O}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "in_c", NULL, -1, methods};
PyMODINIT_FUNC PyInit_in_c(void) { return ncclinkImport() ? NULL : PyModule_Create(&module); }
"""


def test_an_extension_builds_against_the_header_and_the_pxd(tmp_path):
    (tmp_path / "in_cython.pyx").write_text(CYTHON)
    (tmp_path / "in_c.c").write_text(C)
    subprocess.run(
        [sys.executable, "-m", "cython", "-3", "in_cython.pyx"], cwd=tmp_path, check=True
    )
    abi = Path(__file__).parents[1] / "comm" / "shared"  # in place of nccl.h
    includes = [f"-I{each}" for each in (sysconfig.get_path("include"), ncclink.get_include(), abi)]
    for name in ("in_cython", "in_c"):
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", *includes, f"{name}.c"]
        subprocess.run([*command, "-o", f"{name}.so"], cwd=tmp_path, check=True)

    def use(comm):
        sys.path.insert(0, str(tmp_path))
        import in_c
        import in_cython

        x = np.ones(3, "f")
        assert in_cython.all_reduce(comm, x.ctypes.data, 3) == 0
        with comm.split(0, config=ncclink.Config(blocking=False)) as other:
            in_cython.all_reduce(other, x.ctypes.data, 3)  # the release waits for it
            assert x.tolist() == [4] * 3
            with ncclink.group():
                in_cython.all_reduce(other, x.ctypes.data, 3)
        for kind, call in [
            (ncclink.ClosedError, lambda: in_cython.all_reduce(other, x.ctypes.data, 3)),
            (KeyError, lambda: in_c.fail_in_turn(comm)),  # a held lock would fail the close
            (TypeError, lambda: in_cython.all_reduce(None, x.ctypes.data, 3)),
            (TypeError, lambda: in_c.max_ctas({})),
            (ncclink.UnsupportedError, lambda: in_cython.find(b"ncclNothing")),
        ]:
            with pytest.raises(kind):
                call()
        return x[0], in_c.max_ctas(ncclink.Config(max_ctas=5))

    assert ncclink.testing.run(use, 2, TIMEOUT, host=True) == [(8, 5)] * 2
