"""One inference server, whatever its protocol."""

import time
import urllib.parse
from collections.abc import Collection, Iterator
from typing import ClassVar, Literal, NamedTuple

from ..._base._errors import Error, StallError
from ..._base._waiting import Deadline
from ._http import Refusal, Server
from ._outlines import Outline

Running = Literal["wait", "keep", "abort"]
COMMON_TYPES = {
    name: name
    for name in ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}
_SECONDS_BETWEEN_TRIES = 0.2


class Status(NamedTuple):
    """A field is None if the server cannot tell."""

    is_paused: bool | None
    version: str | None


def rest(deadline: Deadline) -> None:
    """Between two tries, so that waiting does not load the server."""
    time.sleep(min(max(deadline.remaining(), 0), _SECONDS_BETWEEN_TRIES))
    deadline.check("another try")


class Engine(Server):
    types: ClassVar[dict[str, str]]  # those that it takes, and what each travels as
    cures: ClassVar[dict[int, str]] = {  # by HTTP status
        0: "check the URL, and that the server is running",
        401: "pass the server's key as api_key",
    }
    how_to_wake: ClassVar[str]

    def __init__(self, url: urllib.parse.SplitResult, api_key: str) -> None:
        super().__init__(url, api_key)
        # What `survey` finds:
        self.identity: object = None  # of its process, under whatever URL
        self.workers = 0
        self.workers_before = 0  # at other URLs, which it counts when it numbers its own
        self.workers_in_all = 0  # with those at other URLs
        self.model: tuple[str, str | None] | None = None  # a folder or a hub's name, and a revision
        # What a push has found and done:
        self.before = Status(None, None)
        self.is_held = False  # paused by us
        self.is_open = False  # for an update
        self.has_mark = False  # for its version

    def survey(self, deadline: Deadline) -> None:
        raise NotImplementedError

    def outline(self, deadline: Deadline) -> Outline | None:
        """What it tells of its model, for want of a checkpoint."""
        raise NotImplementedError

    def status(self, deadline: Deadline) -> Status:
        raise NotImplementedError

    def is_asleep(self, deadline: Deadline) -> bool:
        """Whether it has released the memory of its weights. Only a paused one is asked."""
        return False

    def pause(self, running: Running, deadline: Deadline) -> None:
        """Also flushes the caches, which stay empty until it resumes."""
        raise NotImplementedError

    def set_version(self, version: str, deadline: Deadline) -> bool:
        """Returns whether it can."""
        raise NotImplementedError

    def begin(self, deadline: Deadline) -> None:
        raise NotImplementedError

    def end(self, version: str | None, deadline: Deadline) -> None:
        raise NotImplementedError

    def resume(self, deadline: Deadline) -> None:
        raise NotImplementedError

    def objections_to_part(self, pushed: Collection[str], missing: list[str]) -> Iterator[str]:
        return iter(())

    def cure_for(self, refusal: Refusal) -> str:
        return self.cures.get(refusal.status, "")

    def survey_once_started(self, deadline: Deadline) -> None:
        last = None
        try:
            while True:
                try:
                    self.survey(deadline)
                    break
                except Refusal as refusal:
                    if not refusal.may_be_starting:
                        raise
                    last = refusal
                rest(deadline)
        except TimeoutError:
            if last is None:
                raise
            raise StallError(
                f"{deadline.caller}: timed out after {deadline.seconds:g} s waiting for a server "
                f"to start, and {last}; {self.cures[0]}"
            ) from None
        if type(self.workers) is not int or not 0 < self.workers < 1 << 20:
            raise Error(f"{deadline.caller}: {self.name} did not say how many workers it has")
