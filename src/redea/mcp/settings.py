"""Which MCP servers there are, and how long they may take."""

from typing import Annotated

from msgspec import Meta, Struct

from redea.settings.declare import Setting, lower

_Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class Server(Struct, frozen=True, omit_defaults=True):
    """An entry of `mcpServers`. Fields that only other programs know are ignored."""

    type: str = ""
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    disabled: bool = False


def _no_literal_secrets(servers: dict[str, Server]) -> None:
    from redea.mcp.variables import literal_secrets

    for name, server in servers.items():
        for label in literal_secrets(server):
            raise ValueError(
                f"{label} of the server {name} is a secret, and sessions record this setting. "
                "Write ${VARIABLE} in its place, or use `redea mcp add`"
            )


SERVERS: Setting[dict[str, Server]] = Setting(
    "mcp.servers",
    dict[str, Server],
    {},
    "MCP servers by name, in the shape of `mcpServers` in .mcp.json. "
    "A secret must be written as ${VARIABLE}.",
    check=_no_literal_secrets,
)
OFF: Setting[tuple[str, ...]] = Setting(
    "mcp.off",
    tuple[str, ...],
    (),
    'MCP servers to leave off, by name or pattern. "*" turns MCP off.',
    guard=lambda current, wanted: set(wanted) >= set(current),
)
START_TIMEOUT: Setting[float] = Setting(
    "mcp.start_timeout",
    _Seconds,
    60.0,
    "Seconds that an MCP server gets to start, and to list its tools.",
    guard=lower,
)
TIMEOUT: Setting[float] = Setting(
    "mcp.timeout",
    _Seconds,
    300.0,
    "Seconds that a call to an MCP tool may take. After that its outcome is unknown.",
    guard=lower,
)
