"""The settings of the sandbox and of its network access."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from redea.sandbox.hosts import PRESETS, Allowlist
from redea.settings.declare import Setting, always, lower, subset

BackendName = Literal["native", "command", "none"]
Port = Annotated[int, Meta(ge=1, le=65535)]


def size(text: str) -> float:
    """Return a size such as "2GB" in bytes. No text means no limit."""
    if not text:
        return float("inf")
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match:
        raise ValueError('give a size with its unit, such as "512MB" or "4GB"')
    value: float = float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1)
    if value < 16 << 20:
        raise ValueError("give at least 16MB")
    return value


def _check_paths(values: tuple[str, ...]) -> None:
    if any(not value or "\0" in value for value in values):
        raise ValueError("give paths that are not empty")


def _check_variables(values: tuple[str, ...]) -> None:
    for value in values:
        if not re.fullmatch(r"[\w*]+|\w+=[^\0]*", value):
            raise ValueError(f"give NAME, PREFIX_* or NAME=VALUE, not {value!r}")


def _smaller(current: str, wanted: str) -> bool:
    return size(wanted) <= size(current)


def _only_off(current: bool | None, wanted: bool | None) -> bool:
    return wanted is False or wanted == current


BACKEND: Setting[BackendName] = Setting(
    "sandbox.backend",
    BackendName,
    "native",
    "What confines commands and file tools: the system itself, `sandbox.command`, or nothing.",
    flag="--sandbox",
    metavar="native|command|none",
)
COMMAND: Setting[tuple[str, ...]] = Setting(
    "sandbox.command",
    tuple[str, ...],
    (),
    'For the `command` backend, what runs a program elsewhere, such as `["ssh", "builder"]`. '
    "`{workspace}` stands for the workspace's path.",
)
ADD_DIRS: Setting[tuple[str, ...]] = Setting(
    "sandbox.add_dirs",
    tuple[str, ...],
    (),
    "Folders that are writable besides the workspace.",
    flag="--add-dir",
    metavar="DIR",
    check=_check_paths,
    guard=subset,
)
READ: Setting[tuple[str, ...]] = Setting(
    "sandbox.read",
    tuple[str, ...],
    (),
    "Files and folders that are readable besides the system and toolchains.",
    check=_check_paths,
    guard=subset,
)
HIDE: Setting[tuple[str, ...]] = Setting(
    "sandbox.hide",
    tuple[str, ...],
    (),
    "Files and folders that the agent can never read, as paths or globs from the workspace.",
    check=_check_paths,
    guard=always,
    accumulates=True,
)
ENV: Setting[tuple[str, ...]] = Setting(
    "sandbox.env",
    tuple[str, ...],
    (),
    "More variables for commands: `NAME` or `PREFIX_*` passes yours on, `NAME=VALUE` sets one.",
    check=_check_variables,
    guard=subset,
)
MEMORY: Setting[str] = Setting(
    "sandbox.memory",
    str,
    "",
    'The memory that a command and all its children may use, such as "2GB". No cap by default.',
    check=size,
    guard=_smaller,
)
PROCESSES: Setting[int] = Setting(
    "sandbox.processes",
    Annotated[int, Meta(ge=2)],
    2048,
    "The processes that a command may have at once. Threads do not count.",
    guard=lower,
)
NETWORK_ALLOW: Setting[tuple[str, ...]] = Setting(
    "network.allow",
    tuple[str, ...],
    (),
    "What commands may reach: `example.org`, `*.example.org`, `host:port`, an address, a range "
    f"such as `10.1.0.0/16`, or a preset ({', '.join(PRESETS)}).",
    check=Allowlist,
    guard=subset,
)
PUBLISH: Setting[tuple[int, ...]] = Setting(
    "network.publish",
    Annotated[tuple[Port, ...], Meta(max_length=50)],
    (),
    "Ports of the sandbox that you can open at localhost, such as `[3000, 5173]`.",
    guard=subset,
    inherited=False,
)
OUTSIDE: Setting[bool | None] = Setting(
    "sandbox.outside",
    bool,
    None,
    "Whether a command can run outside the sandbox, each time with approval. Unless this is set, "
    "it can, except on a server or a worker.",
    guard=_only_off,
)
GIT_LOGIN: Setting[bool | None] = Setting(
    "sandbox.git_login",
    bool,
    None,
    "Whether git in the sandbox fetches, pushes and signs as you, with the secrets kept outside. "
    "Unless this is set, it does, except on a server or a worker.",
    guard=_only_off,
)
ATTEMPT_HOSTS: Setting[tuple[str, ...]] = Setting(
    "attempts.hosts",
    tuple[str, ...],
    ("registries",),
    "Those of `network.allow` that attempts reach without a question, each attempt for itself.",
    check=Allowlist,
    guard=subset,
)
