"""Requests to several servers at once, with replies that can be watched while NCCL runs."""

import contextlib
import functools
import http.client
import io
import json
import re
import socket
import ssl
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..._base._arguments import show
from ..._base._errors import Error, StallError
from ..._base._waiting import SLICE, Deadline, start_thread

NOT_FOUND = 404
_LONGEST_REPLY, _LONGEST_QUOTE = 16 << 20, 1000
_LONGEST_SOCKET_WAIT = 86400.0
_SECONDS_TO_END = 1.0  # for a thread, once its deadline has passed
_FROM_A_PROXY = 502, 503, 504
_RESTART = "read the server's log, and restart it if it is stuck"


class Refusal(Error):
    """`status` is 0 if no answer came. `reason` is the server's own message."""

    status, reason = 0, ""
    may_be_starting = False


class Patience(Deadline):
    """A deadline that can be ended early, so that no request outlives a call that has failed."""

    has_ended = False

    def remaining(self) -> float:
        return 0 if self.has_ended else super().remaining()


class _Reply(io.RawIOBase):
    """Limits the time and the size of a whole reply.

    The timeouts of HTTP libraries hold for each read alone, so a reply that drips never ends. And
    `http.client` takes a chunk size of -1 for all that will ever come.
    """

    def __init__(self, line: socket.socket, deadline: Deadline) -> None:
        self._line, self._deadline, self._size = line, deadline, 0
        line.settimeout(SLICE)

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._size <= _LONGEST_REPLY:
            self._deadline.check("a reply")
            with contextlib.suppress(TimeoutError):
                self._size += (size := self._line.recv_into(buffer))
                return size
        raise ValueError(f"the reply is longer than {_LONGEST_REPLY} bytes")


def _read_url(caller: str, given: object) -> urllib.parse.SplitResult:
    if not isinstance(given, str):
        raise TypeError(f"{caller}: each of urls must be a str, not {show(given)}")
    text = given.strip()
    if "@" in text or "?" in text:  # so that no secret is quoted
        raise ValueError(f"{caller}: a URL cannot have a user or a query; pass the key as api_key")
    try:
        url = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or re.search(r"""[^!-~]|[,"']""", text):
        raise ValueError(
            f"{caller}: {given!r} is not the URL of one server; pass 'http://host:8000', or a list"
        )
    return url._replace(path=re.sub(r"(/v1(/(chat/)?completions)?)?/*$", "", url.path), fragment="")


class Server:
    def __init__(self, url: urllib.parse.SplitResult, api_key: str) -> None:
        self._url, self._api_key = url, api_key
        self.name = url.geturl()
        self.own_address = ""  # ours, on the way to it
        self.place: object = None  # the same for two URLs that reach it at one address

    def read(self, route: str, body: object, deadline: Deadline) -> str:
        """A POST, or with no body a GET. It follows no redirect, which could take the key away."""
        deadline.check(self.name)
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        seconds = min(max(deadline.remaining(), SLICE), _LONGEST_SOCKET_WAIT)
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with contextlib.closing(kind(self._url.netloc, timeout=seconds)) as connection:
                connection.request(method, self._url.path + route, sent, headers)
                line = connection.sock
                self.own_address = line.getsockname()[0]
                with contextlib.suppress(OSError):  # it may have answered and hung up
                    self.place = line.getpeername(), self._url.path
                limited: Any = _Reply(line, deadline)
                with http.client.HTTPResponse(limited) as reply:
                    reply.begin()
                    status, text = reply.status, reply.read(2 * _LONGEST_REPLY)
        except (OSError, ValueError, http.client.HTTPException) as error:
            deadline.check(self.name)
            refusal = self.refusal(route, 0, f"{type(error).__name__}: {error}")
            is_for_good = isinstance(error, socket.gaierror | ssl.SSLError)
            refusal.may_be_starting = isinstance(error, OSError) and not is_for_good
            raise refusal from None
        decoded = text.decode(errors="replace")
        if status != 200:
            refusal = self.refusal(route, status, _message_in(_parsed(decoded)) or decoded)
            refusal.may_be_starting = status in _FROM_A_PROXY
            raise refusal
        return decoded

    def ask(self, route: str, body: object, deadline: Deadline) -> dict[str, Any]:
        answer = _parsed(text := self.read(route, body, deadline))
        if not isinstance(answer, dict) or answer.get("success") is False or answer.get("error"):
            raise self.refusal(route, 200, _message_in(answer) or text)
        return answer

    def ask_if_known(self, route: str, body: object, deadline: Deadline) -> dict[str, Any] | None:
        """For a route that some releases lack."""
        try:
            return self.ask(route, body, deadline)
        except Refusal as refusal:
            if refusal.status != NOT_FOUND:
                raise
        return None

    def inquire(self, route: str, body: object, deadline: Deadline) -> dict[str, Any]:
        """For what is good to know. The answer is empty if the server cannot tell."""
        with contextlib.suppress(Refusal):
            return self.ask(route, body, deadline)
        return {}

    def refusal(self, route: str, status: int, reason: str) -> Refusal:
        for form in {self._api_key, json.dumps(self._api_key)[1:-1]} - {""}:
            reason = reason.replace(form, "[the API key]")
        verb = f"answered {route} with {status}" if status else f"did not answer {route}"
        refusal = Refusal(f"{self.name} {verb}: {reason.strip()[:_LONGEST_QUOTE]}")
        refusal.status, refusal.reason = status, reason
        return refusal


