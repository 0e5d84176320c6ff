"""Whether a push is the model that the servers have, and all of it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from ..._arrays._views import View
from ..._base._waiting import Deadline
from ..._transfer._agreement import abridged
from ..._transfer._memory import are_equal
from ._checkpoints import Checkpoint, Shapes, on_this_machine
from ._engine import Engine
from ._layers import is_embedding, is_head
from ._servers import Servers


class Reference(Protocol):
    """A description of a server's model."""

    origin: str
    cure: str  # for its objections
    is_tied: bool  # whether the head is the embedding
    has_head: bool  # under a name of its own

    @property
    def needed(self) -> Sequence[str]: ...
    def objections(self, pushed: Shapes) -> Iterator[str]: ...
    def missing(self, pushed: Shapes) -> list[str]: ...


class _EarlierPush:
    origin, cure = "the push before", "for another model, make a new client"
    is_tied = has_head = False

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self.needed = shapes, list(shapes)

    def objections(self, pushed: Shapes) -> Iterator[str]:
        for name, shape in pushed.items():
            if self._shapes.get(name, shape) != shape:
                yield f"{name!r} has the shape {shape}, but had {self._shapes[name]}"

    def missing(self, pushed: Shapes) -> list[str]:
        return [name for name in self.needed if name not in pushed]


def _refusal(opening: str, lines: Iterable[str], cure: str) -> ValueError:
    listed = "".join(f"\n  {line}" for line in abridged(list(lines)))
    return ValueError(f"push: {opening}:{listed}\n{cure}")


class Knowledge:
    """What a client has learned of its servers' model. It lasts from push to push."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._given, self._earlier = checkpoint, list[Reference]()
        self._found: dict[Engine, tuple[object, Reference | None]] = {}
        self.unsettled: set[str] = set()  # the names of pushes that failed after they had begun
        self.is_unsettled_known = True  # a generator that failed has not told all its names

    def references(self, servers: Servers, deadline: Deadline) -> list[Reference]:
        if self._given is not None:
            return [self._given]

        def find(engine: Engine) -> None:
            key = engine.identity, engine.model
            if engine not in self._found or self._found[engine][0] != key:
                checkpoint = on_this_machine(*engine.model) if engine.model else None
                self._found[engine] = key, checkpoint or engine.outline(deadline)

        servers.on_each(find, deadline, "describe its model", "pass checkpoint=")
        found = [each for _, each in self._found.values()]
        is_exact = all(isinstance(each, Checkpoint) for each in found)
        unique = {each.origin: each for each in found if each is not None}
        return [*unique.values(), *([] if is_exact else self._earlier)]

    def note_success(self, pushed: Shapes, partial: bool) -> None:
        self._earlier = self._earlier if partial else [_EarlierPush(pushed)]
        self.unsettled, self.is_unsettled_known = set(), True

    def note_failure(self, pushed: Iterable[str], are_all: bool, error: BaseException) -> None:
        """A name that the server quotes may be what it refused, so the next push can do without."""
        quoted = re.findall(r"\w+(?:\.\w+)*", getattr(error, "reason", ""))
        self.unsettled |= set(pushed) - set(quoted)
        self.is_unsettled_known &= are_all and not set(pushed).intersection(quoted)


class Comparison:
    """Of one push with what is known."""

    def __init__(
        self, servers: Servers, knowledge: Knowledge, partial: bool, deadline: Deadline
    ) -> None:
        self._servers, self._partial = servers, partial
        self._references = knowledge.references(servers, deadline)
        self._unsettled = knowledge.unsettled if partial or not self._references else set()
        if partial and (servers.has_unknown_changes or not knowledge.is_unsettled_known):
            raise ValueError(
                "push: an earlier push has left the weights partly written; push the whole model, "
                "without partial=True"
            )
        # Each server has the one or the other, so without a word on it we go by the source.
        told = [each for each in self._references if each.is_tied or each.has_head]
        self.is_tied = any(each.is_tied for each in told) if told else None
        self.has_head = any(each.has_head for each in told)
        self.needed = [] if partial else [n for each in self._references for n in each.needed]

    def check_some(self, pushed: Shapes) -> None:
        for each in self._references:
            if lines := list(each.objections(pushed)):
                raise _refusal(f"the source does not fit {each.origin}", lines, each.cure)

    def check_all_have_come(self, pushed: Shapes) -> None:
        if not pushed:
            raise ValueError("push: the source has no tensors, or rename leaves out every one")
        for each in self._references:
            missing = each.missing(pushed)
            if missing and not self._partial:
                cure = "to update only a part of the model, pass partial=True"
                raise _refusal(f"the source lacks what {each.origin} has", map(repr, missing), cure)
            for engine in self._servers.engines if missing else ():
                if lines := list(engine.objections_to_part(pushed, missing)):
                    raise _refusal(
                        "a server cannot take this part", lines, "push more of the model"
                    )
        if left := sorted(self._unsettled - pushed.keys()):
            opening = "a push that failed has left the weights partly written, and this one lacks"
            raise _refusal(opening, map(repr, left), "push all of them again")


class Tie:
    """A server that ties its head to its embedding ignores a head, so that must be the same."""

    def __init__(self, is_tied: bool, sends_head: bool) -> None:
        self._is_tied, self._sends_head = is_tied, sends_head
        self._head: tuple[str, View] | None = None
        self._embedding: tuple[str, View] | None = None
        self._is_settled = not is_tied

    def sends(self, name: str) -> bool:
        return self._sends_head or not (self._is_tied and is_head(name))

    def expect(self, names: Iterable[str]) -> None:
        """If no head is to come, the embedding need not be kept for it."""
        self._is_settled |= not any(map(is_head, names))

    def see(self, name: str, view: View) -> None:
        if self._is_settled:
            return
        if is_head(name):
            self._head = name, view
        elif is_embedding(name):
            self._embedding = self._embedding or (name, view)
        if self._head and self._embedding:
            if not are_equal(self._head[1], self._embedding[1]):
                raise ValueError(
                    f"push: the server ties {self._head[0]!r} to {self._embedding[0]!r}, but the "
                    "source's two differ; serve a checkpoint whose tie_word_embeddings is false"
                )
            self._head, self._embedding, self._is_settled = None, None, True

    def check_settled(self) -> None:
        if self._head is not None:
            raise ValueError(
                f"push: the server ties {self._head[0]!r} to its embedding, so push the embedding"
            )
