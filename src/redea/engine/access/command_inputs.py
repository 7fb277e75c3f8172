"""Finds all that an approval of a command must bind: files, scripts and commits."""

import contextlib
import os
import shlex

from msgspec import Struct

from redea.checkouts import upwards
from redea.nested import parse_json
from redea.policy.partial_words import is_known
from redea.policy.shell.analysis import SimpleCommand, analyse
from redea.policy.shell.effects import named_paths
from redea.policy.shell.inputs import PACKAGE, GitUse, definition_files, git_use, scripts_run
from redea.sandbox.capture import capture
from redea.sandbox.contract import Command, FileError
from redea.sandbox.stub.zones import within
from redea.text import abridged, one_line
from redea.tools.contract import Context
from redea.workspace.git.program import SYSTEM_PATH

_MAX_PACKAGE_BYTES = 1 << 20
_MAX_OUTPUT_BYTES = 16 << 20
_MAX_SCRIPTS = 50
_MAX_SHOWN = 20
# These run before the approval, so they start nothing that a repository or the workspace names.
SAFE_GIT = (
    f"PATH={SYSTEM_PATH} GIT_ALLOW_PROTOCOL= "
    "command git -c core.fsmonitor= -c log.showSignature=false"
)


class _Package(Struct):
    scripts: dict[str, object] = {}


class CommandInputs:
    """What decides a command's effect. `add` gathers it."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._seen: set[object] = set()
        self.paths: list[str] = []
        self.git: list[str] = []  # lines that change whenever what git would act on does
        self.lines: list[str] = []  # for the approver

    def add_surroundings(self, *, with_variables: bool) -> None:
        """Show the folder and the variables that earlier commands have left."""
        ctx = self._ctx
        self._show("In the folder:", [ctx.cwd] if ctx.cwd != ctx.workspace else [])
        rows = [
            f"unset {n}" if value is None else f"{n}={value}" for n, value in ctx.variables.items()
        ]
        self._show("With what earlier commands exported:", rows * with_variables, len(rows))

    async def add(self, script: str, cwd: str) -> None:
        self.paths += named_paths(script, cwd)
        for command in analyse(script, cwd).commands:
            if not is_known(command.folder):
                command = command._replace(folder=cwd)
            await self._add_definitions(command)
            if (use := git_use(command.words)) and self._is_new((use, command.folder)):
                await self._add_git(use, command.folder)

    def _is_new(self, item: object) -> bool:
        is_new = item not in self._seen
        self._seen.add(item)
        return is_new

    async def _add_definitions(self, command: SimpleCommand) -> None:
        """Add the files that a runner reads, which it also looks for further up."""
        names, workspace = definition_files(command.words), self._ctx.workspace
        folders = [one for one in upwards(command.folder) if within(one, workspace)]
        paths = [os.path.join(one, name) for one in folders or [command.folder] for name in names]
        self.paths += paths
        for path in (path for path in paths if os.path.basename(path) == PACKAGE):
            if (scripts := await self._scripts_in(path)) is None:
                continue
            for name, script in scripts_run(command.words, scripts).items():
                if len(self._seen) < _MAX_SCRIPTS and self._is_new((path, name)):
                    if self._ctx.readable(path):
                        self.lines += ["", f"The script {name} is: {self._cut(script, 2000)}"]
                    await self.add(script, os.path.dirname(path))
            break

    async def _scripts_in(self, path: str) -> dict[str, str] | None:
        with contextlib.suppress(FileError, ValueError):
            if data := (await self._ctx.sandbox.look(path, limit=_MAX_PACKAGE_BYTES)).data:
                found = parse_json(data.decode("utf-8-sig"), _Package).scripts
                return {name: script for name, script in found.items() if isinstance(script, str)}
        return None

    async def _add_git(self, use: GitUse, folder: str) -> None:
        location = use.location if all(map(is_known, use.location)) else ()
        git, names = f"{SAFE_GIT} {shlex.join(location)}", use.revisions
        look_up = (
            f"printf '%s\\n' {shlex.join(names)} | {git} cat-file '--batch-check=%(objectname)'"
        )
        ids = await self._output(look_up, folder) if names else []
        found = {name: one for name, one in zip(names, ids, strict=False) if " " not in one}
        if "HEAD" in found and (branch := await self._output(f"{git} symbolic-ref HEAD", folder)):
            found[f"HEAD ({branch[0].removeprefix('refs/heads/')})"] = found.pop("HEAD")
        if use.refs:
            listing = f"{git} for-each-ref '--format=%(refname) %(objectname)' {' '.join(use.refs)}"
            found |= dict(line.rpartition(" ")[::2] for line in await self._output(listing, folder))
        self.git += [f"{name} {one}" for name, one in found.items()]
        self._show("In git:", [f"{name} is at {one[:10]}" for name, one in found.items()])
        if use.pushes and found:
            tips = shlex.join(list(dict.fromkeys(found.values()))[:1000])
            log = (
                f"{git} log --no-color '--format=%h %s' -{_MAX_SHOWN + 1} {tips} --not --remotes --"
            )
            commits = await self._output(log, folder)
            commits[_MAX_SHOWN:] = ["and earlier ones"] * (len(commits) > _MAX_SHOWN)
            self._show("Commits that no remote is known to have:", commits, _MAX_SHOWN + 1)
        if use.commits:
            listing = f"{git} diff --cached --raw --no-abbrev --no-renames --no-color --no-relative"
            staged = await self._output(f"{listing} --ignore-submodules=dirty", folder)
            self.git += staged
            self._show("Staged:", [line.partition("\t")[2] for line in staged])

    def _show(self, title: str, rows: list[str], limit: int = _MAX_SHOWN) -> None:
        shown = [f"  {self._cut(row, 200)}" for row in abridged(rows, limit)]
        if rows and not {title, *shown} <= set(self.lines):  # a script may run git several times
            self.lines += ["", title, *shown]

    def _cut(self, text: str, length: int) -> str:
        return one_line(self._ctx.redactor.text(text), length)  # a cut could split a secret

    async def _output(self, script: str, folder: str) -> list[str]:
        """Run a script in the sandbox, where the command will run, and return its lines."""
        output = b""
        with contextlib.suppress(FileError):  # the command may be the one that makes the folder
            command = Command(script, folder, deadline=30, stderr=False)
            _, output = await capture(self._ctx.sandbox, command, _MAX_OUTPUT_BYTES)
        return output.decode(errors="backslashreplace").split("\n")[:-1]
