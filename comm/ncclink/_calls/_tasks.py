"""NCCL's groups belong to a thread, which generators and asyncio tasks share."""

import contextlib
import inspect
import opcode
from types import FrameType

_CAN_PAUSE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENTERS = opcode.opmap.get("BEFORE_WITH")
_PAUSED_AT = opcode.opmap["YIELD_VALUE"], opcode.opmap["RESUME"]


def pausing_opener(frame: FrameType | None) -> FrameType | None:
    """The generator or coroutine that can pause inside the group which begins here, if any."""
    while frame is not None:
        code, caller = frame.f_code, frame.f_back
        # A context manager opens the group for its own user.
        is_driven = caller is not None and caller.f_globals is vars(contextlib)
        if code.co_flags & _CAN_PAUSE:
            if not (is_driven or code.co_name in ("__aenter__", "enter_async_context")):
                return frame
        elif code.co_code[frame.f_lasti] == _ENTERS:
            return None  # a plain function's block ends before it returns
        frame = caller
    return None


def is_paused(opener: FrameType, frame: FrameType | None) -> bool:
    if opener.f_code.co_code[opener.f_lasti] not in _PAUSED_AT:
        return False
    while frame is not None and frame is not opener:  # an exception passes through paused frames
        frame = frame.f_back
    return frame is None
