"""The commands that show or change how redea is set up."""

import os

import msgspec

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
from redea.config import trust as trusting
from redea.config.loading import REGISTRY, configure
from redea.config.paths import find_paths
from redea.engine.opening import Options, workspace_of
from redea.errors import UsageError
from redea.files import decode
from redea.inference import catalog
from redea.inference.settings import MODEL
from redea.session.state import State
from redea.settings.declare import Settings
from redea.settings.layers import Layer, suggestion
from redea.text import one_line, table


def workspace_given(args: Arguments) -> str:
    return workspace_of(State(), Options(args.workspace))


def settings_given(args: Arguments) -> Settings:
    found = configure(find_paths(os.environ), os.environ, workspace_given(args), {}, args.layers)
    warn(*found.warnings)
    return found.settings


@command(
    argument("key", nargs="?", metavar="KEY", help="only this setting, or this group"),
    JSON,
    WORKSPACE,
    *SETTING_FLAGS,
)
async def config(args: Arguments) -> int:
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
                " or ".join(provider.key_env) + (" (set)" if provider.key_set else ""),
                provider.default_model or "",
            ]
            for provider in providers
        ]
        say(table([["PROVIDER", "API", "KEY", "DEFAULT MODEL"], *rows]) + "\n")
    shown = [q for q in quirks if named or q.rule != "default"]
    rows = [[q.field, one_line(_value(q.value), 70), q.rule] for q in shown]
    say(table([[name, "VALUE", "RULE"], *rows]))
    return 0


@command(WORKSPACE, argument("--revoke", action="store_true", help="stop trusting it"))
async def trust(args: Arguments) -> int:
    workspace, paths = workspace_given(args), find_paths(os.environ)
    files = {} if args.revoke else trusting.gated_files(workspace)
    trusting.trust(paths, workspace, files)
    for name, data in files.items():
        say(f"{name}:\n  " + decode(data).rstrip().replace("\n", "\n  "))
    if files:
        say(f"Trusted these files in {workspace}, until any of them changes.")
    else:
        say(f"Nothing in {workspace} {'is trusted now' if args.revoke else 'needs trust'}.")
    return 0
