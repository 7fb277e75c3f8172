"""The settings that apply in a workspace, gathered from every layer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from redea.config import declarations as engine
from redea.config.paths import Paths
from redea.config.trust import CONFIG, is_trusted
from redea.directors import builtin as directors
from redea.errors import UsageError
from redea.extensions import settings as extensions
from redea.files import decode, read_settings_file
from redea.inference import settings as inference
from redea.mcp import settings as mcp
from redea.policy import settings as policy
from redea.sandbox import settings as sandbox
from redea.session import settings as session
from redea.settings.declare import Setting, Settings
from redea.settings.layers import Layer, Registry, Typed, merge, parse_toml
from redea.tools import settings as tools
from redea.tracing import settings as tracing
from redea.workspace import settings as recording

REGISTRY: Registry = {
    setting.key: setting
    for module in (
        inference,
        policy,
        sandbox,
        session,
        engine,
        tools,
        directors,
        recording,
        extensions,
        tracing,
        mcp,
    )
    for setting in vars(module).values()
    if isinstance(setting, Setting)
}


class Configuration(Struct, frozen=True):
    settings: Settings
    warnings: list[str]
    wishes: Mapping[str, Any] = {}


def configure(
    folders: Paths,
    environ: Mapping[str, str],
    workspace: str,
    recorded: Mapping[str, Any],
    given: Sequence[Layer],
) -> Configuration:
    """A session's recorded settings outrank files and variables, and give way to `given`."""
    project = Path(workspace, CONFIG)
    data = read_settings_file(project) if project != folders.config_file else None
    trusted = data is None or is_trusted(folders, workspace, {CONFIG: data})
    settings, withheld = merge(
        REGISTRY,
        [
            _file_layer(
                folders.config_file, read_settings_file(folders.config_file), "other", trusted=True
            ),
            _file_layer(project, data, "project", trusted=trusted),
            *(
                Layer(f"${s.env}", {s.key: Typed(environ[s.env])}, "other")
                for s in REGISTRY.values()
                if s.env and environ.get(s.env)
            ),
            Layer("the session", recorded, "other"),
            *given,
        ],
    )
    warning = (
        f"Ignored in {project} until you read it and run `redea trust`: {', '.join(withheld)}."
    )
    return Configuration(settings, [warning] if withheld else [])


def _file_layer(
    path: Path, data: bytes | None, kind: Literal["project", "other"], *, trusted: bool
) -> Layer:
    try:
        return Layer(str(path), parse_toml(decode(data or b"")), kind, trusted)
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct or remove it.") from None


def recordable(settings: Settings) -> dict[str, Any]:
    """What a project's file may set only with trust is left out, and so ends with that trust."""

    def lasts(setting: Setting[Any]) -> bool:
        harmless = setting.accumulates or setting.guard(setting.default, settings[setting])
        by_project = settings.origin(setting).kind == "project"
        return setting.recorded and (harmless or not by_project)

    values = {key: value for key, value in settings.values.items() if lasts(REGISTRY[key])}
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(values))
    return plain
