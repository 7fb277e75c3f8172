"""A minimal client of the Language Server Protocol, for errors, definitions and references.

The server runs in the sandbox and may run the project's code, so its output is bounded and checked.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec

from redea.sandbox.contract import Sandbox
from redea.tools.jsonrpc import JsonRpc, RequestDeclined

_ERROR = 1
_CREATED, _CHANGED, _DELETED = 1, 2, 3
_SETTLE_SECONDS = 0.15  # a server that pushes diagnostics is done after this much silence
_FIRST_PUSH_SECONDS = 5.0  # some push nothing if nothing changed, so the wait has a limit
_CLEARING_SECONDS = 1.0  # how long after a file is closed its server may still clear its list
# typescript-language-server pushes in stages that nothing tells apart, but can be asked this way.
_TSSERVER_REQUEST = "typescript.tsserverRequest"
_CAPABILITIES = {
    "textDocument": {
        "diagnostic": {},
        "publishDiagnostics": {"versionSupport": True},
        "definition": {},
        "references": {},
        "documentSymbol": {"hierarchicalDocumentSymbolSupport": True},
    },
    "workspace": {"configuration": True},
}


class Problem(NamedTuple):
    line: int  # from 1
    message: str


class Place(NamedTuple):
    path: str
    line: int  # from 1
    column: int  # from 0, in UTF-16 code units


class LanguageServer:
    """One running language server. It has one file open at a time.

    Errors are asked for where the server allows that. Otherwise it pushes them, and a push need not
    say which version of the text it is about.
    """

    def __init__(self) -> None:
        self._connection = JsonRpc(self._on_notification)
        self._pull: Callable[[], Awaitable[list[Problem]]] | None = None
        self._uri, self._version = "", 0
        self._pushed: list[Problem] = []
        self._published = asyncio.Event()
        self._gives_versions = False
        self._clearing: dict[str, float] = {}  # for each closed file, until when a push may come

    async def start(self, sandbox: Sandbox, script: str, workspace: str) -> None:
        await self._connection.open(sandbox, script, workspace)
        root = _uri(workspace)
        parameters = {
            "processId": None,
            "rootUri": root,
            "workspaceFolders": [{"uri": root, "name": "workspace"}],
            "capabilities": _CAPABILITIES,
        }
        reply = await self._connection.request("initialize", parameters)
        capabilities = msgspec.convert(reply, _InitializeResult).capabilities
        provider = capabilities.execute_command_provider
        if capabilities.diagnostic_provider is not None:
            self._pull = self._pull_diagnostics
        elif provider and _TSSERVER_REQUEST in provider.commands:
            self._pull = self._pull_from_tsserver
        await self._connection.notify("initialized", {})

    async def introduced(self, path: str, language: str, before: str, after: str) -> list[Problem]:
        """Return the errors that the file has with the text `after` and not with `before`."""
        async with self._opened(path, language, before or after):
            if not before:
                return await self._errors()
            old = await self._errors()
            is_sure = bool(old or self._pull or self._gives_versions)
            new = await self._errors_with(after)
            if new and not is_sure:  # a server that has just started may not have been ready
                old = await self._errors_with(before)
            return _new_problems(new, after, old, before)

    @contextlib.asynccontextmanager
    async def looking_at(self, path: str, language: str, text: str) -> AsyncIterator[None]:
        """Keep a file open, as `definitions`, `references` and `enclosing` need it to be."""
        async with self._opened(path, language, text):
            if self._pull == self._pull_from_tsserver:
                await self._pull()  # until the project has loaded, it answers from this file alone
            yield

    async def definitions(self, place: Place) -> list[Place]:
        return await self._places("textDocument/definition", place)

    async def references(self, place: Place) -> list[Place]:
        context = {"includeDeclaration": True}
        return await self._places("textDocument/references", place, context=context)

    async def enclosing(self, place: Place) -> list[str]:
        """Return the names of the classes and functions around a place, the outermost first."""
        asked = {"textDocument": {"uri": _uri(place.path)}}
        try:
            reply = await self._connection.request("textDocument/documentSymbol", asked)
        except RequestDeclined:
            return []
        names, level = [], msgspec.convert(reply or [], list[_Symbol])
        while around := [symbol for symbol in level if symbol.spans(place.line - 1)]:
            names += [symbol.name for symbol in around]
            level = around[0].children or []
        return names

    async def _places(self, method: str, place: Place, **more: object) -> list[Place]:
        position = {"line": place.line - 1, "character": place.column}
        asked = {"textDocument": {"uri": _uri(place.path)}, "position": position, **more}
        reply = await self._connection.request(method, asked)
        locations = [reply] if isinstance(reply, dict) else reply or []
        found = msgspec.convert(locations, list[_Location])
        return [one.place() for one in found if one.uri.startswith("file:///")]

    async def changed(self, paths: Sequence[str], *, removed: bool = False) -> None:
        """Tell the server that these files have changed on disk."""
        kinds = (_DELETED,) if removed else (_CREATED, _CHANGED)
        changes = [{"uri": _uri(path), "type": kind} for path in paths for kind in kinds]
        await self._connection.notify("workspace/didChangeWatchedFiles", {"changes": changes})

    async def close(self) -> None:
        await self._connection.close()

    @contextlib.asynccontextmanager
    async def _opened(self, path: str, language: str, text: str) -> AsyncIterator[None]:
        """Have a file open. Meanwhile the server ignores the disk, where commands may change it."""
        self._uri = _uri(path)
        if deadline := self._clearing.pop(unquote(self._uri), None):
            # The empty list that follows the last close would pass for the errors of this text.
            self._published.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), deadline - time.monotonic())
        self._pushed = []
        try:
            opened = {**self._next_version(), "languageId": language, "text": text}
            await self._connection.notify("textDocument/didOpen", {"textDocument": opened})
            yield
        finally:
            if not (self._pull or self._gives_versions):
                self._clearing[unquote(self._uri)] = time.monotonic() + _CLEARING_SECONDS
            closed = {"textDocument": {"uri": self._uri}}
            await self._connection.notify("textDocument/didClose", closed)

    def _next_version(self) -> dict[str, object]:
        self._version += 1
        self._published.clear()
        return {"uri": self._uri, "version": self._version}

    async def _errors_with(self, text: str) -> list[Problem]:
        change = {"textDocument": self._next_version(), "contentChanges": [{"text": text}]}
        await self._connection.notify("textDocument/didChange", change)
        return await self._errors()

    async def _errors(self) -> list[Problem]:
        if self._pull:
            return await self._pull()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._published.wait(), _FIRST_PUSH_SECONDS)
            while True:
                self._published.clear()
                await asyncio.wait_for(self._published.wait(), _SETTLE_SECONDS)
        return self._pushed

    async def _pull_diagnostics(self) -> list[Problem]:
        asked = {"textDocument": {"uri": self._uri}}
        reply = await self._connection.request("textDocument/diagnostic", asked)
        return msgspec.convert(reply or {}, _Report).errors()

    async def _pull_from_tsserver(self) -> list[Problem]:
        found: list[_TsDiagnostic] = []
        for kind in ("syntacticDiagnosticsSync", "semanticDiagnosticsSync"):
            asked = {"command": _TSSERVER_REQUEST, "arguments": [kind, {"file": self._uri}]}
            reply = await self._connection.request("workspace/executeCommand", asked)
            found += msgspec.convert(reply, _TsReply).body
        return sorted(Problem(x.start.line, x.text) for x in found if x.category == "error")

    def _on_notification(self, method: str, params: object) -> None:
        if method != "textDocument/publishDiagnostics":
            return
        report = msgspec.convert(params, _Report)
        self._clearing.pop(unquote(report.uri), None)
        # A server that gives versions leaves them out only for files that are not open.
        self._gives_versions |= bool(report.version)
        is_current = report.version == self._version or not self._gives_versions
        if is_current and unquote(report.uri) == unquote(self._uri):
            self._pushed = report.errors()
            self._published.set()


class _CommandProvider(msgspec.Struct):
    commands: list[str] = []


class _Capabilities(msgspec.Struct, rename="camel"):
    diagnostic_provider: Any = None
    execute_command_provider: _CommandProvider | None = None


class _InitializeResult(msgspec.Struct):
    capabilities: _Capabilities


class _Position(msgspec.Struct):
    line: int
    character: int = 0


class _Range(msgspec.Struct):
    start: _Position
    end: _Position | None = None


class _Location(msgspec.Struct):
    uri: str
    range: _Range

    def place(self) -> Place:
        start = self.range.start
        return Place(unquote(self.uri.removeprefix("file://")), start.line + 1, start.character)


class _Symbol(msgspec.Struct):
    """A symbol as part of a tree, with a `range`, or of a flat list, with a `location`."""

    name: str
    range: _Range | None = None
    location: _Location | None = None
    children: "list[_Symbol] | None" = None

    def spans(self, line: int) -> bool:
        span = self.location.range if self.location else self.range
        return span is not None and span.start.line <= line <= (span.end or span.start).line


class _Diagnostic(msgspec.Struct):
    range: _Range
    message: str
    severity: int | None = None


class _Report(msgspec.Struct):
    uri: str = ""
    version: int | None = None
    diagnostics: list[_Diagnostic] = []  # as pushed
    items: list[_Diagnostic] = []  # as pulled

    def errors(self) -> list[Problem]:
        found = (one for one in self.diagnostics + self.items if one.severity in (None, _ERROR))
        return sorted(Problem(one.range.start.line + 1, one.message) for one in found)


class _TsDiagnostic(msgspec.Struct):
    start: _Position  # whose lines count from 1
    text: str
    category: str


class _TsReply(msgspec.Struct):
    body: list[_TsDiagnostic] = []


def _uri(path: str) -> str:
    return f"file://{quote(path)}"


def _new_problems(new: list[Problem], after: str, old: list[Problem], before: str) -> list[Problem]:
    """Return the errors in `new` that `old` does not account for.

    Line numbers shift, so errors are paired by message, starting with those whose line's text is
    the same.
    """
    new_lines, old_lines = (dict(enumerate(text.split("\n"), 1)) for text in (after, before))
    unpaired = Counter((problem.message, old_lines.get(problem.line)) for problem in old)
    surplus = Counter(problem.message for problem in new)
    surplus.subtract(problem.message for problem in old)
    found = []
    for problem in new:
        key = (problem.message, new_lines.get(problem.line))
        unpaired[key] -= 1
        if unpaired[key] < 0 < surplus[problem.message]:
            surplus[problem.message] -= 1
            found.append(problem)
    return found
