"""Runs a function on several ranks of this machine, with no GPU and no launcher."""

import os as _os
from collections.abc import Callable as _Callable
from collections.abc import Mapping as _Mapping
from typing import TypeVar as _TypeVar

from .._base import _arguments
from .._base._waiting import Deadline as _Deadline
from .._base._waiting import Timeout as _Timeout
from .._bindings import _locate
from . import _ranks

__all__ = ["run"]
_T = _TypeVar("_T")


def run(
    fn: _Callable[..., _T],
    ranks: int = 2,
    timeout: _Timeout = 120,
    *,
    host: bool | None = None,
    env: _Mapping[str, str] | None = None,
) -> list[_T]:
    """Calls `fn` in `ranks` new processes, and returns their results in rank order.

    If `fn` needs an argument, it gets a `Communicator` over all ranks, which is closed afterwards.
    Otherwise it can call `ncclink.init()` itself. The first failure is raised again here.

    The ranks run as under `ncclink host`, unless `host=False` or NCCLINK_LIBRARY names another
    library. `env` is added to their environment.
    """
    if not callable(fn):
        raise TypeError(f"testing.run: fn must be callable, not {_arguments.show(fn)}")
    count = _arguments.integer("testing.run", "ranks", ranks, 1, 256)
    deadline = _Deadline("testing.run", timeout)
    environment = {**_os.environ, **(env or {})}
    if host is None:
        host = environment.get("NCCLINK_LIBRARY", "") in ("", "host")
    if host:
        environment = _locate.host_environment(environment)
    return _ranks.run_ranks(fn, count, environment, deadline)
