"""Refuses `dcp.save` on a lent group while there is no default group.

torch then ignores the group, and each rank writes the whole checkpoint over those of the others.
It never calls the group, so the check has to go into the class that receives it.
"""

import functools
import importlib
import sys
from typing import Any

import torch.distributed as dist

from ..._base._errors import UnsupportedError
from . import frames, if_present
from .backends import OurGroup

_SAVER = "torch.distributed.checkpoint.state_dict_saver"


def _add_check() -> None:
    wrapper = importlib.import_module("torch.distributed.checkpoint.utils")._DistWrapper
    initialise = wrapper.__init__

    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(self, *arguments, **keywords)
        is_ignored = isinstance(self.group, OurGroup) and not dist.is_initialized()
        if is_ignored and self.group.size() > 1 and frames.is_inside(_SAVER, "_save_state_dict"):
            raise UnsupportedError(
                "dcp.save: with no default group, torch ignores process_group= and the ranks would "
                "overwrite each other; call init_process_group first, even for a world of one"
            )

    wrapper.__init__ = checked


class _AtImport:
    """Importing the checkpoint package takes seconds, so this waits until the program does."""

    def find_spec(self, name: str, *_arguments: object) -> None:
        if name == _SAVER:
            if_present(_add_check)


@functools.cache
def refuse_lone_saves() -> None:
    if _SAVER in sys.modules:
        if_present(_add_check)
    else:
        sys.meta_path.insert(0, _AtImport())
