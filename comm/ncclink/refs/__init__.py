"""References to local values, and moving those values between ranks."""

from ._fetching import fetch
from ._ref import Ref, of_module
from ._sharing import release, share

__all__ = ["Ref", "fetch", "of_module", "release", "share"]
