"""`config`, `models`, `trust` and `doctor`: show, change and check how redea is set up."""

import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Iterator

import msgspec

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
    text_of,
    warn,
)
from redea.cli.progress import paint
from redea.config import trust as trusting
from redea.config.inventory import inventory
from redea.config.loading import REGISTRY, configure
from redea.config.options import check_workspace
from redea.config.paths import find_paths, host_path
from redea.config.saving import save_setting
from redea.errors import RedeaError, UsageError
from redea.files import decode
from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.settings import KEY_COMMANDS, MODEL
from redea.project.items import Item
from redea.sandbox.settings import ADD_DIRS
from redea.service.checks import Finding, check_sandbox
from redea.service.live_check import LiveCheck
from redea.service.local import LocalClient
from redea.settings.declare import Settings
from redea.settings.layers import Layer, suggestion
from redea.text import abridged, count, one_line, table
from redea.views.transcript import Line, Tone


def workspace_given(args: Arguments) -> str:
    return check_workspace(args.workspace)


def settings_given(args: Arguments) -> Settings:
    found = configure(find_paths(os.environ), os.environ, workspace_given(args), {}, args.layers)
    warn(*found.warnings)
    return found.settings


@command(
    argument(
        "key", nargs="?", metavar="KEY", help="only this setting or group; or `set` or `unset`"
    ),
    argument("change", nargs="*", metavar="WORD", help="KEY VALUE after `set`, KEY after `unset`"),
    argument("--project", action="store_true", help="change the project's file, and not yours"),
    JSON,
    WORKSPACE,
    *SETTING_FLAGS,
)
async def config(args: Arguments) -> int:
    if args.key in ("set", "unset") or args.change or args.project:
        return _save(args)
    settings = settings_given(args)
    chosen = [
        s for k, s in sorted(REGISTRY.items()) if not args.key or f"{k}.".startswith(f"{args.key}.")
    ]
    if not chosen:
        raise UsageError(f"There is no setting `{args.key}`. {suggestion(REGISTRY, args.key)}")
    if args.json:
        found = {
            s.key: {
                "value": settings[s],
                "origin": settings.origin(s).label,
                "description": s.description,
            }
            for s in chosen
        }
        print(as_json(found))
        return 0
    rows = [[s.key, _value(settings[s]), settings.origin(s).label] for s in chosen]
    say(table([["SETTING", "VALUE", "FROM"], *rows]))
    if len(chosen) == 1:
        say(f"\n{chosen[0].description}")
    paths = find_paths(os.environ)
    say(f"\nYour settings file: {paths.config_file}")
    if rules := trusting.saved_rules(paths, workspace := workspace_given(args)):
        say(f"Approved for good, in {trusting.rules_file(paths, workspace)}: {', '.join(rules)}")
    return 0


def _save(args: Arguments) -> int:
    words = [*map(text_of, args.change)]
    words = words[0].split("=", 1) if len(words) == 1 else words
    if len(words) != {"set": 2, "unset": 1}.get(args.key) or args.layers or args.json:
        raise UsageError(
            "To change a setting: `redea config set KEY VALUE`, or `redea config unset KEY`. "
            "Quote a value that has spaces. The only flags are --project and -C."
        )
    key, text = words[0].strip(), words[1] if words[1:] else None
    paths, workspace = find_paths(os.environ), workspace_given(args)
    say("\n".join(save_setting(paths, os.environ, workspace, key, text, project=args.project)))
    return 0


def _value(value: object) -> str:
    return "-" if value is None else as_json(msgspec.to_builtins(value))


@command(
    argument("name", nargs="?", metavar="PROVIDER/MODEL", help="show this model's quirks"),
    JSON,
    WORKSPACE,
    *SETTING_FLAGS,
)
async def models(args: Arguments) -> int:
    if args.name:
        args.layers.append(Layer("the model's name", {MODEL.key: args.name}))
    settings = settings_given(args)
    name = catalog.pick_model(settings, os.environ)
    quirks = catalog.explain(name, settings, os.environ)
    named = args.name or vars(args)[MODEL.key]
    providers = [] if named else catalog.list_providers(settings, os.environ)
    if args.json:
        fields = {q.field: {"value": q.value, "rule": q.rule} for q in quirks}
        print(as_json({"model": name, "quirks": fields, "providers": providers}))
        return 0
    if providers:
        rows = [
            [
                provider.provider,
                provider.api,
                _ways_in(provider),
                provider.default_model or "",
            ]
            for provider in providers
        ]
        say(table([["PROVIDER", "API", "KEY", "DEFAULT MODEL"], *rows]) + "\n")
    shown = [q for q in quirks if named or q.rule != "default"]
    rows = [[q.field, one_line(_value(q.value), 70), q.rule] for q in shown]
    say(table([[name, "VALUE", "RULE"], *rows]))
    return 0


