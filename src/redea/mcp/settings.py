"""The settings under `mcp`, and a server's entry with the variables and secrets in it."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated
from urllib.parse import unquote

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from redea.errors import UsageError
from redea.redaction.finding import secrets_in_environ
from redea.redaction.redactor import Redactor
from redea.redaction.shapes import Secret
from redea.settings.declare import Setting, lower

_VARIABLE = r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}"  # ${NAME}, ${env:NAME} or ${NAME:-default}
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class OAuthClient(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """redea's identity at a server's OAuth provider, in place of dynamic registration."""

    client_metadata_url: str = ""
    client_id: str = ""
    issuer: str = ""  # where that id was registered


class Server(Struct, frozen=True, omit_defaults=True):
    """An entry of `mcpServers`. Fields that only other programs know are ignored."""

    type: str = ""
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    oauth: OAuthClient | None = None
    disabled: bool = False
    enabled: bool = True  # other programs spell it this way
    disabled_tools: tuple[str, ...] = field(default=(), name="disabledTools")
    excluded_tools: tuple[str, ...] = field(default=(), name="excludeTools")  # likewise
    only_tools: tuple[str, ...] | None = field(default=None, name="includeTools")

    def offers(self, tool: str) -> bool:
        is_wanted = self.only_tools is None or tool in self.only_tools
        return is_wanted and tool not in (*self.disabled_tools, *self.excluded_tools)

    @property
    def is_on(self) -> bool:
        return self.enabled and not self.disabled


def _no_literal_secrets(servers: dict[str, Server]) -> None:
    for name, server in servers.items():
        if labels := literal_secrets(server):
            raise ValueError(
                f"{labels[0]} of the server {name} is a secret, and sessions record this setting. "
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


def expand_variables(
    server: Server, workspace: str, environ: Mapping[str, str], missing: str | None = None
) -> Server:
    """Fill in an entry's variables. An unset one raises UsageError, unless `missing` is given."""
    values = {**environ, "workspaceFolder": workspace, "CLAUDE_PROJECT_DIR": workspace}

    def value(found: re.Match[str]) -> str:
        name, default = found.groups()
        if default is not None:
            return values.get(name) or default
        if (given := values.get(name, missing)) is None:
            raise UsageError(f"its entry needs the variable {name}, which is not set")
        return given

    def fill(text: str) -> str:
        return re.sub(_VARIABLE, value, text)

    return replace(
        server,
        command=fill(server.command),
        args=tuple(map(fill, server.args)),
        env={name: fill(text) for name, text in server.env.items()},
        cwd=fill(server.cwd),
        url=fill(server.url).strip(),
        headers={name: fill(text).strip() for name, text in server.headers.items()},
    )


def secrets_of(server: Server) -> Iterator[Secret]:
    """Yield each flag, URL part, header or variable that is named as a secret."""
    flags = [pair for pair in pairwise(server.args) if re.fullmatch(r"-[\w-]+", pair[0])]
    places = [(name, value) for name, value in flags if not value.startswith("-")]
    for text in (server.url, *server.args):
        places.append(("url", text if "://" in text else ""))
        for name, value in re.findall(r"(?:^|[?&])([\w.-]+)=([^&]+)", text):
            places += (name, value), (name, unquote(value))
    headers = re.findall(r"(?m)^([\w-]+): *(.+)", "\n".join(server.args))
    for name, value in (*server.headers.items(), *headers):
        credential = re.sub(r"(?i)^(bearer|basic|token)\b *", "", value)
        places.append((re.sub(r"(?i)authorization", "auth", name), credential))
    for name, value in (*places, *server.env.items()):
        yield from secrets_in_environ({name.lstrip("-"): value})


def literal_secrets(server: Server) -> list[str]:
    """Describe each secret that an entry spells out, instead of taking it from a variable."""
    bare = expand_variables(server, "", {}, missing="")
    texts = [bare.url, *bare.args, *bare.env.values(), *bare.headers.values()]
    shaped = any(Redactor().marks(text) for text in texts)
    return [f"`{secret.name}`" for secret in secrets_of(bare)] + (["a value"] if shaped else [])
