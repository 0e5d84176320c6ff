"""The steps of a push on all servers together, and the way back from a failure.

While a push writes to a server, that server is paused and has a mark for its weight version. So
any client can tell a pause that a push has left behind from one that the user wants, and a push
notices when another has taken the server from it.
"""

import contextlib
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..._arrays._views import View
from ..._base._errors import Error
from ..._base._waiting import Deadline
from ._engine import Engine, Running
from ._http import Patience, Refusal, Requests
from ._link import Link

CLEAN_UP_SECONDS = 5.0
_MARK = "incomplete-push-"


def is_mark(version: str | None) -> bool:
    return version is not None and version.startswith(_MARK)


class Servers:
    def __init__(
        self, engines: list[Engine], link_kind: type[Link[Any]], device: int, seconds: float
    ) -> None:
        self.engines, self._link_kind = engines, link_kind
        self._device, self._seconds = device, seconds
        self._mark = _MARK + secrets.token_hex(8)
        self._link: Link[Any] | None = None
        self._has_pushed = False
        self.is_mixed = False  # by a push of ours

    @property
    def has_unknown_changes(self) -> bool:
        """Whether a push has left its mark, and we cannot say what it has written."""
        marks = set(filter(is_mark, (engine.before.version for engine in self.engines)))
        return bool(marks - {self._mark} if self.is_mixed else marks)

    @property
    def is_connected(self) -> bool:
        return self._link is not None

    @contextlib.contextmanager
    def step(self, caller: str) -> Iterator[Deadline]:
        """Gives the deadline for one wait of the other ranks. Requests do not outlive it."""
        patience = Patience(caller, self._seconds)
        try:
            yield patience
        except BaseException:
            if self._link is not None:
                self._link.await_exchange(CLEAN_UP_SECONDS)
            raise
        finally:
            patience.has_ended = True

    def on_each(self, work: Callable[[Engine], object], deadline: Deadline, *words: str) -> None:
        """`words` are what is awaited, and the cure for a timeout."""
        Requests(self.engines, work, deadline).wait(*words)

    def survey(self, deadline: Deadline) -> None:
        """At each push, since a server may have been restarted."""
        self.on_each(lambda engine: engine.survey_once_started(deadline), deadline)
        seen: dict[str, Engine] = {}
        listed = Counter[int]()
        for engine in self.engines:
            first = seen.setdefault(repr(engine.identity or engine.place or engine.name), engine)
            if first is not engine:
                raise ValueError(
                    f"{deadline.caller}: {first.name} and {engine.name} are the same server"
                )
            listed[engine.workers_in_all] += engine.workers
        offsets = self._link_kind(self.engines, self._device).offsets
        for engine in self.engines:
            whole = engine.workers_in_all
            if offsets[engine] < 1 or (whole and listed[whole] % whole):
                raise ValueError(
                    f"{deadline.caller}: {engine.name} has {engine.workers} of the {whole} workers "
                    "of a data-parallel server; list the URLs of all its ranks"
                )

    def _read_status(self, deadline: Deadline) -> None:
        def read(engine: Engine) -> None:
            engine.before = engine.status(deadline)
            engine.is_held &= engine.before.is_paused is not False

        self.on_each(read, deadline)

    def try_out(self, deadline: Deadline) -> None:
        """Finds a missing flag or another NCCL now, and not after the first step of training."""
        self._read_status(deadline)
        if not any(each.before.is_paused for each in self.engines):  # perhaps by a push under way
            self._connect(deadline)
            self._disconnect(self.engines, deadline.caller)

    def require_awake(self, deadline: Deadline) -> None:
        def check(engine: Engine) -> None:
            is_paused, version = engine.before
            if is_paused and (
                not (engine.is_held or is_mark(version)) or engine.is_asleep(deadline)
            ):
                raise Error(
                    f"{deadline.caller}: {engine.name} is paused or asleep, and not because of a "
                    f"push that failed; {engine.how_to_wake}, and leave the pausing to push"
                )

        self._read_status(deadline)
        self.on_each(check, deadline)

    def _connect(self, deadline: Deadline) -> Link[Any]:
        link = self._link = self._link_kind(self.engines, self._device)
        link.invite(deadline)
        return link

    def _disconnect(self, engines: list[Engine], caller: str) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close(engines, Deadline(caller, min(self._seconds, CLEAN_UP_SECONDS)))

    def _require_own_mark(self, deadline: Deadline) -> None:
        def check(engine: Engine) -> None:
            if engine.status(deadline).version != self._mark:
                raise Error(
                    f"{deadline.caller}: {engine.name} was restarted, or another client began to "
                    "push to it; let one client push at a time"
                )

        Requests([each for each in self.engines if each.has_mark], check, deadline).wait()

    def _open(self, running: Running, deadline: Deadline) -> Link[Any]:
        def pause(engine: Engine) -> None:
            # On one that is paused already, nothing can finish.
            is_stopped = engine.is_held or engine.before.is_paused
            engine.is_held, engine.has_mark = True, False
            engine.pause("keep" if is_stopped and running == "wait" else running, deadline)
            engine.has_mark = engine.set_version(self._mark, deadline)

        def begin(engine: Engine) -> None:
            engine.is_open = True
            try:
                engine.begin(deadline)
            except Refusal as refusal:
                if "already" not in refusal.reason:
                    engine.is_open = not refusal.status
                    raise
                self.is_mixed = True  # by a push that failed, or a trainer that died
                with contextlib.suppress(Refusal):
                    engine.end(None, deadline)
                engine.begin(deadline)

        self.require_awake(deadline)
        draining = "finish its requests", "pass a longer timeout, or running='keep'"
        self.on_each(pause, deadline, *draining if running == "wait" else ["pause"])
        self._require_own_mark(deadline)
        link = self._connect(deadline)
        self.on_each(begin, deadline, "begin the update")
        return link

    def update(
        self, views: Mapping[str, View], running: Running, version: str | None, deadline: Deadline
    ) -> None:
        """The request with a `version` is the last, after which the servers go back to work."""
        link = self._link or self._open(running, deadline)
        self._require_own_mark(deadline)
        self.is_mixed = True
        link.update(views, version, deadline)
        if version is None:
            return

        def end(engine: Engine) -> None:
            engine.is_open = False
            engine.end(version, deadline)

        self._require_own_mark(deadline)  # or we would end another's update, and resume amid it
        self.on_each(end, deadline, "end the update")
        self.is_mixed, self._has_pushed = False, True
        for engine in self.engines:
            engine.before = engine.before._replace(version=version)
        self._disconnect(self.engines, deadline.caller)
        self.on_each(lambda engine: self._resume(engine, deadline), deadline, "resume")

    @staticmethod
    def _resume(engine: Engine, deadline: Deadline) -> None:
        engine.resume(deadline)
        engine.is_held = False

    def _restore(self, engine: Engine, ours: list[Engine], deadline: Deadline) -> None:
        """If its weights are known to be whole, the server goes back to work."""
        was_paused, version = engine.before
        now = engine.status(deadline).version
        if is_mark(now) and now != self._mark and (engine.has_mark or now != version):
            engine.is_held = engine.is_open = False  # it is the other client's
            return
        ours.append(engine)
        if self.is_mixed:
            engine.set_version(self._mark, deadline)  # it may have ended its update already
        elif not is_mark(version) and (was_paused is not None or self._has_pushed):
            if engine.is_open:
                engine.end(None, deadline)  # which it refuses if beginning has changed its weights
                engine.is_open = False
            if now == self._mark and version is not None:
                engine.set_version(version, deadline)
            self._resume(engine, deadline)

    def recover(self, error: BaseException, caller: str) -> None:
        """After a failure. Adds to `error` what became of the servers, and what to do."""
        deadline = Deadline(caller, min(self._seconds, CLEAN_UP_SECONDS))
        held = [engine for engine in self.engines if engine.is_held]
        ours = [engine for engine in self.engines if not engine.is_held]
        if self._link is not None:
            self._link.abort()
        with contextlib.suppress(Error):
            Requests(held, lambda engine: self._restore(engine, ours, deadline), deadline).wait()
        self._disconnect(ours, caller)
        advice = [self.engines[0].cure_for(error)] if isinstance(error, Refusal) else []
        if any(engine.is_held for engine in held):
            advice.append(
                "the weights are partly written, so generation stays paused until a push succeeds"
                if self.is_mixed
                else "generation may stay paused until a push succeeds"
            )
        if isinstance(error, Error | TimeoutError | TypeError | ValueError):
            opening = f"{caller}: " * isinstance(error, Refusal)
            error.args = ("; ".join(filter(None, [f"{opening}{error}".rstrip("."), *advice])),)
        elif advice:
            error.add_note(f"{caller}: {advice[0]}")
