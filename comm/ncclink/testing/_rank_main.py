"""What each process of `testing.run` does."""

import contextlib
import ctypes
import faulthandler
import inspect
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from .._base._errors import Error
from .._connect import init

_PR_SET_PDEATHSIG = 1


def _publish(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(data)
    draft.rename(path)


def _needs_an_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False


def _report(path: Path, error: BaseException) -> None:
    failed_at, trace = time.monotonic(), traceback.format_exc()
    if isinstance(error, SystemExit | KeyboardInterrupt):  # as it is, it would end the caller
        error = Error(f"testing.run: the function ended with {error!r}")
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    sys.stdout.flush()
    _publish(path, pickle.dumps((failed_at, pickled, trace)))


def main(folder: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # no rank outlives its caller
    faulthandler.enable()
    rank, process = os.environ["RANK"], os.getpid()
    comm = None
    try:
        fn = pickle.loads(Path(folder, "function").read_bytes())
        if _needs_an_argument(fn):
            comm = init()
            result = fn(comm)
            comm.close()
        else:
            result = fn()
        if os.getpid() == process:
            _publish(Path(folder, f"result-{rank}"), cloudpickle.dumps(result))
    except BaseException as error:
        if os.getpid() != process:  # a child that the function forked speaks for itself
            raise
        # Before the abort, so that this failure is older than those it causes on the peers.
        _report(Path(folder, f"error-{rank}"), error)
        if comm is not None:
            comm.abort()
        sys.exit(1)
