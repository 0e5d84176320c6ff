"""Refuses `dcp.save` on a lent group while there is no default group.

torch then ignores the group, and each rank writes the whole checkpoint over those of the others.
It never calls the group, so the check has to go into the class that receives it.
"""

import functools
import importlib
import sys
import warnings
from typing import Any

import torch.distributed as dist

from ..._base._errors import UnsupportedError
from . import changed, frames
from .backends import OurGroup

_SAVER = "torch.distributed.checkpoint.state_dict_saver"


def _add_check() -> None:
    try:
        wrapper = importlib.import_module("torch.distributed.checkpoint.utils")._DistWrapper
    except (AttributeError, ImportError) as error:  # raising would break the import of dcp
        problem = changed("the check that dcp.save on a lent group has a default group", error)
        return warnings.warn(str(problem), RuntimeWarning, stacklevel=1)
    initialise = wrapper.__init__

    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(self, *arguments, **keywords)
        ours = [each for each in (*arguments, *keywords.values()) if isinstance(each, OurGroup)]
        is_ignored = ours and ours[0].size() > 1 and not dist.is_initialized()
        if is_ignored and frames.is_inside(_SAVER, "_save_state_dict"):
            raise UnsupportedError(
                "dcp.save: with no default group, torch ignores process_group= and the ranks would "
                "overwrite each other; call init_process_group first, even for a world of one, or "
                "leave the group out and save each rank to a folder of its own"
            )

    wrapper.__init__ = checked


class _AtImport:
    """Importing the checkpoint package takes seconds, so this waits until the program does."""

    def find_spec(self, name: str, *_arguments: object) -> None:
        if name == _SAVER:
            _add_check()


@functools.cache
def refuse_lone_saves() -> None:
    if _SAVER in sys.modules:
        _add_check()
    else:
        sys.meta_path.insert(0, _AtImport())
