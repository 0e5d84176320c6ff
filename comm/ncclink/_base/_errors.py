"""The exceptions, and how warnings reach the user's own line."""

import os
import sys
import warnings
from types import FrameType
from typing import Any

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Error(RuntimeError):
    """The base of ncclink's errors. By itself, it means a CUDA failure or an ill-timed call."""

    __module__ = "ncclink"


class NcclError(Error):
    """NCCL returned an error. `code` is its `ncclResult_t`.

    The message ends with NCCL's latest warning, which may be older than this call.
    """

    __module__ = "ncclink"

    def __init__(self, code: int, message: str) -> None:
        RuntimeError.__init__(self, message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, str(self)), self.__dict__


class ClosedError(Error):
    """The communicator can no longer be used from here."""

    __module__ = "ncclink"


class UnsupportedError(Error):
    """The NCCL, the GPU or the other library lacks what was asked for."""

    __module__ = "ncclink"


class LibraryError(Error):
    """A library is missing or unusable, or two copies of NCCL would meet."""

    __module__ = "ncclink"


class StallError(TimeoutError, Error):
    """A call did not finish in time. The message says what is known about each rank at fault.

    `call` is the name of this rank's call. `missing` is the ranks that hold it up, ready for
    `shrink`. It is empty if no rank can be blamed or the others have gone on without this one, and
    None if they cannot be asked.

    Where NCCL itself notices that a peer has gone, it comes at once, and is an `NcclError` too. A
    timeout of `shrink`, or while the ranks connect or wait for each other to close, is a plain
    `TimeoutError`.
    """

    __module__ = "ncclink"
    call: str | None = None
    missing: tuple[int, ...] | None = None


class LostPeerError(StallError, NcclError):
    """NCCL itself noticed that a peer is gone or disagrees, before any timeout."""


def is_unexplained(error: BaseException) -> bool:
    """Whether it came from a deadline or from outside, so that NCCL may still be running."""
    return not isinstance(error, Error) or type(error) is StallError


class MismatchError(Error, ValueError):
    """The ranks made different calls, or have settings that cannot work together.

    The message names the first call on which two ranks differed, if that is among their latest 256.
    It shows the call as NCCL got it, with complex numbers as pairs, and bool as bytes. Without
    NCCLINK_CHECK, every later call raises it too, and `close` aborts the communicator.
    """

    __module__ = "ncclink"


class MissingPackageError(LibraryError, ImportError):
    """An adapter's package is not installed."""


def missing_package(adapter: str, package: str, install: str) -> MissingPackageError:
    return MissingPackageError(
        f"ncclink.{adapter} needs {package}, which cannot be imported; install {install}"
    )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
