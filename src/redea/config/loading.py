"""Collects every setting, and merges the layers that apply in a workspace."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.config import declarations
from redea.config.paths import Paths
from redea.config.project_layers import foreign_layers, seen_from
from redea.config.trust import CONFIG, is_trusted
from redea.directors import builtin as directors
from redea.errors import UsageError
from redea.extensions import settings as extensions
from redea.files import decode, encoding_of, read_settings_file
from redea.hooks import settings as hooks
from redea.inference import catalog
from redea.inference import settings as inference
from redea.inference.auth import chatgpt
from redea.inference.auth.chatgpt import ChatGptLogin
from redea.inference.auth.keys import FetchedKeys, Keys
from redea.inference.catalog import price_of
from redea.inference.connect import check_model
from redea.inference.settings import BASE_URL, KEY_COMMANDS, MODEL, PRICE, SUMMARISER
from redea.mcp import settings as mcp
from redea.policy import settings as policy
from redea.policy.settings import MODE, Mode, default_mode, without_void_rules
from redea.project.items import Item
from redea.project.root import project_folders
from redea.sandbox import settings as sandbox
from redea.sandbox.settings import BACKEND
from redea.session import settings as session
from redea.session.settings import ATTEMPT_COUNT, FALLBACK, MAX_COST
from redea.settings.declare import Setting, Settings, declared_in
from redea.settings.layers import (
    Layer,
    Registry,
    Typed,
    entries,
    is_list,
    merge,
    narrow,
    parse_settings,
)
from redea.text import abridged, one_line
from redea.tools import settings as tools
from redea.tracing import settings as tracing
from redea.workspace import settings as recording

REGISTRY: Registry = {
    setting.key: setting
    for setting in declared_in(
        *(inference, policy, sandbox, session, declarations),
        *(tools, directors, recording, extensions, tracing, mcp, hooks),
    )
}


class Configuration(Struct, frozen=True):
    settings: Settings
    warnings: Sequence[str] = ()  # for the user
    requested_settings: Mapping[str, Any] = {}  # what a fleet's task asked for, granted or not
    items: Sequence[Item] = ()  # of other harnesses' settings files
    needs_trust: bool = False  # something in a project's settings is ignored until it is trusted


def configure(
    paths: Paths,
    environ: Mapping[str, str],
    workspace: str,
    recorded: Mapping[str, Any],
    given: Sequence[Layer],
) -> Configuration:
    """Merge, weakest first: the user's file, the project's, variables, `recorded` and `given`."""
    recorded, warnings = without_void_rules(recorded)
    session = Layer("the session", recorded, "other")
    standalone = from_layers(session, *given)[declarations.STANDALONE]
    own = {} if standalone else _parse(paths.config_file, read_settings_file(paths.config_file))
    folders = [] if standalone else project_folders(workspace, paths.home)
    files = [Layer(str(paths.config_file), own, "other"), *_project_layers(paths, folders)]
    reads_foreign = from_layers(files[0], session, *given)[declarations.FOREIGN_FILES]
    foreign, items = foreign_layers(paths, folders) if folders and reads_foreign else ([], [])
    layers = [
        *files,
        *(_without(layer, from_layers(*files).values) for layer in foreign),
        *(
            Layer(f"${s.env}", {s.key: Typed(environ[s.env])}, "other")
            for s in REGISTRY.values()
            if s.env and environ.get(s.env)
        ),
        session,
        *given,
    ]
    settings, withheld = merge(REGISTRY, layers)
    # Whoever has signed in wants their plan to pay, even if some variable holds a key.
    is_open = not (settings[MODEL] or settings[BASE_URL] or standalone)
    if is_open and ChatGptLogin(paths.logins, environ).exists:
        default = f"{chatgpt.PROVIDER}/{catalog.default_model(chatgpt.PROVIDER, settings)}"
        signed_in = Layer("your sign-in", {MODEL.key: default}, "other")
        settings, _ = merge(REGISTRY, [signed_in, *layers])
    warnings += _unused_keys(settings, environ, items)
    if other := _other_model_of_address(settings, files):
        label = settings.origin(BASE_URL).label
        warnings.append(f"The base URL in {label} is for {other}. To use it, pass --base-url.")
        values = {key: value for key, value in settings.values.items() if key != BASE_URL.key}
        settings = Settings(values, settings.origins)
    needs_trust = any(item.state == "needs trust" for item in items)
    for layer in (layer for layer in files if not layer.trusted):
        if keys := ", ".join(key for key in dict.fromkeys(withheld) if key in layer.values):
            needs_trust = True
            warnings.append(
                f"Ignored in {layer.label} until you read it and run `redea trust`: {keys}."
            )
    warnings += _not_in_force(items)
    return Configuration(settings, warnings, items=items, needs_trust=needs_trust)


def _project_layers(paths: Paths, folders: list[str]) -> Iterator[Layer]:
    """Yield a layer for the settings file of each folder that has one, the outermost first."""
    for folder in reversed(folders):
        path = Path(folder, CONFIG)
        if path != paths.config_file and (data := read_settings_file(path)) is not None:
            written = _parse(path, data)
            checked = from_layers(Layer(str(path), written)).values
            # A table is given as it was written, so that it merges key by key.
            values = _raw_tables(written, seen_from(checked, folder, folders[0]))
            yield Layer(str(path), values, "project", is_trusted(paths, folder, {CONFIG: data}))


def _raw_tables(raw: Mapping[str, Any], checked: Mapping[str, Any]) -> dict[str, Any]:
    written = {setting.key: value for setting, value in entries(REGISTRY, raw, "")}
    return {key: x if isinstance(x, list | tuple) else written[key] for key, x in checked.items()}


def _without(layer: Layer, chosen: Collection[str]) -> Layer:
    """A foreign layer without the single values, such as the mode, that redea's own files set."""
    kept = {k: v for k, v in layer.values.items() if isinstance(v, list) or k not in chosen}
    return replace(layer, values=kept)


