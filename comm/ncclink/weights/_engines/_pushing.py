"""A push, on every rank of the trainer: the first collects the tensors, and sends them on."""

import contextlib
import numbers
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self, cast, get_args

from ..._base import _adapters
from ..._base._arguments import show
from ..._base._errors import ClosedError, Error, StallError
from ..._base._waiting import Deadline, Timeout, run_on_helper
from ..._bindings import _nccl
from ..._communicator import Communicator, open_handle
from ..._transfer._agreement import Agreement
from .._descriptions import Offer
from .._source import Rename, WithBuffers
from .._sync import Progress, Sync
from ._checkpoints import read_checkpoint
from ._comparing import Knowledge
from ._delivery import Delivery, Options
from ._engine import Engine, Running
from ._http import read_servers
from ._layers import in_layers
from ._link import Link
from ._servers import CLEAN_UP_SECONDS, Servers, is_mark
from ._translation import Translation

_KINDS = (StallError, TimeoutError, TypeError, ValueError, Error)
_LONGEST_MESSAGE = 10_000


def _check_offer(offer: Offer) -> Iterator[str]:
    for name in offer.data:
        yield f"the extra state {name!r} is no array; leave it out with rename"


def _read_options(running: Any, partial: object, version: object) -> Options:
    if not isinstance(running, str) or running not in get_args(Running):
        raise ValueError(f"running must be 'wait', 'keep' or 'abort', not {show(running)}")
    if not isinstance(partial, bool):
        raise TypeError(f"partial must be True or False, not {show(partial)}")
    if isinstance(version, bool) or not isinstance(version, str | numbers.Integral):
        raise TypeError(f"version must be a str or an int, not {show(version)}")
    if version == "" or is_mark(str(version)):
        raise ValueError(f"version cannot be {version!r}")
    return Options(cast(Running, running), partial, str(version))


def _read_source(
    source: Any, dtype: object, rename: Rename | None
) -> tuple[tuple[object, object, Rename | None], Translation | None]:
    """The source, type and `rename` for the way to the first rank, and what that does after it."""
    if (state := _adapters.hooks_for(source).module_state(source)) is None:
        is_named = type(source) in (dict, OrderedDict) and all(type(n) is str for n in source)
        return (in_layers(source) if is_named else source, dtype, rename), None
    from ...torch._pretrained import checkpoint_form  # only a module shows that torch is there

    if (form := checkpoint_form(source)) is None:
        return (WithBuffers(in_layers(state.values), state.buffers), dtype, rename), None
    translation = Translation(form, dtype, rename)
    # Extra state is the trainer's own, and no part of what a server loads.
    values = {n: x for n, x in state.values.items() if not _adapters.is_extra_state(n)}
    ordered = WithBuffers(in_layers(values, form.plain_name), state.buffers)
    return (ordered, translation.senders_dtype, None), translation


