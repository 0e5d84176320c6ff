"""Compares a rank's ledger with the others', and makes every rank fail once they differ.

The rank that finds a difference tells all the others, and only then fails itself. So a rank that
sees a peer leave over one can always learn why.

Once a second, a thread compares each rank's new calls with those of its next rank and its peers. A
rank that has new transfers with more than eight peers takes them in turns. A barrier is one byte,
and then the sum of all fingerprints if every rank is ours. Only if that shows a difference does
each rank ask all the others, as it does at the close. Both wait five seconds at most for an answer.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from .._base._errors import MismatchError, NcclError
from .._base._waiting import Deadline, start_thread
from .._handle._handle import Handle
from .._handle._history import ACTIVE
from .._handle._ledger import Ledger
from ._differences import Comparison, Standing, read_standing
from ._directory import Directory
from ._history_client import Silence
from ._statements import Statement

_PERIOD, _TICK = 1.0, 0.2  # seconds between comparisons, and between looks for news
_ANSWER_TIME = 0.5
_LONGEST_WAIT = 5.0  # for the other ranks to reach a barrier or their close
_MOST_NEIGHBOURS, _MOST_PEERS = 4, 8  # that one round asks about collectives, and about transfers
_CLOSING = 2**64 - 1  # the stage after every barrier
_LONGEST_TEXT = 2000
_TOPIC = "mismatch"


class Referee:
    """One for each rank of a communicator. It keeps no handle alive.

    `verdict` is None until the ranks are known to disagree, and then says how.
    """

    def __init__(self, ledger: Ledger, directory: Directory | None) -> None:
        self.ledger, self.directory, self.handles = ledger, directory, weakref.WeakSet[Handle]()
        self.verdict: str | None = None
        self.was_raised = False
        self.is_among_ours = False  # no rank can be another library, so a barrier may carry more
        self._comparisons: dict[int, Comparison] = {}
        self._not_awaited: set[int] = set()  # ranks that were once waited for in vain
        self._notes_read = self._entries_compared = self._entries_at_barrier = self._last_peer = 0
        self._due: float | None = None

    def error(self, message: str) -> MismatchError:
        self.was_raised = True
        return MismatchError(message)

    def require_agreement(self, caller: str) -> None:
        if self.verdict is not None:
            raise self.error(f"{caller}: {self.verdict}")

    def raise_if_unreported(self, caller: str) -> None:
        """For the end of a communicator, which is the last chance."""
        self.listen()
        if not self.was_raised:
            self.require_agreement(caller)

    def is_active(self) -> bool:
        return self.directory is not None and self.directory.served.history.state == ACTIVE

    def is_ready(self) -> bool:
        """Whether the ranks know each other."""
        return self.directory is not None

    # ---- Hearing and telling ----

    def listen(self) -> None:
        """Reads what other ranks have left with this one."""
        if (directory := self.directory) is None or self.verdict is not None:
            return
        if (notes := directory.served.notes_taken) != self._notes_read and self.is_ready():
            if directory.served.has_heard_remarks:  # else it need not read every rank's note
                self._hear(directory, directory.heard().values())
            self._notes_read = notes

    def inquire(self) -> None:
        """After a failure, which a difference may have caused that this rank has yet to hear of."""
        self.listen()
        if self.verdict is None and self.directory is not None and self.is_ready():
            self._compare(self.directory, None)

    def explain(self, error: BaseException) -> MismatchError | None:
        """The error to raise in place of a timeout or a failure that a mismatch has caused."""
        if isinstance(error, NcclError):
            self.inquire()
        self.listen()
        caller = str(error).partition(":")[0]
        return None if self.verdict is None else self.error(f"{caller}: {self.verdict}")

    def _hear(self, directory: Directory, statements: Iterable[Statement | Silence]) -> None:
        for each in statements:
            match each.remarks.get(_TOPIC) if isinstance(each, Statement) else None:
                case [era, str(text)] if era == self.ledger.era:
                    return self._fail(directory, text[:_LONGEST_TEXT], False)

    def _fail(self, directory: Directory, text: str, is_news: bool) -> None:
        if self.verdict is not None:
            return
        directory.publish(_TOPIC, [self.ledger.era, text])
        if is_news:
            self._ask(directory, None)
        self.verdict = text
        for handle in list(self.handles):
            handle.mark_mismatched(self.error, text)

    @staticmethod
    def _ask(directory: Directory, ranks: Iterable[int] | None) -> dict[int, Statement | Silence]:
        try:
            return directory.ask(ranks, _ANSWER_TIME)
        except OSError:  # such as a lack of descriptors, which must not fail a correct program
            return {}

    # ---- Comparing ----

    def _compare(self, directory: Directory, ranks: list[int] | None) -> dict[int, Standing | None]:
        """Gives None for a rank that may answer later, and leaves out one that will not."""
        ledger, standings = self.ledger, dict[int, Standing | None]()
        answers = self._ask(directory, ranks)
        self._hear(directory, answers.values())
        if directory.is_complete:  # so one that does not know the communicator is about to
            standings |= dict.fromkeys(set(ranks or ()) - answers.keys())
        for rank, answer in sorted(answers.items()):
            if answer is Silence.DEAD or self.verdict is not None:
                continue
            standing = read_standing(answer.excerpt) if isinstance(answer, Statement) else None
            if standing is not None and standing.era != ledger.era:
                standing = None
            standings[rank] = standing
            if isinstance(answer, Statement) and standing is not None:
                comparison = self._comparisons.setdefault(rank, Comparison(directory.rank, rank))
                if text := comparison.find_difference(ledger.excerpt(rank), answer.excerpt):
                    self._fail(directory, text, True)
        return standings

    def look(self, now: float) -> None:
        """One turn of the background. It asks nobody while all calls have been compared."""
        self.listen()
        if (directory := self.directory) is None or self.verdict is not None:
            return
        if self.ledger.number == self._entries_compared:
            return
        self._due = self._due or now + _PERIOD
        if now >= self._due and self.is_ready():
            entries = self.ledger.number
            is_done = self._compare_collectives(directory) & self._compare_transfers(directory)
            self._due = None if is_done else now + _PERIOD
            self._entries_compared = entries if is_done else self._entries_compared

    def _is_done(self, rank: int, standings: dict[int, Standing | None], has_all: bool) -> bool:
        standing = standings.get(rank)
        if standing is None:
            return rank not in standings
        return has_all or standing.has_ended or standing.has_left

    def _compare_collectives(self, directory: Directory) -> bool:
        """With the next rank, and with those after it while they cannot vouch for every fact."""
        made, is_done = self.ledger.collectives, True
        for step in range(1, min(directory.size, 1 + _MOST_NEIGHBOURS)) if made else ():
            rank = (directory.rank + step) % directory.size
            comparison = self._comparisons.setdefault(rank, Comparison(directory.rank, rank))
            if comparison.collectives < made:
                standings = self._compare(directory, [rank])
                is_done &= self._is_done(rank, standings, comparison.collectives >= made)
                if (standing := standings.get(rank)) is None or standing.has_ended:
                    continue
            if not comparison.is_partial:
                break
        return is_done

    def _compare_transfers(self, directory: Directory) -> bool:
        """With the peers of this rank's new transfers, which take turns if there are many."""
        made = self.ledger.transfers()

        def has_all(rank: int) -> bool:
            return rank in self._comparisons and self._comparisons[rank].transfers >= made[rank]

        peers = [rank for rank in made if not has_all(rank)]
        peers.sort(key=lambda rank: (rank - self._last_peer - 1) % directory.size)
        if not (asked := peers[:_MOST_PEERS]):
            return True
        standings, self._last_peer = self._compare(directory, asked), asked[-1]
        return asked == peers and all(self._is_done(r, standings, has_all(r)) for r in asked)

    # ---- Barriers and the close ----

    def pass_barrier(self) -> None:
        """For one at which nothing is left to compare, or nothing can be."""
        self.ledger.arrive(self.ledger.arrived + 1)
        self.ledger.settle()

    def compare_at_barrier(self, deadline: Deadline) -> None:
        ledger = self.ledger
        if self.directory is None or (
            ledger.has_ended and ledger.number == self._entries_at_barrier
        ):
            self.pass_barrier()
        else:
            ledger.arrive(ledger.arrived + 1)
            self._entries_at_barrier = ledger.number
            self.compare_with_all(deadline)
        self.listen()
        self.require_agreement(deadline.caller)

    def begin_close(self) -> None:
        """Before the history says that this rank has left, so that the others still wait for it."""
        self.ledger.arrive(_CLOSING)

    def compare_with_all(
        self, deadline: Deadline | None, give_up: Callable[[], bool] = lambda: False
    ) -> None:
        """Compares with each rank once it has come as far, and then waits until each has done so
        too, since only they can see what differs between them. Without a deadline it never waits.

        A rank that is late or out of reach is no reason to fail, so the wait is short.
        """
        if (directory := self.directory) is None:
            return
        seconds = min(_LONGEST_WAIT, max(deadline.remaining(), 0) / 2) if deadline else 0
        patience, stage = Deadline("", seconds), self.ledger.arrived

        def await_ranks(ranks: list[int], is_there: Callable[[Standing], bool]) -> list[int]:
            """Returns those that are there, and have yet to settle."""
            unsettled, asked = [], ranks
            while ranks and self.verdict is None:
                standings, late = self._compare(directory, asked), []
                for rank, each in standings.items():
                    if each and (each.has_ended or (each.has_left and each.arrived != _CLOSING)):
                        continue
                    if each is None or not is_there(each):
                        late.append(rank)
                    elif each.settled < stage:
                        unsettled.append(rank)
                ranks = late + ranks[len(asked) :]
                asked = ranks[:_MOST_PEERS]
                if late and (give_up() or patience.remaining() <= 0):
                    self._not_awaited.update(late)
                    break
                if late:
                    time.sleep(min(max((seconds - patience.remaining()) / 4, 1e-4), _TICK / 4))
                self.listen()
            return unsettled

        try:
            others = sorted(set(range(directory.size)) - {directory.rank} - self._not_awaited)
            unsettled = await_ranks(others * self.is_ready(), lambda each: each.arrived >= stage)
        finally:
            self.ledger.settle()
        if directory.size > 2 and seconds:
            await_ranks(unsettled, lambda each: each.settled >= stage)
        self.listen()


