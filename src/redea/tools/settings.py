"""Settings of the built-in tools."""

from typing import Annotated

from msgspec import Meta

from redea.settings.declare import Setting, Settings, always

_LONGEST_WAIT = 600.0  # seconds


def _check_servers(servers: dict[str, str]) -> None:
    for extension in servers:
        if not extension.isalnum():
            raise ValueError(f"{extension!r} should be an extension without its dot, such as py")


PATIENCE: Setting[float] = Setting(
    "shell.patience",
    Annotated[float, Meta(gt=0, le=1e9)],
    120.0,
    "Seconds after which a command without a timeout goes on as a background job.",
    guard=always,
)
DEADLINE: Setting[float] = Setting(
    "shell.deadline",
    Annotated[float, Meta(gt=0, le=1e9)],
    3600.0,
    "Seconds after which a command is killed, unless it has a timeout or began in the background.",
    guard=always,
)
DIAGNOSTICS: Setting[bool] = Setting(
    "diagnostics.enabled",
    bool,
    True,
    "Whether language servers run, to check edits and find symbols. Syntax is checked in any case.",
    guard=lambda current, wanted: not wanted,
)
SERVERS: Setting[dict[str, str]] = Setting(
    "diagnostics.servers",
    dict[str, str],
    {},
    'Language servers by file extension, such as {rs = "rust-analyzer"}. "" turns one off.',
    check=_check_servers,
)
WEB_SEARCH: Setting[bool] = Setting(
    "web.search",
    bool,
    True,
    "Whether the `web` tool may search through the model's provider, which charges for it.",
    guard=lambda current, wanted: current or not wanted,
)


def longest_wait(settings: Settings) -> float:
    """Seconds after which a call returns to the model, whatever `timeout` it has asked for."""
    return max(settings[PATIENCE], _LONGEST_WAIT)
