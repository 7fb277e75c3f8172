"""Tells the model which errors its change to a file introduced.

A syntax check comes first, and needs nothing installed. If the file parses, a language server in
the sandbox checks it too. A step waits only briefly for that, and a late answer is reported with
the next change.
"""

import ast
import asyncio
import contextlib
import json
import posixpath
import re
import sys
import time
import tomllib
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple
from xml.parsers import expat

import msgspec

from redea.errors import RedeaError
from redea.nested import parse_loose_json, parse_toml, without_comments, yaml_events
from redea.policy.settings import MODE
from redea.sandbox.capture import capture
from redea.sandbox.contract import Command, Sandbox
from redea.settings.declare import Settings
from redea.tools.contract import Context
from redea.tools.lsp import LanguageServer, Problem, RequestDeclined
from redea.tools.settings import DIAGNOSTICS, SERVERS

_MAX_REPORTED = 8
_MAX_MESSAGE_CHARACTERS = 240

WAIT_SECONDS = 0.9  # how long a step waits for language servers
_CHECK_SECONDS = 60  # a server that takes longer for one check is stopped
_MAX_PENDING_CHECKS = 16
_MAX_STARTS = 2  # a server that keeps failing is given up
_MAX_SERVER_CHARACTERS = 1 << 20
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

_MAX_PARSED_CHARACTERS = (
    400_000  # characters; a syntax tree takes a hundred times the memory of its source
)
_JSON_WITH_COMMENTS = r"(^|/)(\.vscode|\.devcontainer|\.zed)/|(^|/)([tj]sconfig|\.)[^/]*$"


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


async def report(
    ctx: Context, revisions: Sequence[Revision], name: Callable[[str], str]
) -> list[str]:
    """Return the lines that list the new problems. `name` formats a path for the model."""
    findings, parsable = [], []
    for revision in revisions:
        path, before, after = revision
        if after is not None and (problem := _new_syntax_error(path, before, after)):
            findings.append(Finding(path, [problem._replace(message=f"syntax: {problem.message}")]))
        else:
            parsable.append(revision)
    try:
        findings += await ctx.shared(_ServerPool).check(parsable)
    except RedeaError as error:  # the change itself has been made, and must be reported as made
        return [f"(The change could not be checked: {error})"]
    lines = []
    for late, title in ((False, "New problems:"), (True, "An earlier change had these problems:")):
        found = [
            f"{name(finding.path)}:{line}: {_brief(ctx.redactor.text(message))}"
            for finding in findings
            if finding.late == late
            for line, message in finding.problems
        ]
        more = [f"and {len(found) - _MAX_REPORTED} more"] if len(found) > _MAX_REPORTED else []
        lines += [title, *found[:_MAX_REPORTED], *more] if found else []
    return lines


def _brief(message: str) -> str:
    return " ".join(message.split())[:_MAX_MESSAGE_CHARACTERS]


class _ServerPool:
    """A session's language servers, each started on first use and known by its shell script."""

    def __init__(self, sandbox: Sandbox, settings: Settings) -> None:
        self._sandbox, self._settings = sandbox, settings
        self._running: dict[str, LanguageServer] = {}
        self._synced_at: dict[str, float] = {}  # when each was last told of all changed files
        self._starts: defaultdict[str, int] = defaultdict(int)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._checks: dict[asyncio.Task[list[Problem]], str] = {}

    async def check(self, revisions: Sequence[Revision]) -> list[Finding]:
        """Start checking these files, and return the findings that are ready in time.

        The other checks continue, and a later call returns them.
        """
        begun = set()
        for revision in revisions:
            if (script := await self._script(revision)) and len(self._checks) < _MAX_PENDING_CHECKS:
                begun.add(task := asyncio.create_task(self._check(script, revision)))
                self._checks[task] = revision.path
        if begun:
            await asyncio.wait(begun, timeout=WAIT_SECONDS)
        done = [task for task in self._checks if task.done()]
        return [Finding(self._checks.pop(task), task.result(), task not in begun) for task in done]

    async def close(self) -> None:
        for task in self._checks:
            task.cancel()
        for script in list(self._running):
            await self._stop(script)
        await asyncio.gather(*self._checks, return_exceptions=True)

    async def _script(self, revision: Revision) -> str | None:
        """Return the script that starts this file's server, or None if none should check it."""
        extension = _extension(revision.path)
        size = max(len(revision.before or ""), len(revision.after or ""))
        if not self._settings[DIAGNOSTICS] or size > _MAX_SERVER_CHARACTERS:
            return None
        if (script := self._settings[SERVERS].get(extension)) is None:
            commands = _DEFAULT_SERVERS.get(extension, ("", ()))[1]
            # A server may run the project's own code, which no one has approved.
            if not commands or self._settings[MODE] == "ask":
                return None
            if not (await self._sandbox.probe()).confined:
                return None
            tries = (f"command -v {c.split()[0]} >/dev/null && exec {c}" for c in commands)
            script = "; ".join(['PATH="$PWD/.venv/bin:$PWD/node_modules/.bin:$PATH"', *tries])
        return script if script in self._running or self._starts[script] < _MAX_STARTS else None

    async def _check(self, script: str, revision: Revision) -> list[Problem]:
        async with self._locks[script]:
            try:
                async with asyncio.timeout(_CHECK_SECONDS):
                    return await self._ask(script, revision)
            except RequestDeclined:
                return []
            except (RedeaError, TimeoutError, msgspec.ValidationError):
                await self._stop(script)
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
        language = _DEFAULT_SERVERS.get(_extension(path), (_extension(path), ()))[0]
        problems = await server.introduced(path, language, before or "", after)
        if fresh or not problems:
            return problems
        # The errors may only come from files that a command changed, so report those and ask again.
        since, self._synced_at[script] = self._synced_at[script], time.monotonic()
        changed = await _changed_within(self._sandbox, time.monotonic() - since)
        if changed is None:
            await self._stop(script)
            self._starts[script] -= 1
            server = await self._start(script)
        elif others := [other for other in changed if other != path]:
            await server.changed(others)
        else:
            return problems
        return await server.introduced(path, language, before or "", after)

    async def _start(self, script: str) -> LanguageServer:
        self._starts[script] += 1
        self._synced_at[script] = time.monotonic()
        server = self._running[script] = LanguageServer()
        await server.start(self._sandbox, script, (await self._sandbox.probe()).workspace)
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
    return (
        output.decode(errors="replace").splitlines() if len(output) < _MAX_LISTING_BYTES else None
    )


