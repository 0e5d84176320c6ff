"""Decorators that run a test's body in child processes, on a chosen NCCL.

To save time, a rank is a fork of a process that has done its imports, except on real GPUs or with
`fresh=True`.
"""

import contextlib
import functools
import inspect
import os
import re
import subprocess
import sys
import textwrap

import pytest

import ncclink
from ncclink._bindings._locate import host_environment
from ncclink.testing._placement import Placement
from ncclink.testing._ranks import run_on_gpus
from tests import doubles
from tests.doubles.control import Unkind
from tests.support import LOOPBACK
from tests.support.arrays import CupyArrays, NumpyArrays, TorchArrays
from tests.support.forking import with_imported
from tests.support.optional import reason_to_skip, require_torch_with_cuda

TIMEOUT, GPU_TIMEOUT = 300, 240
HOST, STANDIN, TORCH_CPU, OLD_HOST = "host", "torch-standin", "torch-cpu", "host-as-2.18"
GPU_TORCH, GPU_CUPY = "gpu-torch", "gpu-cupy"
GPU = (GPU_TORCH, GPU_CUPY)
# Each test for GPUs also runs on simulated ones, where its body is given the same `engine`.
SIMULATED_TORCH, SIMULATED_CUPY = "simulated-torch", "simulated-cupy"
_SIMULATES = {SIMULATED_TORCH: GPU_TORCH, SIMULATED_CUPY: GPU_CUPY}
_ARRAYS = {
    HOST: NumpyArrays(),
    OLD_HOST: NumpyArrays(),
    TORCH_CPU: TorchArrays("cpu"),
    STANDIN: TorchArrays("cuda"),
    GPU_TORCH: TorchArrays("cuda"),
    GPU_CUPY: CupyArrays(),
}


def python(code, *, env=None, check=True, timeout=TIMEOUT):
    """Runs a program in a fresh interpreter, with `env` added to the environment."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | LOOPBACK | (env or {}),
        cwd=doubles.ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def on_host_library():
    return host_environment(os.environ)


def on_unkind_library():
    return doubles.nccl_environment(doubles.unkind_library())


@functools.cache
def gpu_count():
    return int(python("from ncclink._bindings import _cuda; print(_cuda.device_count())").stdout)


def gpu_environment():
    if not gpu_count():
        pytest.skip("needs a GPU")
    return {"NCCLINK_LIBRARY": ""}


def on_any_gpus(test):
    """For a test that starts its own processes. It gets their environment as `env`."""

    def wrapper(engine, **given):
        if engine != GPU_TORCH:
            require_torch_with_cuda()
        test(env=_environment(engine, 2), **given)

    return _for_engines(_disguise(wrapper, test, ("env",), ["engine"]), [GPU_TORCH])


def _for_engines(wrapper, engines):
    simulated = [each for each, real in _SIMULATES.items() if real in engines]
    marks = {each: [pytest.mark.gpu] for each in GPU}
    marks |= {each: [pytest.mark.simulated] for each in _SIMULATES}
    choices = [pytest.param(each, marks=marks.get(each, ())) for each in (*engines, *simulated)]
    return pytest.mark.parametrize("engine", choices)(wrapper)


def _run_on_gpus(body, placement, environment):
    """A GPU machine has what it has, so there a missing package or NCCL function is a skip."""
    print(placement, flush=True)
    try:
        run_on_gpus(body, placement, GPU_TIMEOUT, environment)
    except Exception as error:
        if reason := reason_to_skip(error):
            pytest.skip(reason)
        raise


def _environment(engine, ranks):
    if engine in GPU:
        return gpu_environment() | {"NCCL_DEBUG": "WARN"}
    if engine in _SIMULATES:
        return doubles.simulated_gpus(ranks)
    if engine == OLD_HOST:
        return {"NCCLINK_LIBRARY": doubles.old_host_library()}
    return {"NCCLINK_LIBRARY": "host"} | (doubles.cuda_environment() if engine == STANDIN else {})


def _starting(test, engine, environment):
    """A test that will import torch or CuPy anyway gets it imported already."""
    source = inspect.getsource(test)
    uses_torch = (
        engine in (STANDIN, TORCH_CPU, SIMULATED_TORCH)
        or test.__module__.startswith(("tests.ops.", "tests.test_examples"))
        or re.search(r"\b(import|from) torch\b|\bops\.|torch_world", source)
    )
    uses_cupy = (
        engine == SIMULATED_CUPY
        or test.__module__.startswith("tests.cupy.")
        or re.search(r"\b(import|from) cupyx?\b", source)
    )
    if uses_torch and "libcuda" in environment.get("LD_PRELOAD", ""):
        require_torch_with_cuda()
    return with_imported("torch" if uses_torch else "cupy" if uses_cupy else "numpy")


def _disguise(wrapper, test, supplied, extra=()):
    """Shows pytest the test's name, marks, and the arguments that pytest has to give."""
    functools.update_wrapper(wrapper, test)
    names = [name for name in inspect.signature(test).parameters if name not in supplied]
    wrapper.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in {*names, *extra}]
    )
    return wrapper


def on_ranks(ranks=2, engines=(HOST, *GPU), *, env=None, fresh=False, **fields):
    """The body can ask for `comm` (made with the config `fields`), `rank` and `arrays`.

    With `fresh`, each rank is a new interpreter, not a fork.
    """

    def decorate(test):
        wanted = inspect.signature(test).parameters

        def wrapper(engine, **given):
            seen = _SIMULATES.get(engine, engine)

            def body():
                rank = int(os.environ["RANK"])
                own = given | {"rank": rank, "arrays": _ARRAYS[seen], "engine": seen}
                if "comm" not in wanted:
                    return test(**{name: own[name] for name in wanted})
                own["comm"] = ncclink.init(config=ncclink.Config(**fields), timeout=TIMEOUT)
                # No abort on failure: it could hang, or fail a peer before this rank has reported.
                test(**{name: own[name] for name in wanted})
                own["comm"].__exit__(None, None, None)

            environment = LOOPBACK | _environment(engine, ranks) | (env or {})
            starting = _starting(test, engine, environment)
            with contextlib.nullcontext() if fresh or engine in GPU else starting:
                if seen in GPU:
                    gpus = gpu_count() if engine in GPU else int(environment["STANDIN_GPUS"])
                    _run_on_gpus(body, Placement(ranks, gpus), environment)
                else:
                    host = engine != OLD_HOST
                    ncclink.testing.run(body, ranks, TIMEOUT, host=host, env=environment)

        _disguise(wrapper, test, ("comm", "rank", "arrays"), ["engine"])
        return _for_engines(wrapper, engines)

    return decorate


def on_unkind(version=23007, *, env=None):
    """The body runs in one process, and can ask for `nccl`, which drives both doubles."""

    def decorate(test):
        wanted = inspect.signature(test).parameters

        def wrapper(**given):
            def body():
                test(**given, **({"nccl": Unkind()} if "nccl" in wanted else {}))

            reported = {"UNKIND_VERSION": str(given.get("version", version))}
            environment = LOOPBACK | on_unkind_library() | reported | (env or {})
            with _starting(test, None, environment):
                ncclink.testing.run(body, 1, TIMEOUT, host=False, env=environment)

        return _disguise(wrapper, test, ("nccl",))

    return decorate
