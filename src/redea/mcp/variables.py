"""The variables in a server's entry, the secrets that it holds, and what a server inherits."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from urllib.parse import unquote

from msgspec.structs import replace

from redea.errors import UsageError
from redea.mcp.settings import Server
from redea.policy.redaction import Redactor
from redea.policy.secrets import secrets_in_environ

_VARIABLE = r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}"
# What programs need in order to run and to fetch packages. No provider's key is among them.
_INHERITED = (
    r"(?i)HOME|USER|LOGNAME|PATH|SHELL|TERM|TZ|TMPDIR|LANG|LC_\w+|XDG_\w+|(WAYLAND_)?DISPLAY"
    r"|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
    r"|NPM_CONFIG_REGISTRY|(PIP|UV)_INDEX_URL|UV_DEFAULT_INDEX|DOCKER_(HOST|CONTEXT)|JAVA_HOME"
)


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if re.fullmatch(_INHERITED, name)}


def expanded(
    server: Server, workspace: str, environ: Mapping[str, str], missing: str | None = None
) -> Server:
    """Raises UsageError for a variable that is not set, unless `missing` stands in for it."""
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


def secrets_of(server: Server) -> Iterator[tuple[str, str]]:
    """The values that their place shows to be secret, each with a label."""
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
        yield from secrets_in_environ({name.lstrip("-"): value}).items()


def literal_secrets(server: Server) -> list[str]:
    """Where an entry spells a secret out."""
    bare = expanded(server, "", {}, missing="")
    texts = [bare.url, *bare.args, *bare.env.values(), *bare.headers.values()]
    shaped = any(Redactor({}).marks(text) for text in texts)
    return [f"`{label}`" for label, _ in secrets_of(bare)] + ["a value"] * shaped
