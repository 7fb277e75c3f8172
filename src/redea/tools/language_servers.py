"""Chooses, starts and keeps a session's language servers, for diagnostics and for symbols."""

import asyncio
import contextlib
import posixpath
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import msgspec

from redea.errors import RedeaError
from redea.policy.settings import MODE
from redea.sandbox.capture import capture
from redea.sandbox.contract import Command, Sandbox
from redea.settings.declare import Settings
from redea.tools.jsonrpc import RequestDeclined
from redea.tools.lsp import LanguageServer, Problem
from redea.tools.settings import DIAGNOSTICS, SERVERS

_CHECK_SECONDS = 60  # a server that takes longer for one check is stopped
_MAX_PENDING_CHECKS = 16
_MAX_STARTS = 2  # a server that keeps failing is given up
MAX_SERVER_CHARACTERS = 1 << 20
_MAX_LISTING_BYTES = 50_000

_PYTHON = ("ty server", "basedpyright-langserver --stdio", "pyright-langserver --stdio", "pylsp")
_TYPESCRIPT = ("typescript-language-server --stdio",)
_CLANG = ("clangd --background-index=false",)  # the index would be written into the workspace
# By file extension: the protocol's name for the language, and the commands to try in order.
_DEFAULT_SERVERS: dict[str, tuple[str, Sequence[str]]] = {
    **dict.fromkeys(["py", "pyi"], ("python", _PYTHON)),
    **dict.fromkeys(["ts", "mts", "cts"], ("typescript", _TYPESCRIPT)),
    **dict.fromkeys(["js", "mjs", "cjs"], ("javascript", _TYPESCRIPT)),
    **dict.fromkeys(["cc", "cpp", "cxx", "hpp"], ("cpp", _CLANG)),
    "tsx": ("typescriptreact", _TYPESCRIPT),
    "jsx": ("javascriptreact", _TYPESCRIPT),
    "c": ("c", _CLANG),
    "go": ("go", ("gopls",)),
    "rs": ("rust", ()),  # rust-analyzer builds the project, so it is for the user to turn on
    "rb": ("ruby", ()),
}


class NoServer(Exception):
    """No language server answers for a file. The message says why."""


class Revision(NamedTuple):
    """A file's text before and after a change."""

    path: str
    before: str | None  # None if there is no file
    after: str | None


class Finding(NamedTuple):
    """The new problems in one file."""

    path: str
    problems: list[Problem]
    late: bool = False  # it is about an earlier step