def _not_in_force(items: Sequence[Item]) -> Iterator[str]:
    """Yield a warning for each file with restrictions that do not hold, or that needs trust."""
    for file in dict.fromkeys(item.file for item in items):
        own = [item for item in items if item.file == file]
        limits = [one_line(x.what, 80) for x in own if x.restricts and x.state == "not supported"]
        if limits:
            listed = "; ".join(abridged(limits, 4))
            yield f"Not in force from {file}: {listed}. `redea doctor` says why."
        if waiting := [one_line(x.what, 60) for x in own if x.state == "needs trust"]:
            listed = "; ".join(abridged(sorted(waiting, key=lambda x: x[:4] != "hook"), 3))
            yield f"Ignored in {file} until you read it and run `redea trust`: {listed}."


def _unused_keys(
    settings: Settings, environ: Mapping[str, str], items: Sequence[Item]
) -> Iterator[str]:
    """Yield a warning for each way to a model that the user has set up to no effect."""
    known = catalog.key_variables(settings) if settings[KEY_COMMANDS] else ()
    for name in settings[KEY_COMMANDS]:
        if name not in known:
            hint = "".join(f" Did you mean {x}?" for x in get_close_matches(name, known, 1))
            yield f"No provider reads {name}, so its entry in {KEY_COMMANDS.key} is unused.{hint}"
    ways = [item for item in items if item.reaches_model]
    if ways and not settings[BASE_URL] and not catalog.can_authenticate(settings, environ):
        yield from (f"Not in force from {x.file}: {x.what} ({x.why})." for x in ways)


def _other_model_of_address(settings: Settings, files: list[Layer]) -> str | None:
    """The model that a file gave the base URL for, if another provider's has been chosen since.

    That provider's key must not go to this address.
    """
    labels = [layer.label for layer in files]
    if (label := settings.origin(BASE_URL).label) not in labels:
        return None
    named = from_layers(*files[: labels.index(label) + 1])[MODEL]
    return named if catalog.provider_of(named) != catalog.provider_of(settings[MODEL]) else None


def _parse(path: Path, data: bytes | None) -> dict[str, Any]:
    if not data:
        return {}
    try:
        values = parse_settings(decode(data))
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct or remove it.") from None
    # A legacy encoding is only a guess, and a rule that is misread would protect nothing.
    guards = str([values[key] for key in values if key.startswith(("policy", "sandbox"))])
    if not (guards.isascii() or (encoding_of(data) or "").startswith("utf")):
        raise UsageError(
            f"{path} is not valid UTF-8, so the letters outside ASCII in its `policy` or `sandbox` "
            "settings could be misread. Save it as UTF-8."
        )
    return values


def configure_session(
    paths: Paths,
    environ: Mapping[str, str],
    workspace: str,
    recorded: Mapping[str, Any],
    given: Sequence[Layer],
) -> Configuration:
    """As `configure`, and also fix the model and its address.

    Variables may have chosen those, and a later run in another shell must find the same ones.
    """
    found = configure(paths, environ, workspace, recorded, given)
    model = catalog.pick_model(found.settings, environ)
    if model != (before := recorded.get(MODEL.key, model)):
        stale = _tied_to_model(before, model)
        recorded = {key: value for key, value in recorded.items() if key not in stale}
        found = configure(paths, environ, workspace, recorded, given)
    provider, _, name = model.partition("/")
    if name.startswith(("./", "../")):  # a model in a file
        model = f"{provider}/{os.path.abspath(name)}"
    settings = found.settings.replaced({MODEL.key: model})
    if settings[BASE_URL] is None and environ.get(catalog.address_variable(provider, settings)):
        address = catalog.resolve(model, settings, environ).base_url
        settings = settings.replaced({BASE_URL.key: address})
    return replace(found, settings=settings)


def _tied_to_model(before: str | None, after: str | None) -> set[str]:
    """The keys of the settings that do not carry over from one model to the other."""
    if catalog.provider_of(before) != catalog.provider_of(after):
        return {PRICE.key, BASE_URL.key}  # one provider's key must not go to another's server
    return {PRICE.key} if before != after else set()


