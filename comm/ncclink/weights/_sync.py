"""One rank's way through a weight sync.

The senders offer a batch, all ranks plan it, and it moves in steps. A whole source is one batch,
and without an iterator a batch is one step. Each stage opens with a round of agreement, so that
any rank's mistake is raised on all of them, and the communicator stays usable.
"""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from .._arrays._kind import Unreadable
from .._arrays._views import View
from .._base._arguments import show
from .._base._waiting import Timeout
from .._calls._channel import Channel
from .._communicator import Communicator, open_handle
from .._transfer import _plain
from .._transfer._agreement import Agreement, abridged
from .._transfer._memory import are_equal, new_view
from .._transfer._plans import PlanCache
from ._descriptions import Held, Offer, Wish, read_offer, read_wish
from ._destination import Destination
from ._holdings import Holdings
from ._planning import Batch, Planner, Step
from ._replicas import compare
from ._source import Rename, Source

Progress = Callable[[int, int | None], object]
Arrivals = list[tuple[str, Any]]
_PARTLY_WRITTEN = "the receivers' model is partly written"


class _Abandoned(Exception):
    """The iterator was closed, and the peers know."""


class _Plan(NamedTuple):
    """A sync that was one batch."""

    form: object
    description: object
    batch: Batch
    twins: dict[str, str]