class Pusher:
    _engine_kind: ClassVar[type[Engine]]
    _link_kind: ClassVar[type[Link[Any]]]
    _environment: ClassVar[Iterable[tuple[str, str]]] = ()  # unless the user has set them

    def __init__(
        self,
        urls: str | Iterable[str],
        *,
        group: object = None,
        checkpoint: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        timeout: Timeout = None,
    ) -> None:
        for name, value in self._environment:
            os.environ.setdefault(name, value)
        caller = type(self).__name__
        seconds = Deadline(caller, timeout).seconds
        self._servers: Servers | None = None
        self._knowledge, self._pushes = Knowledge(None), 0
        # The others wait for the first rank, which may wait for a server and then clean up.
        patience = seconds + 4 * CLEAN_UP_SECONDS
        if group is None:
            self._team = Communicator.create(1, 0, _nccl.unique_id(), timeout=patience)
        else:
            self._team = Communicator.from_process_group(group, timeout=patience)

        def connect() -> None:
            if self._team.rank != 0:
                return
            engines = read_servers(caller, self._engine_kind, urls, api_key)
            servers = self._servers = Servers(engines, self._link_kind, self._team.device, seconds)
            with self._recovering(caller), servers.step(caller) as deadline:
                if checkpoint is not None:
                    self._knowledge = Knowledge(
                        run_on_helper(
                            lambda _: read_checkpoint(caller, checkpoint), deadline, "checkpoint"
                        )
                    )
                servers.survey(deadline)
                servers.try_out(deadline)

        try:
            self._together(caller, connect)
        except BaseException:
            self._team.abort()
            raise

    @contextlib.contextmanager
    def _recovering(self, caller: str, deliveries: Iterable[Delivery] = ()) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for delivery in deliveries:
                delivery.note_failure(error)
            if self._servers is not None:
                self._servers.recover(error, caller)
            raise

    def _together(self, caller: str, work: Callable[[], None]) -> None:
        """The first rank's error is raised on all."""
        handle, failure, told = open_handle(self._team, caller), None, None
        agreement = Agreement(handle, self._team, caller, None, "outcome")
        with agreement.whole_call():
            try:
                work()
            except Exception as error:
                if handle.refusal is not None:
                    raise
                failure = error
                kind = next((n for n, each in enumerate(_KINDS) if isinstance(error, each)), -1)
                told = [kind, str(error)[:_LONGEST_MESSAGE]] if handle.rank == 0 else None
            with agreement.turn():
                heard = agreement.round(message=told).messages.get(0)
        is_refusal = failure is None or isinstance(failure, TypeError | ValueError)
        if heard is not None and handle.rank != 0 and is_refusal:
            raise agreement.read(0, lambda sent: _KINDS[sent[0]](str(sent[1])), heard)
        if failure is not None:
            raise failure

    def push(
        self,
        source: object,
        dtype: object = None,
        rename: Rename | None = None,
        *,
        running: Running = "wait",
        partial: bool = False,
        version: str | int | None = None,
        check_replicas: bool = True,
        progress: Progress | None = None,
    ) -> None:
        """Checks `source` against the servers' model, pauses them, replaces it, and resumes them.

        A transformers model goes with the names and the layout of its checkpoint, and a PEFT model
        with its adapters merged. Any other source must have those names. `partial` lets some be
        missing. `running` says what becomes of requests in progress: "wait" lets them finish,
        "keep" holds them and goes on with the new weights, and "abort" ends them. The servers
        report `version`, which by default counts the pushes. The rest is as for `send`.

        For a transformers model, fused experts are taken apart, a tied head goes once, and `rename`
        gets the checkpoint's names. Adapters on quantized weights, and learned prompts, are
        refused. So is a head that differs from the embedding, if the server ties the two.

        A generator is checked only as it is read, so a mistake after its first request leaves the
        servers paused. Let it yield each layer's tensors together. A layer is all that shares a
        name up to its first number, such as `model.layers.7`.

        The caches are flushed once. Several clients can take turns with one server; if one begins
        while another is writing, the earlier one stops with an error. A worker has no timeout
        inside NCCL, so Ctrl-C gives the request under way five seconds to end.
        """
        if self._team.closed:
            raise ClosedError(f"push: this {type(self).__name__} is closed")
        sync = Sync(self._team, "push", None, progress)
        sync.iterates, sync.on_device = self._team.rank == 0, not _nccl.is_host()
        sync.check_offer = _check_offer
        with sync.collecting():  # after an error, nothing arrives, and `run` raises on every rank
            options = _read_options(
                running, partial, self._pushes + 1 if version is None else version
            )
            arguments, translation = _read_source(source, dtype, rename)
            sync.send_from(*arguments, check_replicas)
        servers, begun = self._servers, list[Delivery]()

        def collect() -> None:
            with contextlib.closing(sync.run()) as steps, self._recovering("push", begun):
                for arrivals in steps:
                    assert servers is not None  # nothing arrives on another rank
                    with servers.step("push") as deadline:
                        if not begun:
                            known = servers, self._knowledge, options, translation
                            begun.append(Delivery(*known, sync.whole_offer, deadline))
                        begun[0].take(arrivals, deadline)

        def finish() -> None:
            if servers is not None:
                with self._recovering("push", begun), servers.step("push") as deadline:
                    begun[0].finish(deadline)

        try:
            self._together("push", collect)
            self._together("push", finish)  # apart, since the others wait once for each
        except BaseException:
            if servers is None or not servers.is_connected:
                raise
            with self._recovering("push", begun):  # another rank has failed between the two
                raise
        self._pushes += 1

    def close(self) -> None:
        """Frees the communicator between the trainer's ranks. Every rank calls it."""
        self._team.abort()  # it has no work left, and this needs no peer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self.close()
