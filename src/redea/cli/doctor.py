"""`doctor`: try each part that a run needs."""

import os
import sys
from collections.abc import Awaitable, Callable

from msgspec import Struct

from redea import __version__
from redea.cli.command import JSON, SETTING_FLAGS, WORKSPACE, Arguments, as_json, command, opened
from redea.cli.progress import paint
from redea.cli.setup import workspace_given
from redea.config.loading import configure
from redea.config.paths import find_paths
from redea.engine.trying import try_sandbox
from redea.errors import RedeaError
from redea.inference import catalog
from redea.inference.wire import require_key
from redea.settings.declare import Settings
from redea.text import count
from redea.views.transcript import Line, Tone

_SHOWN = 20
_LOOKS: dict[str, tuple[str, Tone]] = {
    "ok": ("✓", "plain"),
    "warning": ("!", "warning"),
    "problem": ("✗", "bad"),
}


class Finding(Struct):
    check: str
    status: str
    text: str


class _Examination:
    """Each check returns what it found, and a caveat if it has one."""

    def __init__(self, args: Arguments) -> None:
        self._args = args
        self._places = find_paths(os.environ)
        self._workspace = workspace_given(args)
        self._settings = Settings()

    async def settings(self) -> tuple[str, str]:
        found = configure(self._places, os.environ, self._workspace, {}, self._args.layers)
        self._settings = found.settings
        return f"valid; yours go in {self._places.config_file}", " ".join(found.warnings)

    async def store(self) -> tuple[str, str]:
        async with opened() as services:
            problems = await services.store.check()
            sessions = count(len(await services.store.sessions()), "session")
        if problems:
            more = [f"and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
            listed = "".join(f"\n    {problem}" for problem in [*problems[:_SHOWN], *more])
            raise RedeaError(f"these records are damaged, and all else still opens:{listed}")
        if not os.access(self._places.data, os.W_OK):
            raise RedeaError(f"{self._places.data} is not writable. Set REDEA_HOME elsewhere.")
        return f"{services.store.name}: every record of {sessions} matches its hash", ""

    async def model(self) -> tuple[str, str]:
        name = catalog.pick_model(self._settings, os.environ)
        profile = catalog.resolve(name, self._settings, os.environ)
        require_key(profile, os.environ)
        if profile.embedded:
            return name, "A small local model manages only simple tasks. Set a provider's key."
        return f"{name} at {profile.base_url} (not contacted)", ""

    async def sandbox(self) -> tuple[str, str]:
        probe = await try_sandbox(self._places, os.environ, self._settings, self._workspace)
        unconfined = "" if probe.confined else "Commands run with all of your rights."
        return f"{probe.confinement}; sees {', '.join(probe.programs)}", probe.caveat or unconfined


async def _try(check: Callable[[], Awaitable[tuple[str, str]]]) -> Finding:
    try:
        text, caveat = await check()
    except RedeaError as error:
        return Finding(check.__name__, "problem", str(error))
    return Finding(check.__name__, "warning" if caveat else "ok", f"{text}\n    {caveat}".strip())


@command(JSON, WORKSPACE, *SETTING_FLAGS)
async def doctor(args: Arguments) -> int:
    parts = _Examination(args)
    findings = [Finding("redea", "ok", f"{__version__} on Python {sys.version.split()[0]}")]
    findings += [await _try(c) for c in (parts.settings, parts.store, parts.model, parts.sandbox)]
    if args.json:
        print(as_json(findings))
    else:
        for finding in findings:
            mark, tone = _LOOKS[finding.status]
            print(paint(Line(tone, f"{mark} {finding.check}: {finding.text}"), sys.stdout))
    return int(any(finding.status == "problem" for finding in findings))