class Sync:
    def __init__(
        self, comm: Communicator, caller: str, timeout: Timeout, progress: Progress | None
    ) -> None:
        self._handle, self._caller = open_handle(comm, caller), caller
        self._agreement = Agreement(self._handle, comm, caller, timeout, "weights")
        self._agreement.aftermath = "nothing was written"
        self._problems, self._progress = self._agreement.problems, progress
        self._source: Source | None = None
        self._destination: Destination | None = None
        self._holdings = Holdings("source", comm.device, self._problems)
        self._planner: Planner | None = None
        self._twins: dict[str, str] = {}
        self._made: dict[str, View] = {}  # the arrays that stand in for a destination
        self._extra_states: dict[str, Any] = {}
        self._checksums: dict[str, int] = {}
        self._done = 0
        self._total: int | None = None
        self.iterates = False
        self.whole_offer: dict[str, Held] | None = None  # of all senders, if it is one batch
        self.on_device = False  # whether arrays arrive there, wherever the senders have them
        self.check_offer: Callable[[Offer], Iterator[str]] = lambda _: iter(())
        if progress is not None and not callable(progress):
            self._problems.add(f"progress must be a function, not {show(progress)}", True)

    def send_from(
        self, source: object, dtype: object, rename: Rename | None, check_replicas: bool = True
    ) -> None:
        with self.collecting():
            self._source = Source(source, dtype, rename, _flag("check_replicas", check_replicas))

    def receive_into(self, into: object, partial: bool) -> None:
        self.iterates = into is None
        with self.collecting():
            if _flag("partial", partial) and into is None:
                raise TypeError("partial=True takes the names that into has, so pass into")
            if into is not None:
                self._destination = Destination(into, partial, self._handle.device, self._problems)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        with self._problems.collected(self._caller):
            yield

    @contextlib.contextmanager
    def _reserved(self) -> Iterator[None]:
        """While the user's code runs, the peers wait in a call that no other may be paired with."""
        handle, usual = self._handle, self._handle.is_alive
        reason = (
            f"weights.{self._caller} is not over; finish or close its iterator before any other "
            "call on this communicator"
        )
        handle.is_alive = lambda: (usual is None or usual()) and reason
        try:
            yield
        finally:
            handle.is_alive = None if handle.closed else usual

    def run(self) -> Generator[Arrivals, None, None]:
        """Yields what arrives, if this rank `iterates`. It keeps no list that it has yielded."""
        with self._agreement.whole_call():
            try:
                last = yield from self._batches()
                self._finish()
            except _Abandoned:
                return
            except (TypeError, ValueError) as refusal:
                own = refusal.__cause__
                if own is None or isinstance(own, TypeError | ValueError):
                    raise
                own.add_note(str(refusal))  # from the user's own code, which may expect it back
                raise own from own.__cause__
            finally:
                self._holdings.views, self._made, self._destination = {}, {}, None
        if last:
            yield last

    def _batches(self) -> Generator[Arrivals, None, Arrivals]:
        """Returns the last arrivals, for which no peer needs to wait."""
        arrivals: Arrivals = []
        while True:
            batch = self._agree()
            if self.iterates:
                arrivals += [(name, _plain.decode(sent)) for name, sent in batch.data.items()]
            elif self._destination is not None:
                self._extra_states |= {n: _plain.decode(sent) for n, sent in batch.data.items()}
            for step in batch.steps:
                if arrivals:
                    yield from self._hand_over(arrivals)
                arrivals = self._move(step)
            if batch.is_last:
                return arrivals
            if arrivals:
                yield from self._hand_over(arrivals)
                arrivals = []

    def _hand_over(self, arrivals: Arrivals) -> Iterator[Arrivals]:
        try:
            with self._reserved():
                yield arrivals
        except GeneratorExit:
            self._problems.add("the loop over the tensors was left before its end")
            if sys.is_finalizing():
                raise
            self._agreement.withdraw()
            raise _Abandoned from None
        finally:
            arrivals.clear()

    def _describe(self) -> tuple[Offer | None, Wish | None]:
        offer = self._source.offer(self._holdings, self._problems) if self._source else None
        for line in self.check_offer(offer) if offer else ():
            self._problems.add(line, is_type_error=True)
        if self._planner is not None:
            return offer, None
        wish = self._destination.wish(self._problems) if self._destination else None
        return offer, Wish(None, []) if self.iterates else wish

    def _agree(self) -> Batch:
        agreement, source = self._agreement, self._source
        form: object = None
        description: object = None
        cache = PlanCache[_Plan](agreement, "weights")
        is_first = self._planner is None
        kept = cache.latest if is_first else None
        self._holdings.views = {}  # before the source makes its next arrays
        with self.collecting():
            if source is not None and not self._problems.lines:
                with self._reserved():
                    self._holdings = source.read(self._handle.device, self._problems)
            ours = self._destination and is_first and self._destination.form()
            form = source and source.form(self._holdings), ours, self.iterates
            description = kept.description if kept and kept.form == form else self._describe()
        with agreement.turn() as channel:
            if is_first:
                fits = kept and not self._problems.lines and _is_same(kept.description, description)
                cache.agree(bool(fits))
                kept = cache.latest
            if kept is not None:
                cache.keep(kept._replace(form=form))
                batch, self._twins = kept.batch, kept.twins
            else:
                messages = agreement.round(message=description).messages
                batch = self._plan(messages)
                if is_first and batch.is_last:
                    identity = hashlib.blake2b(repr(messages).encode()).digest()
                    cache.keep(_Plan(form, description, batch, self._twins), identity)
            compare(agreement, channel, batch.comparison, self._holdings.views, self._checksums)
        if is_first and batch.is_last:
            self.whole_offer = batch.offered
        if batch.is_last and not self._done:
            self._total = sum(step.transfer.size for step in batch.steps)
        with self.collecting():
            for first, second in batch.must_equal:
                if not are_equal(self._holdings.views[first], self._holdings.views[second]):
                    self._problems.add(_untied(first, second))
        return batch

    def _plan(self, messages: dict[int, Any]) -> Batch:
        agreement, offers, wishes = self._agreement, dict[int, Offer](), dict[int, Wish]()
        for rank in range(self._handle.size):
            offer, wish = agreement.read(rank, _read_description, messages.get(rank))
            offers |= {rank: offer} if offer else {}
            wishes |= {rank: wish} if wish else {}
        if self._planner is None:
            if not offers or not wishes:
                raise self._refusal([f"no rank calls {'receive' if offers else 'send'}"])
            self._planner = Planner(self._handle.rank, self._handle.size, wishes)
            self._twins = self._planner.twins
        batch = self._planner.add(offers)
        if self._planner.problems:
            raise self._refusal(self._planner.problems)
        return batch

    def _refusal(self, lines: list[str]) -> Exception:
        self._agreement.round()  # a rank that failed while it planned says so here
        return self._agreement.refusal(abridged(lines))

    def _move(self, step: Step) -> Arrivals:
        agreement, destination = self._agreement, self._destination
        sources, needs_pieces = self._holdings.views, False
        with agreement.turn() as channel:
            with self.collecting():
                self._make(step)
                targets = (destination.holdings.views if destination else {}) | self._made
                if not self._problems.lines:
                    needs_pieces = step.transfer.prepare(channel, sources, targets)
            in_pieces = agreement.round(flag=needs_pieces).any_flag
            agreement.state = _PARTLY_WRITTEN
            agreement.aftermath = f"{_PARTLY_WRITTEN}, so send it again on a new communicator"
            self._transfer(step, channel, targets, in_pieces)
        if self.iterates:
            return [(name, self._made.pop(name).array) for name in step.complete]
        return []

    def _transfer(
        self, step: Step, channel: Channel, targets: dict[str, View], in_pieces: bool
    ) -> None:
        report = self._report if self._progress else None
        with self._agreement.in_step():
            try:
                step.transfer.run(channel, self._holdings.views, targets, in_pieces, report)
            finally:
                if self._destination is not None:
                    self._destination.note_overwritten()
        self._done += 0 if report else step.transfer.size

    def _make(self, step: Step) -> None:
        for name, spec in step.new.items():
            try:
                spec = spec._replace(on_host=False) if self.on_device else spec
                self._made[name] = new_view(spec, self._handle.device)
            except Unreadable as problem:
                self._problems.add(f"{name!r} {problem}", is_type_error=True)

    def _report(self, size: int) -> None:
        self._done += size
        if self._progress is not None and not self._problems.lines:
            with self.collecting(), self._reserved():  # the peers hear of an error afterwards
                self._progress(self._done, self._total)

    def _finish(self) -> None:
        """No rank returns until all have their weights."""
        if self._destination is not None and not self._problems.lines:
            with self.collecting():
                for name, first in self._twins.items():
                    if not are_equal(self._made.pop(name), self._destination.holdings.views[first]):
                        self._problems.add(_untied(first, name))
                made = {name: view.array for name, view in self._made.items()}
                self._destination.finish(self._extra_states | made)
        with self._agreement.turn():
            self._agreement.round(is_last=True)


def _flag(argument: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{argument} must be True or False, not {show(value)}")
    return value


def _is_same(first: Any, second: Any) -> bool:
    """Of two descriptions. To `==`, the extra states True, 1 and 1.0 are one."""
    return first == second and (first[0] is None or repr(first[0].data) == repr(second[0].data))


def _read_description(sent: Any) -> tuple[Offer | None, Wish | None]:
    offer, wish = sent
    return None if offer is None else read_offer(offer), None if wish is None else read_wish(wish)


def _untied(first: str, second: str) -> str:
    return (
        f"into ties {second!r} to {first!r}, but their values differ; untie them, or leave one out "
        "with rename"
    )
