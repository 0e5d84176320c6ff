"""Most tests here push from pytest's own process, since transformers takes long to import."""

import contextlib
import os

import pytest

import ncclink
from tests.engines import models, serving
from tests.support import LOOPBACK

os.environ.update(LOOPBACK, NCCLINK_LIBRARY="host")
ncclink.library_info()  # which loads it, before each test's environment is cleaned


@pytest.fixture(scope="module")
def checkpoint(request, tmp_path_factory):
    """Of the model that the test's module names as `MODEL`."""
    return models.checkpoint_of(request.module.MODEL, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def servers(request, checkpoint):
    """Both start at once. The first client of each has to wait for it."""
    options = {serving.Vllm: getattr(request.module, "VLLM_OPTIONS", {}), serving.Sglang: {}}
    with contextlib.ExitStack() as stack:
        yield {
            kind: stack.enter_context(serving.started(kind, checkpoint, **own))
            for kind, own in options.items()
        }


@pytest.fixture(params=[serving.Vllm, serving.Sglang], ids=["vllm", "sglang"])
def server(request, servers):
    return servers[request.param]


@pytest.fixture
def vllm(servers):
    return servers[serving.Vllm]


@pytest.fixture
def sglang(servers):
    return servers[serving.Sglang]


@pytest.fixture
def without_checkpoint(checkpoint):
    """As if the servers ran on another machine."""
    hidden = checkpoint.with_name("hidden")

    @contextlib.contextmanager
    def hiding():
        checkpoint.rename(hidden)
        try:
            yield
        finally:
            hidden.rename(checkpoint)

    return hiding