class _Background:
    """One thread for all referees."""

    def __init__(self) -> None:
        self._referees: list[weakref.ref[Referee]] = []
        self._changed, self._is_running = threading.Condition(), False

    def add(self, referee: Referee) -> None:
        with self._changed:
            self._referees.append(weakref.ref(referee))
            self._changed.notify()
            if not self._is_running:
                self._is_running = start_thread(self._run, "ncclink-referee") is not None

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._referees)
            time.sleep(_TICK)
            for reference in list(self._referees):
                if not self._visit(reference()):
                    with self._changed:
                        self._referees = [each for each in self._referees if each is not reference]

    @staticmethod
    def _visit(referee: Referee | None) -> bool:
        """Returns whether to come again."""
        try:
            if referee is None or referee.verdict is not None or not referee.is_active():
                return False
            referee.look(time.monotonic())
        except Exception:
            logging.getLogger("ncclink").exception("the ranks' calls could not be compared")
            return False
        if referee.verdict is not None:  # the program may be stuck where it makes no call
            logging.getLogger("ncclink").error("%s", referee.verdict)
        return True


_background = _Background()
os.register_at_fork(after_in_child=lambda: _Background.__init__(_background))
compare_in_background = _background.add


def appoint_referee(handle: Handle) -> None:
    """For a handle of our own, once it has its directory."""
    if handle.directory is not None and handle.size > 1:
        handle.referee = referee = Referee(handle.history.ledger, handle.directory)
        referee.handles.add(handle)
        referee.is_among_ours = handle.directory.is_complete
        compare_in_background(referee)
