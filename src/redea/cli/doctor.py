"""`doctor`: checks the settings, the store, the model and the sandbox."""

import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Iterator

from redea import __version__
from redea.cli.command import (
    JSON,
    SETTING_FLAGS,
    WORKSPACE,
    Arguments,
    argument,
    as_json,
    command,
    say,
    warn,
)
from redea.cli.progress import paint
from redea.config.inventory import inventory
from redea.config.loading import configure
from redea.config.options import check_workspace
from redea.config.paths import find_paths, host_path
from redea.errors import RedeaError
from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.settings import KEY_COMMANDS
from redea.project.items import Item
from redea.sandbox.settings import ADD_DIRS
from redea.service.checks import Finding, check_sandbox
from redea.service.live_check import LiveCheck
from redea.service.local import LocalClient
from redea.settings.declare import Settings
from redea.text import abridged, count, one_line
from redea.views.transcript import Line, Tone

_SHOWN_PROBLEMS = 20
_MARKS: dict[str, tuple[str, Tone]] = {
    "ok": ("✓", "plain"),
    "warning": ("!", "warning"),
    "problem": ("✗", "bad"),
}


class _Checks:
    """The checks of `doctor`. Each returns what it found and a caveat, or raises."""

    def __init__(self, args: Arguments) -> None:
        self._args = args
        self._paths = find_paths(os.environ)
        self._workspace = check_workspace(args.workspace)
        self._settings = Settings()
        self.items: list[Item] = []

    async def settings(self) -> tuple[str, str]:
        found = configure(self._paths, os.environ, self._workspace, {}, self._args.layers)
        self._settings, self.items = found.settings, inventory(self._paths, found, self._workspace)
        return f"valid; yours go in {self._paths.config_file}", " ".join(found.warnings)

    async def store(self) -> tuple[str, str]:
        async with LocalClient.connect() as client:
            problems = await client.services.store.check()
            sessions = count(len(await client.services.store.sessions()), "session")
        if problems:
            listed = "".join(f"\n    {problem}" for problem in abridged(problems, _SHOWN_PROBLEMS))
            raise RedeaError(f"these records are damaged, and all else still opens:{listed}")
        if not os.access(self._paths.data, os.W_OK):
            raise RedeaError(f"{self._paths.data} is not writable. Set REDEA_HOME elsewhere.")
        return f"{client.services.store.name}: every record of {sessions} matches its hash", ""

    async def model(self) -> tuple[str, str]:
        name = catalog.pick_model(self._settings, os.environ)
        profile = catalog.resolve(name, self._settings, os.environ)
        self._keys().check(profile)
        if profile.embedded:
            return name, "A small local model manages only simple tasks. Set a provider's key."
        untried = "" if self._args.live else "; --live tries it"
        place = "in your cloud's region" if "{" in profile.base_url else f"at {profile.base_url}"
        return f"{name} {place}{untried}", catalog.retirement_of(profile)

    async def sandbox(self) -> tuple[str, str]:
        probe = await check_sandbox(self._paths, os.environ, self._settings, self._workspace)
        unconfined = "" if probe.confined else "Commands run with all of your rights."
        return f"{probe.confinement}; sees {', '.join(probe.programs)}", probe.caveat or unconfined

    def live(self) -> LiveCheck:
        name = catalog.pick_model(self._settings, os.environ)
        return LiveCheck(name, self._settings, self._keys(), self._paths.cache / "models")

    def _keys(self) -> Keys:
        path = host_path(self._paths, os.environ, self._workspace, self._settings[ADD_DIRS])
        return Keys(os.environ, self._settings[KEY_COMMANDS], path, self._paths.logins)


def _findings_by_file(items: list[Item]) -> Iterator[Finding]:
    """Yield a finding for each file of the set-up, with what becomes of each item in it."""
    for file in dict.fromkeys(item.file for item in items):
        own = [item for item in items if item.file == file]
        lines = [f"{x.state}: {one_line(x.what, 100)}{x.why and f' ({x.why})'}" for x in own]
        is_whole = all(item.state == "used" for item in own)
        text = file + ("\n    " if own[1:] else " - ") + "\n    ".join(lines)
        yield Finding("set-up", "ok" if is_whole else "warning", text)


async def _try(check: Callable[[], Awaitable[tuple[str, str]]]) -> Finding:
    try:
        text, caveat = await check()
    except RedeaError as error:
        return Finding(check.__name__, "problem", str(error))
    return Finding(check.__name__, "warning" if caveat else "ok", f"{text}\n    {caveat}".strip())


@command(
    argument("--live", action="store_true", help="also try the model, which costs a few cents"),
    JSON,
    WORKSPACE,
    *SETTING_FLAGS,
)
async def doctor(args: Arguments) -> int:
    checks, findings = _Checks(args), list[Finding]()

    def report(finding: Finding) -> Finding:
        findings.append(finding)
        mark, tone = _MARKS[finding.status]
        if not args.json:
            line = Line(tone, f"{mark} {finding.check}: {finding.text}")
            print(paint(line, sys.stdout), flush=True)
        return finding

    report(Finding("redea", "ok", f"{__version__} on Python {sys.version.split()[0]}"))
    basic = (checks.settings, checks.store, checks.model, checks.sandbox)
    settings, _, model, _ = [report(await _try(check)) for check in basic]
    for finding in _findings_by_file(checks.items):
        report(finding)
    if args.live and "problem" not in (settings.status, model.status):
        async with contextlib.aclosing(checks.live()) as live:
            warn(live.announcement())
            conclusion = live.conclusion([report(found) async for found in live.findings()])
        if args.json:
            findings.append(Finding("report", "ok", conclusion))
        else:
            say(f"\n{conclusion}")
    if args.json:
        print(as_json(findings))
    return int(any(finding.status == "problem" for finding in findings))
