import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Inductor would start a pool of compilers and probe for vector instructions in every rank.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    """The machine's own NCCL settings must not reach a test."""
    for name in list(os.environ):
        if name.startswith(("NCCL_", "NCCLINK_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", os.devnull)
