import os
import tempfile

import pytest
from hypothesis import settings

from tests.support import forking
from tests.support.slow import is_slow

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Inductor would start a pool of compilers and probe for vector instructions in every rank.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="also run the tests in tests/support/slow.py"
    )


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # the workers inherit it
        folder = tempfile.TemporaryDirectory(prefix="ncclink-forks-")
        os.environ[forking.FOLDER_VARIABLE] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_slow(item.nodeid):
            item.add_marker(pytest.mark.slow)
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("slow"):
        terminalreporter.write_line("The slow tests were left out. `pytest --slow` runs them too.")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    """The machine's own NCCL settings must not reach a test."""
    for name in list(os.environ):
        if name.startswith(("NCCL_", "NCCLINK_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", os.devnull)
