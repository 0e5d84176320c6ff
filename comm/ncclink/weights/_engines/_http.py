"""Requests to several servers at once, with replies that can be watched while NCCL runs."""

import http.client
import json
import re
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..._base._arguments import show
from ..._base._errors import Error, StallError
from ..._base._waiting import Deadline, start_thread

_LONGEST_REPLY, _LONGEST_QUOTE = 16 << 20, 1000
_LONGEST_SOCKET_WAIT = 86400.0


class Refusal(Error):
    """`status` is 0 if no answer came. `reason` is the server's own message."""

    status, reason = 0, ""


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
        self.workers = self.first_rank = 0
        self.own_address = ""  # ours, on the way to it
        self.is_busy = False  # with a request that it has not answered

    def ask(self, route: str, body: object, deadline: Deadline) -> Any:
        """A POST, or with no body a GET. It follows no redirect, which could take the key away."""
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        # The caller's own wait ends first. This one only ends the thread.
        seconds = min(max(deadline.remaining(), 0) + 1, _LONGEST_SOCKET_WAIT)
        connection = kind(self._url.netloc, timeout=seconds)
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            connection.request(method, self._url.path + route, sent, headers)
            self.own_address = connection.sock.getsockname()[0]
            reply = connection.getresponse()
            status, text = reply.status, reply.read(_LONGEST_REPLY).decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            status, text = 0, f"{type(error).__name__}: {error}"
        finally:
            connection.close()
        try:
            answer = json.loads(text.strip() or "{}")
        except (ValueError, RecursionError):
            answer = None
        failed = isinstance(answer, dict) and (
            answer.get("success") is False or answer.get("error")
        )
        if status != 200 or failed or not isinstance(answer, dict):
            raise self.refusal(route, status, _message_in(answer) or text)
        return answer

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


def read_servers(caller: str, urls: object, api_key: object) -> list[Server]:
    if not isinstance(api_key, str | None):
        raise TypeError(f"{caller}: api_key must be a str, not a {type(api_key).__name__}")
    key = (api_key or "").strip().removeprefix("Bearer ")
    if re.search(r"[^ -~]", key):
        raise ValueError(f"{caller}: api_key has a character that is not printable ASCII")
    listed = urls if isinstance(urls, Iterable) and not isinstance(urls, str | bytes) else [urls]
    servers = [Server(_read_url(caller, url), key) for url in listed]
    if not servers or len({server.name for server in servers}) < len(servers):
        raise ValueError(f"{caller}: urls must list different servers, at least one")
    return servers


class Requests(Deadline):
    """Runs `work` for each server, on a thread each. As a deadline, it also ends at a refusal."""

    def __init__(
        self,
        servers: Sequence[Server],
        work: Callable[[Server], object],
        deadline: Deadline,
        on_refusal: Callable[[], object] | None = None,
    ) -> None:
        """Without `on_refusal`, it waits for every server, so that none is left in mid-step."""
        super().__init__(deadline.caller, deadline.seconds)
        self._deadline, self._servers, self._errors = deadline, servers, list[Exception]()
        self._waiting, self.on_refusal = list(servers), on_refusal

        def run(server: Server) -> None:
            try:
                work(server)
            except Exception as error:
                self._errors.append(error)
            server.is_busy = False
            self._waiting.remove(server)
            if self._errors and (stop := self.on_refusal):
                stop()

        for server in servers:
            server.is_busy = True
            if start_thread(lambda server=server: run(server), "ncclink-http") is None:  # type: ignore[misc]
                raise Error(f"{self.caller}: Python is exiting, and starts no more threads")

    def remaining(self) -> float:
        return self._deadline.remaining()

    def check(self, awaited: str = "") -> None:
        if self._errors and (self.on_refusal or self.remaining() <= 0):
            raise self._errors[0]
        if self.remaining() <= 0:
            names = ", ".join(server.name for server in self._waiting or self._servers)
            raise StallError(
                f"{self.caller}: timed out after {self.seconds:g} s waiting for {names} to "
                f"{awaited or 'answer'}; read the server's log, and restart it if it is stuck"
            )

    def wait(self, awaited: str = "") -> None:
        while self._waiting:
            self.pause(awaited)
        if self._errors:
            raise self._errors[0]
