"""The `Client` for the sessions of a server, which `redea attach` gives to the terminal."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import TypeVar
from urllib.parse import parse_qs, urlsplit

import msgspec
from msgspec.structs import replace

from redea.errors import RedeaError, UsageError
from redea.inference.codecs.framing import EventSplitter
from redea.inference.contract import Delta, ProviderError
from redea.inference.settings import SILENCE_TIMEOUT
from redea.inference.transport import HttpTransport
from redea.server.errors import Problem, Refusal
from redea.service.client import NOT_BEGUN, Forked, Names, Report
from redea.session.commands import Approve, Command, Interrupt, Prompt, Set, Withdraw
from redea.session.events import Event
from redea.session.messages import Json
from redea.settings.declare import Settings
from redea.views.merges import MergeReport, MergeRequest
from redea.views.model_input import CompactionView, ModelRequest
from redea.views.rewinds import Preview, RewindRequest
from redea.views.stats import Stats
from redea.views.status import Row, Status

T = TypeVar("T")

_SILENCE = 45.0  # three of the server's keep-alives
_PAUSES = (0.2, 0.5, 1.0, 2.0, 4.0)
_TRANSIENT_STATUSES = (429, 502, 503, 504)
_NOT_BEGUN = f"{NOT_BEGUN} Send a message first."


class _Draft:
    """A new session, which the server hears of only with its first prompt."""

    def __init__(self) -> None:
        self.settings: Json = {}
        self.begun = asyncio.Event()


class RemoteClient:
    """Implements `Client`, which describes each method, over the HTTP API."""

    def __init__(self, url: str, environ: Mapping[str, str]) -> None:
        """`url` is a sign-in link, a shared link, or an address with REDEA_TOKEN."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("Give the server's sign-in link, such as http://host:8420/#token=….")
        given = {name: values[0] for name, values in parse_qs(parts.fragment).items()}
        secret = given.get("token") or environ.get("REDEA_TOKEN", "").strip()
        if not re.fullmatch(r"[!-~]+", secret):
            raise UsageError("The link has no token. Put one from `redea token` in REDEA_TOKEN.")
        self.session = given.get("session")
        self._base = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}/v1"
        self._headers = {"authorization": f"Bearer {secret}", "content-type": "application/json"}
        self._http = HttpTransport(Settings({SILENCE_TIMEOUT.key: _SILENCE}), environ)
        self._new_session: Status | None = None
        self._drafts: dict[str, _Draft] = {}
        self._known: dict[str, Status] = {}  # the latest of each session, for use in an outage

    async def connect(self) -> bool:
        """Check the token. Returns whether it can start sessions."""
        me = await self._request("/me", Json, repeat=False)
        self.session = self.session or me["token"]["session"]
        self._new_session = msgspec.convert(me["new_session"], Status | None)
        return self._new_session is not None

    async def aclose(self) -> None:
        await self._http.close()

    async def _chunks(self, path: str, body: Json | None = None) -> AsyncIterator[bytes]:
        method, data = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        async with self._http.request(method, self._base + path, self._headers, data) as response:
            if response.status >= 300:
                text = f"The server answered {response.status}. Is this redea's address?"
                with contextlib.suppress(msgspec.DecodeError):
                    answer = b"".join([chunk async for chunk in response.chunks()])
                    text = msgspec.json.decode(answer, type=Problem).error
                raise Refusal(response.status, text)
            async for chunk in response.chunks():
                yield chunk

    async def _request(
        self, path: str, kind: type[T], body: Json | None = None, *, repeat: bool = True
    ) -> T:
        """Make a request. With `repeat`, which is safe if it only reads or has an id, retry it."""
        pauses = list(_PAUSES if repeat else ())
        while True:
            try:
                data = b"".join([chunk async for chunk in self._chunks(path, body)])
                return msgspec.convert(
                    data.decode() if kind is str else msgspec.json.decode(data), kind, str_keys=True
                )
            except (msgspec.DecodeError, UnicodeError):
                raise RedeaError("The answer is not from a redea of this version.") from None
            except RedeaError as error:
                if not (pauses and _is_transient(error)):
                    raise
            await asyncio.sleep(pauses.pop(0))

    def _at(self, session: str, rest: str = "") -> str:
        """The path of one of a session's routes. Raises for a draft, which has none."""
        if session in self._drafts:
            raise RedeaError(_NOT_BEGUN)
        return f"/sessions/{session}{rest}"

    async def new(self) -> str:
        if self._new_session is None:
            raise RedeaError("This token cannot start sessions.")
        self._drafts[session := os.urandom(6).hex()] = _Draft()
        return session

    async def open(self, session: str) -> None:
        """Do nothing, since the server opens a session when it is sent a command."""

    async def leave(self, session: str) -> None:
        self._drafts.pop(session, None)

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes] = {}) -> None:
        if isinstance(command, Approve) and command.scope == "always":
            raise RedeaError(
                "A rule cannot be saved for good on a server. Allow it for the session."
            )
        body = msgspec.to_builtins(command)
        if isinstance(command, Prompt):
            body["images"] = [blobs[image.blob] for image in command.images]
        if (draft := self._drafts.get(session)) is None:
            await self._request(self._at(session, "/commands"), Json, body)
        elif isinstance(command, Set):
            await self._request("/settings/check", Json, {"values": command.values})
            draft.settings.update(command.values)
        elif isinstance(command, Prompt):
            new = {"id": session, "prompt": command.text, "images": body["images"]}
            await self._request("/sessions", Json, {**new, "settings": draft.settings})
            self._drafts.pop(session, None)
            draft.begun.set()
        elif not isinstance(command, Interrupt):
            raise RedeaError(_NOT_BEGUN)

    async def withdraw(self, session: str, command: Withdraw) -> None:
        body = {"message": command.message}
        await self._request(self._at(session, "/withdraw"), Json, body, repeat=False)

    async def output(self, session: str, seq: int) -> str | None:
        try:
            return await self._request(self._at(session, f"/output/{seq}"), str)
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        return None

    async def job_output(self, session: str, job: int | None) -> str:
        path = "/command/output" if job is None else f"/jobs/{job}/output"
        return await self._request(self._at(session, path), str)

    async def request(self, session: str, seq: int | None) -> ModelRequest:
        path = "/request" if seq is None else f"/request?{seq=}"
        return await self._request(self._at(session, path), ModelRequest)

    async def compaction(self, session: str, seq: int) -> CompactionView:
        return await self._request(self._at(session, f"/compactions/{seq}"), CompactionView)

    async def watch(self, session: str, after: int) -> AsyncGenerator[Event | Delta]:
        if draft := self._drafts.get(session):
            await draft.begun.wait()
        # A new connection repeats the start of the reply under way, which must be cut off.
        reply, heard = 0, 0  # that reply's `after`, and how many of its characters were yielded
        while True:
            splitter, chunks = EventSplitter(), self._chunks(f"/sessions/{session}/events?{after=}")
            try:
                async with contextlib.aclosing(chunks):  # type: ignore[type-var]
                    async for chunk in chunks:
                        for item in map(_item, splitter.feed(chunk)):
                            if not isinstance(item, Delta):
                                after = item.seq
                            elif item.kind == "text" and item.after:
                                known = max(heard - item.offset, 0) if item.after == reply else 0
                                reply, heard = item.after, item.offset + len(item.text)
                                item = replace(item, text=item.text[known:])
                            yield item
            except RedeaError as error:
                if not _is_transient(error):
                    raise
                yield Delta("status", "Reconnecting to the server")
            await asyncio.sleep(0.5)

    async def events(self, session: str, after: int = 0) -> list[Event]:
        found: list[Event] = []
        while session not in self._drafts and (
            page := await self._request(
                self._at(session, f"/log?branch=true&{after=}"), list[Event]
            )
        ):
            found += page
            after = page[-1].seq
        return found

    async def status(self, session: str) -> Status:
        if (draft := self._drafts.get(session)) and (fresh := self._new_session):
            chosen = draft.settings
            return replace(
                fresh,
                model=chosen.get("model.name") or chosen.get("model") or fresh.model,
                mode=chosen.get("mode") or fresh.mode,
                planning=chosen.get("plan", fresh.planning),
                goal=chosen.get("goal") or fresh.goal,
            )
        try:
            found = await self._request(self._at(session), Json, repeat=session not in self._known)
            given = {**found["standing"], "afar": True, "watching": not found["drivable"]}
            self._known[session] = msgspec.convert(given, Status, str_keys=True)
        except RedeaError as error:  # the terminal outlasts a restart of the server
            if not (session in self._known and _is_transient(error)):
                raise
        return self._known[session]

    async def stats(self, session: str) -> Stats:
        return await self._request(self._at(session, "/stats"), Stats)

    async def report(self, session: str, topic: Report) -> str:
        return await self._request(self._at(session, f"/reports/{topic}"), str)

    async def names(self, session: str, kind: Names) -> dict[str, str]:
        path = f"/names/{kind}" if session in self._drafts else self._at(session, f"/names/{kind}")
        with contextlib.suppress(RedeaError):  # completion can do without
            return await self._request(path, dict[str, str], repeat=False)
        return {}

    async def save_setting(self, session: str, key: str, text: str, *, project: bool) -> list[str]:
        raise RedeaError(
            "A server's files set its limits, so its clients cannot save any. Leave out --save, or "
            "run `redea config set` on its machine."
        )

    async def recent_sessions(self) -> list[Row]:
        found = await self._request("/sessions?limit=1000", Json)
        return sorted(msgspec.convert(found["sessions"], list[Row]), key=lambda row: -row.updated)

    async def rewind(self, session: str, request: RewindRequest, *, preview: bool) -> Preview:
        body = {**msgspec.to_builtins(request), "seq": request.to, "preview": preview}
        del body["to"], body["actor"]  # the server takes the actor from the token
        return await self._request(self._at(session, "/rewind"), Preview, body, repeat=False)

    async def fork(self, session: str, seq: int | None, *, isolate: bool) -> Forked:
        body = {"seq": seq, "isolate": isolate}
        return await self._request(self._at(session, "/fork"), Forked, body, repeat=False)

    async def merge(self, session: str, request: MergeRequest, *, preview: bool) -> MergeReport:
        body = {**msgspec.to_builtins(request), "preview": preview}
        del body["actor"]
        return await self._request(self._at(session, "/merge"), MergeReport, body, repeat=False)


def _item(data: bytes) -> Event | Delta:
    try:
        fields = msgspec.json.decode(data)
        kind = Event if "seq" in fields else Delta
        item: Event | Delta = msgspec.convert(fields, kind, str_keys=True)
    except msgspec.DecodeError:
        raise RedeaError("The server sent an event that is unknown here. Upgrade redea.") from None
    return item


def _is_transient(error: RedeaError) -> bool:
    if isinstance(error, ProviderError):
        return error.failure == "transient"
    return isinstance(error, Refusal) and error.status in _TRANSIENT_STATUSES