def _message_in(answer: Any) -> str:
    while isinstance(answer, dict):
        answer = answer.get("error") or answer.get("message") or answer.get("detail")
    return str(answer or "")


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.strip() or "{}")
    return None


def found_in(answer: Any, *path: str | int) -> Any:
    """A part of a reply, or None if the reply has another form."""
    with contextlib.suppress(LookupError, TypeError):
        for step in path:
            answer = answer[step]
        return answer
    return None


_S = TypeVar("_S", bound=Server)


def read_servers(caller: str, kind: type[_S], urls: object, api_key: object) -> list[_S]:
    if not isinstance(api_key, str | None):
        raise TypeError(f"{caller}: api_key must be a str, not a {type(api_key).__name__}")
    key = (api_key or "").strip().removeprefix("Bearer ")
    if re.search(r"[^ -~]", key):
        raise ValueError(f"{caller}: api_key has a character that is not printable ASCII")
    listed = urls if isinstance(urls, Iterable) and not isinstance(urls, str | bytes) else [urls]
    servers = [kind(_read_url(caller, url), key) for url in listed]
    if not servers or len({server.name for server in servers}) < len(servers):
        raise ValueError(f"{caller}: urls must list different servers, at least one")
    return servers


def in_background(work: Callable[[], object], caller: str) -> None:
    if start_thread(work, "ncclink-http") is None:
        raise Error(f"{caller}: Python is exiting, and starts no more threads")


class Requests(Deadline):
    """Runs `work` for each server, on a thread each. As a deadline, it also ends at a refusal."""

    def __init__(
        self,
        servers: Sequence[_S],
        work: Callable[[_S], object],
        deadline: Deadline,
        on_refusal: Callable[[], object] | None = None,
    ) -> None:
        """Without `on_refusal`, it waits for every server, so that none is left in mid-step."""
        super().__init__(deadline.caller, deadline.seconds)
        self._deadline, self._errors, self._on_refusal = deadline, list[Exception](), on_refusal
        self._names = [server.name for server in servers]
        self._running, self._unanswered = self._names.copy(), self._names.copy()

        def run(server: _S) -> None:
            try:
                work(server)
                self._unanswered.remove(server.name)
            except Exception as error:
                is_silent = type(error) is TimeoutError and self.remaining() <= 0
                if not is_silent:  # we name those together
                    self._errors.append(error)
                if on_refusal is not None:
                    on_refusal()
            self._running.remove(server.name)

        for server in servers:
            in_background(functools.partial(run, server), self.caller)

    def remaining(self) -> float:
        return self._deadline.remaining()

    def check(self, awaited: str = "", cure: str = _RESTART) -> None:
        if self._errors and (self._on_refusal or self.remaining() <= 0):
            raise self._errors[0]
        if self.remaining() <= 0:
            names = ", ".join(self._unanswered or self._names)
            raise StallError(
                f"{self.caller}: timed out after {self.seconds:g} s waiting for {names} to "
                f"{awaited or 'answer'}; {cure}"
            )

    def wait(self, awaited: str = "", cure: str = _RESTART) -> None:
        """The threads end at the deadline by themselves, and may know more than that it passed."""
        spare = Deadline(self.caller, max(self.remaining(), 0) + _SECONDS_TO_END)
        with contextlib.suppress(TimeoutError):
            while self._running and not (self._errors and self._on_refusal):
                spare.pause(awaited)
        if self._errors:
            raise self._errors[0]
        if self._unanswered:
            self.check(awaited, cure)