class ServerPool:
    """A session's language servers, each started on first use and known by its shell script."""

    def __init__(self, sandbox: Sandbox, settings: Settings) -> None:
        self._sandbox, self._settings = sandbox, settings
        self._running: dict[str, LanguageServer] = {}
        self._synced_at: dict[str, float] = {}  # when each was last told of all changed files
        self._starts: defaultdict[str, int] = defaultdict(int)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._checks: dict[asyncio.Task[list[Problem]], str] = {}

    async def check(self, revisions: Sequence[Revision], seconds: float) -> list[Finding]:
        """Start checking these files, and return the findings that are ready in time.

        The other checks continue, and a later call returns them.
        """
        begun = set()
        for revision in revisions:
            size = max(len(revision.before or ""), len(revision.after or ""))
            if size > MAX_SERVER_CHARACTERS or len(self._checks) >= _MAX_PENDING_CHECKS:
                continue
            with contextlib.suppress(NoServer):
                script = await self.script_for(revision.path)
                begun.add(task := asyncio.create_task(self._check(script, revision)))
                self._checks[task] = revision.path
        if begun:
            await asyncio.wait(begun, timeout=seconds)
        done = [task for task in self._checks if task.done()]
        return [Finding(self._checks.pop(task), task.result(), task not in begun) for task in done]

    async def close(self) -> None:
        for task in self._checks:
            task.cancel()
        for script in list(self._running):
            await self._stop(script)
        await asyncio.gather(*self._checks, return_exceptions=True)

    def serves(self, path: str) -> bool:
        """Return whether the file is of a language for which there may be a server."""
        return _extension(path) in {*_DEFAULT_SERVERS, *self._settings[SERVERS]}

    async def script_for(self, path: str) -> str:
        """Return the script that starts this file's server. Raises NoServer if none may run."""
        extension = _extension(path)
        if not self._settings[DIAGNOSTICS]:
            raise NoServer("`diagnostics.enabled` is off")
        if (script := self._settings[SERVERS].get(extension)) is None:
            commands = _DEFAULT_SERVERS.get(extension, ("", ()))[1]
            # A server may run the project's own code, which no one has approved.
            probe = await self._sandbox.probe()
            if self._settings[MODE] == "ask" or not probe.confined or probe.ask_first:
                raise NoServer(
                    "in ask mode or without a full sandbox, `diagnostics.servers` must name it"
                )
            tries = [f"command -v {c.split()[0]} >/dev/null && exec {c}" for c in commands]
            path_first = 'PATH="$PWD/.venv/bin:$PWD/node_modules/.bin:$PATH"'
            script = "; ".join([path_first, *tries]) if tries else ""
        if not script:
            raise NoServer(f"`diagnostics.servers` names none for .{extension} files")
        return script

    @contextlib.asynccontextmanager
    async def server_for(self, path: str) -> AsyncIterator[LanguageServer]:
        """Yield this file's server, up to date with the disk. Raises NoServer if that fails."""
        script = await self.script_for(path)
        async with self._using(script, path):
            if script in self._running:
                await self._catch_up(script)
            elif self._starts[script] < _MAX_STARTS:
                await self._start(script)
            else:
                raise NoServer(self._failure(path))
            yield self._running[script]

    @contextlib.asynccontextmanager
    async def _using(self, script: str, path: str) -> AsyncIterator[None]:
        """Lock a server for a limited time. A failure raises NoServer, and stops a broken one."""
        async with self._locks[script]:
            try:
                async with asyncio.timeout(_CHECK_SECONDS):
                    yield
            except RequestDeclined as declined:
                raise NoServer(f"the server declined {declined}") from None
            except TimeoutError:
                await self._stop(script)
                raise NoServer(f"it took over {_CHECK_SECONDS} s") from None
            except (RedeaError, msgspec.ValidationError):
                await self._stop(script)
                raise NoServer(self._failure(path)) from None

    def _failure(self, path: str) -> str:
        named = self._settings[SERVERS].get(_extension(path))
        commands = [named] if named else _DEFAULT_SERVERS[_extension(path)][1]
        return f"{' or '.join(c.partition(' ')[0] for c in commands)} is not installed, or failed"

    async def _check(self, script: str, revision: Revision) -> list[Problem]:
        try:
            async with self._using(script, revision.path):
                return await self._ask(script, revision)
        except NoServer:
            return []

    async def _ask(self, script: str, revision: Revision) -> list[Problem]:
        """Return the file's new problems, starting its server if needed."""
        path, before, after = revision
        fresh = script not in self._running
        if fresh and (self._starts[script] >= _MAX_STARTS or after is None):
            return []
        server = await self._start(script) if fresh else self._running[script]
        await server.changed([path], removed=after is None)
        if after is None:
            return []
        language = language_of(path)
        problems = await server.introduced(path, language, before or "", after)
        if fresh or not problems:
            return problems
        # The errors may only come from files that a command changed, so report those and ask again.
        if not await self._catch_up(script, known=path):
            return problems
        return await self._running[script].introduced(path, language, before or "", after)

    async def _catch_up(self, script: str, known: str = "") -> bool:
        """Tell a server which files have changed on disk, and return whether any have."""
        since, self._synced_at[script] = self._synced_at[script], time.monotonic()
        changed = await _changed_within(self._sandbox, time.monotonic() - since)
        if changed is None:  # too many to list, so restart it, which does not count as a failure
            await self._stop(script)
            self._starts[script] -= 1
            await self._start(script)
            return True
        if others := [other for other in changed if other != known]:
            await self._running[script].changed(others)
        return bool(others)

    async def _start(self, script: str) -> LanguageServer:
        self._starts[script] += 1
        self._synced_at[script] = time.monotonic()
        server = self._running[script] = LanguageServer()
        try:
            await server.start(self._sandbox, script, (await self._sandbox.probe()).workspace)
        except (asyncio.CancelledError, RequestDeclined):  # it would never finish initializing
            await self._stop(script)
            raise
        return server

    async def _stop(self, script: str) -> None:
        if server := self._running.pop(script, None):
            with contextlib.suppress(RedeaError):
                await server.close()


async def _changed_within(sandbox: Sandbox, seconds: float) -> list[str] | None:
    """Return the workspace's files that changed in that time, or None if there are too many."""
    script = (
        'find "$PWD" -name .git -prune -o -name __pycache__ -prune -o -type f '
        f"-newerct '{int(seconds) + 2} seconds ago' -print | head -c {_MAX_LISTING_BYTES}"
    )
    command = Command(script, (await sandbox.probe()).workspace, deadline=10, stderr=False)
    _, output = await capture(sandbox, command, _MAX_LISTING_BYTES)
    if len(output) >= _MAX_LISTING_BYTES:
        return None
    return output.decode(errors="replace").splitlines()


def _extension(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()


def language_of(path: str) -> str:
    """Return the protocol's name for a file's language."""
    return _DEFAULT_SERVERS.get(_extension(path), (_extension(path), ()))[0]