def _extension(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()


def _new_syntax_error(path: str, before: str | None, after: str) -> Problem | None:
    """Return the first syntax error of the new text, unless the old text had the same."""
    problem = check_syntax(path, after)
    if problem and before is not None:
        earlier = check_syntax(path, before)
        if earlier and _without_numbers(earlier) == _without_numbers(problem):
            return None
    return problem


def check_syntax(path: str, text: str) -> Problem | None:
    """Return the first syntax error, if the file's type has a parser. Nothing is run or loaded."""
    checker = _CHECKERS.get(posixpath.splitext(path)[1].lower())
    if checker is _json and re.search(_JSON_WITH_COMMENTS, path):
        text = without_comments(text)
    if checker is None or not text.strip() or len(text) > _MAX_PARSED_CHARACTERS:
        return None
    try:
        return checker(text)
    except (RecursionError, MemoryError, ValueError):  # too deep, or a number too long, to tell
        return None


def _without_numbers(problem: Problem) -> str:
    return re.sub(r"\d+", "", problem.message)


def _python(text: str) -> Problem | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except SyntaxError as error:
        # The project may be written for a later Python than the one that redea runs on.
        version = "{}.{}".format(*sys.version_info)
        return Problem(error.lineno or 1, f"{error.msg} (as Python {version})")
    return None


def _json(text: str) -> Problem | None:
    try:
        parse_loose_json(text)
    except json.JSONDecodeError as error:
        return Problem(error.lineno, f"{error.msg} (column {error.colno})")
    return None


def _toml(text: str) -> Problem | None:
    try:
        parse_toml(text)
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).rpartition(" (at ")
        line = re.match(r"line (\d+)", place)
        return Problem(int(line[1]) if line else text.rstrip().count("\n") + 1, message)
    return None


def _yaml(text: str) -> Problem | None:
    if re.search(r"(?<!\$)\{\{|\{%|<%", text):  # a template, which is YAML only once rendered
        return None
    import yaml  # heavy

    try:
        for _ in yaml_events(text):
            pass
    except yaml.MarkedYAMLError as error:
        return Problem(error.problem_mark.line + 1 if error.problem_mark else 1, str(error.problem))
    except yaml.YAMLError as error:
        return Problem(1, str(error).partition("\n")[0])
    return None


def _xml(text: str) -> Problem | None:
    parser = expat.ParserCreate()
    parser.DefaultHandler = lambda data: None  # which also turns off the expansion of entities
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        return Problem(error.lineno, expat.errors.messages[error.code])
    return None


_CHECKERS: dict[str, Callable[[str], Problem | None]] = {
    **dict.fromkeys([".py", ".pyi"], _python),
    **dict.fromkeys([".json", ".ipynb"], _json),
    **dict.fromkeys([".yaml", ".yml"], _yaml),
    **dict.fromkeys([".xml", ".svg", ".csproj"], _xml),
    ".jsonc": lambda text: _json(without_comments(text)),
    ".toml": _toml,
}