def _ways_in(provider: catalog.ProviderInfo) -> str:
    login = [] if provider.login == "none" else [f"your {provider.login} login"]
    keys = [" or ".join(provider.key_env) + (" (set)" if provider.key_set else "")]
    return " or ".join(filter(None, [*keys, *login]))


@command(WORKSPACE, argument("--revoke", action="store_true", help="stop trusting it"))
async def trust(args: Arguments) -> int:
    workspace, paths = workspace_given(args), find_paths(os.environ)
    files: dict[str, bytes] = {}
    for folder, found in trusting.project_files(paths, workspace).items():
        if found or folder == workspace:
            trusting.trust(paths, folder, found := {} if args.revoke else found)
        files |= {os.path.relpath(f"{folder}/{name}", workspace): found[name] for name in found}
    for name, data in files.items():
        say(f"{name}:\n  " + decode(data).rstrip().replace("\n", "\n  "))
    if files:
        say(f"Trusted these files in {workspace}, until any of them changes.")
    else:
        say(f"Nothing in {workspace} {'is trusted now' if args.revoke else 'needs trust'}.")
    return 0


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
        self._places = find_paths(os.environ)
        self._workspace = workspace_given(args)
        self.chosen = Settings()
        self.items: list[Item] = []

    async def settings(self) -> tuple[str, str]:
        found = configure(self._places, os.environ, self._workspace, {}, self._args.layers)
        self.chosen, self.items = found.settings, inventory(self._places, found, self._workspace)
        return f"valid; yours go in {self._places.config_file}", " ".join(found.warnings)

    async def store(self) -> tuple[str, str]:
        async with LocalClient.connect() as client:
            problems = await client.services.store.check()
            sessions = count(len(await client.services.store.sessions()), "session")
        if problems:
            listed = "".join(f"\n    {problem}" for problem in abridged(problems, _SHOWN_PROBLEMS))
            raise RedeaError(f"these records are damaged, and all else still opens:{listed}")
        if not os.access(self._places.data, os.W_OK):
            raise RedeaError(f"{self._places.data} is not writable. Set REDEA_HOME elsewhere.")
        return f"{client.services.store.name}: every record of {sessions} matches its hash", ""

    async def model(self) -> tuple[str, str]:
        name = catalog.pick_model(self.chosen, os.environ)
        profile = catalog.resolve(name, self.chosen, os.environ)
        self._keys().check(profile)
        if profile.embedded:
            return name, "A small local model manages only simple tasks. Set a provider's key."
        untried = "" if self._args.live else "; --live tries it"
        place = "in your cloud's region" if "{" in profile.base_url else f"at {profile.base_url}"
        return f"{name} {place}{untried}", catalog.retirement_of(profile)

    async def sandbox(self) -> tuple[str, str]:
        probe = await check_sandbox(self._places, os.environ, self.chosen, self._workspace)
        unconfined = "" if probe.confined else "Commands run with all of your rights."
        return f"{probe.confinement}; sees {', '.join(probe.programs)}", probe.caveat or unconfined

    def live(self) -> LiveCheck:
        name = catalog.pick_model(self.chosen, os.environ)
        return LiveCheck(name, self.chosen, self._keys(), self._places.cache / "models")

    def _keys(self) -> Keys:
        path = host_path(self._places, os.environ, self._workspace, self.chosen[ADD_DIRS])
        return Keys(os.environ, self.chosen[KEY_COMMANDS], path, self._places.logins)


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
    parts, findings = _Checks(args), list[Finding]()

    def report(finding: Finding) -> Finding:
        findings.append(finding)
        mark, tone = _MARKS[finding.status]
        if not args.json:
            line = Line(tone, f"{mark} {finding.check}: {finding.text}")
            print(paint(line, sys.stdout), flush=True)
        return finding

    report(Finding("redea", "ok", f"{__version__} on Python {sys.version.split()[0]}"))
    checks = (parts.settings, parts.store, parts.model, parts.sandbox)
    settings, _, model, _ = [report(await _try(check)) for check in checks]
    for finding in _findings_by_file(parts.items):
        report(finding)
    if args.live and "problem" not in (settings.status, model.status):
        async with contextlib.aclosing(parts.live()) as live:
            warn(live.announcement())
            conclusion = live.conclusion([report(found) async for found in live.findings()])
        if args.json:
            findings.append(Finding("report", "ok", conclusion))
        else:
            say(f"\n{conclusion}")
    if args.json:
        print(as_json(findings))
    return int(any(finding.status == "problem" for finding in findings))
