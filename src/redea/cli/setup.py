"""`config`, `models` and `trust`: show and change how redea is set up."""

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
    settings_given,
    text_of,
)
from redea.config import trust as trusting
from redea.config.loading import REGISTRY
from redea.config.options import check_workspace
from redea.config.paths import find_paths
from redea.config.saving import save_setting
from redea.errors import UsageError
from redea.files import decode
from redea.inference import catalog
from redea.inference.settings import MODEL
from redea.settings.layers import Layer, suggestion
from redea.text import one_line, table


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
    if rules := trusting.saved_rules(paths, workspace := check_workspace(args.workspace)):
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
    paths, workspace = find_paths(os.environ), check_workspace(args.workspace)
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
        rows = [[p.provider, p.api, _credentials(p), p.default_model or ""] for p in providers]
        say(table([["PROVIDER", "API", "KEY", "DEFAULT MODEL"], *rows]) + "\n")
    shown = [q for q in quirks if named or q.rule != "default"]
    rows = [[q.field, one_line(_value(q.value), 70), q.rule] for q in shown]
    say(table([[name, "VALUE", "RULE"], *rows]))
    return 0


def _credentials(provider: catalog.ProviderInfo) -> str:
    login = [] if provider.login == "none" else [f"your {provider.login} login"]
    keys = [" or ".join(provider.key_env) + (" (set)" if provider.key_set else "")]
    return " or ".join(filter(None, [*keys, *login]))


@command(WORKSPACE, argument("--revoke", action="store_true", help="stop trusting it"))
async def trust(args: Arguments) -> int:
    workspace, paths = check_workspace(args.workspace), find_paths(os.environ)
    files: dict[str, bytes] = {}
    for folder, found in trusting.project_files(paths, workspace).items():
        trusted = {} if args.revoke else found
        if found or folder == workspace:
            trusting.trust(paths, folder, trusted)
        files |= {os.path.relpath(f"{folder}/{name}", workspace): x for name, x in trusted.items()}
    for name, data in files.items():
        say(f"{name}:\n  " + decode(data).rstrip().replace("\n", "\n  "))
    if files:
        say(f"Trusted these files in {workspace}, until any of them changes.")
    else:
        say(f"Nothing in {workspace} {'is trusted now' if args.revoke else 'needs trust'}.")
    return 0
