"""Where in the user's program a call is made."""

import sys
from types import FrameType

_GO_BETWEENS = ("ncclink", "torch", "cupy", "cupyx", "contextlib")


def place_of_call() -> str:
    """The file and line of the innermost frame that does not merely pass the call on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _GO_BETWEENS:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "no line of the program, on a thread of torch's"