def narrowed(
    limit: Settings, wanted: Settings, free: Collection[Setting[Any]]
) -> tuple[Settings, list[str]]:
    """`limit`, changed by each wanted value that is in `free` or gives no more authority.

    A subagent's settings and a fleet task's are both made this way. Also returns the refused keys.
    """
    settings, refused = narrow(REGISTRY, limit, wanted, free)
    stale = _tied_to_model(limit[MODEL], settings[MODEL]) - (wanted.values.keys() - refused)
    values = {key: value for key, value in settings.values.items() if key not in stale}
    return Settings(values, settings.origins), refused


def check_models(
    settings: Settings, paths: Paths, environ: Mapping[str, str], keys: FetchedKeys | None = None
) -> None:
    """Refuse now a missing key or price, which would otherwise fail after the user has left."""
    for name in filter(None, [settings[MODEL], settings[FALLBACK], settings[SUMMARISER]]):
        profile = catalog.resolve(name, settings, environ)
        check_model(
            profile, Keys(environ, settings[KEY_COMMANDS], logins=paths.logins, fetched=keys)
        )
        has_limit = settings[MAX_COST] or settings[declarations.BATCH_COST]
        if has_limit and price_of(profile, settings) is None:
            flag = "--max-cost" if settings[MAX_COST] else "--batch-cost"
            raise UsageError(
                f"{flag} needs the price of {name}, which is unknown. Give it in dollars "
                "for a million tokens: --set 'model.price={input = 3, output = 15}'."
            )


def attempt_settings(settings: Settings, model: str) -> Settings:
    """The settings of one attempt, on this model."""
    own = settings.replaced({ATTEMPT_COUNT.key: 1, declarations.ATTEMPT_MODELS.key: ()})
    return narrowed(own, Settings({MODEL.key: model}), [MODEL])[0]


def check_attempts(
    settings: Settings, paths: Paths, environ: Mapping[str, str], keys: FetchedKeys | None = None
) -> None:
    """Refuse attempts that nothing would judge, or whose models cannot be used."""
    count, models = settings[ATTEMPT_COUNT], settings[declarations.ATTEMPT_MODELS]
    is_asked_for = count > 1 or settings.origin(declarations.ATTEMPT_MODELS).kind == "caller"
    if is_asked_for and len(models) > count:
        raise UsageError(f"That is {len(models)} models, so give --attempts {len(models)} or more.")
    if is_asked_for and count == 1:
        raise UsageError("--attempt-model needs --attempts. For one try, use --model.")
    if count > 1 and not (settings[directors.VERIFY] or settings[directors.GOAL]):
        raise UsageError(
            "Attempts need something that judges them: --verify COMMAND or --goal TEXT. In the "
            "terminal, use /set verify.command=COMMAND."
        )
    for model in models if count > 1 else ():
        check_models(attempt_settings(settings, model), paths, environ, keys)


def mode_of(settings: Settings) -> Mode:
    """The mode that the settings choose. A Director can still make a session read-only."""
    return settings[MODE] or default_mode(settings[BACKEND])


def from_layers(*layers: Layer) -> Settings:
    """The checked values of these layers alone, without any file or variable."""
    return merge(REGISTRY, layers)[0]


def typed_value(key: str, text: str) -> object:
    """The likeliest reading of the text that this setting takes, or else the likeliest of all."""
    readings = list(Typed(text).readings())
    for value in readings:
        with contextlib.suppress(UsageError):
            from_layers(Layer("The change", {key: value}, "other"))
            return value
    return readings[0]


def refuse_removals(settings: Settings, values: Mapping[str, Any]) -> None:
    """Raise if the values only leave entries out of a list that can only grow."""
    for key, wanted in from_layers(Layer("The change", values, "other")).values.items():
        setting = REGISTRY[key]
        grows = (setting.accumulates or setting.adds) and is_list(setting)
        kept = [x for x in settings[setting] if x not in wanted] if grows else []
        if kept and all(entry in settings[setting] for entry in wanted):
            listed = ", ".join(abridged([one_line(str(x), 60) for x in kept], 5))
            raise UsageError(
                f"A session can only add to `{key}`, so in this one these stay: {listed}. "
                "`redea config` shows what a new session gets, and from which file."
            )


def recordable(settings: Settings) -> dict[str, Any]:
    """The values that a session records, as JSON.

    What a project's file may set only with trust is left out, so that it ends with that trust.
    """

    def lasts(setting: Setting[Any]) -> bool:
        harmless = setting.accumulates or setting.guard(setting.default, settings[setting])
        return setting.recorded and (harmless or settings.origin(setting).kind != "project")

    values = {key: value for key, value in settings.values.items() if lasts(REGISTRY[key])}
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(values))
    return plain


def unrecorded(settings: Settings) -> Layer:
    """The values that belong to the process and not to a session, such as `run.attended`."""
    values = settings.values.items()
    return Layer("this run", {k: v for k, v in values if not REGISTRY[k].recorded}, "other")
