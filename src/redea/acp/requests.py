"""Translates what an editor sends, prompts and MCP servers, into redea's own forms."""

import base64
import hashlib
from collections.abc import Container, Sequence
from urllib.parse import unquote, urlsplit

from acp import schema as s

from redea.errors import UsageError
from redea.mcp.config import normalize_name, parse_server
from redea.mcp.settings import Server
from redea.session.messages import Image, valid
from redea.text import fenced
from redea.tools.images import prepare


def _path_or_uri(uri: str) -> str:
    if not uri.startswith("file://"):
        return uri
    parts = urlsplit(uri)
    return unquote(parts.path) + (parts.fragment and f"#{parts.fragment}")


def _picture(encoded: str) -> tuple[bytes, Image]:
    try:
        return prepare(base64.b64decode(encoded))
    except ValueError:
        raise UsageError("An image's data is not base64.") from None


def message(blocks: Sequence[object]) -> tuple[str, tuple[Image, ...], dict[str, bytes]]:
    """A prompt's text, its images, and their bytes by blob."""
    parts, attached, pictures = [], [], []
    for block in blocks:
        match block:
            case s.TextContentBlock():
                parts.append(block.text)
            case s.ResourceContentBlock():
                parts.append(f"@{_path_or_uri(block.uri)}")
            case s.EmbeddedResourceContentBlock(resource=s.TextResourceContents() as resource):
                parts.append(f"@{_path_or_uri(resource.uri)}")
                attached.append(f"\n\n{_path_or_uri(resource.uri)}:\n{fenced(resource.text)}")
            case s.EmbeddedResourceContentBlock(resource=s.BlobResourceContents() as binary):
                parts.append(f"@{_path_or_uri(binary.uri)}")
                if (binary.mime_type or "").startswith("image/"):
                    pictures.append(_picture(binary.blob))
            case s.ImageContentBlock():
                pictures.append(_picture(block.data))
            case _:
                raise UsageError("A prompt can hold text, files and images, but not audio.")
    text = valid(" ".join(parts).strip() + "".join(attached))
    if not (text or pictures):
        raise UsageError("The prompt is empty. Say what to do.")
    blobs = {image.blob: data for data, image in pictures}
    return text or "See the image.", tuple(image for _, image in pictures), blobs


def servers(given: Sequence[object]) -> dict[str, Server]:
    found: dict[str, Server] = {}
    for server in given:
        entry: dict[str, object]
        if isinstance(server, s.McpServerStdio):
            env = {variable.name: variable.value for variable in server.env}
            entry = {"command": server.command, "args": server.args, "env": env}
        elif isinstance(server, s.HttpMcpServer | s.SseMcpServer):
            headers = {header.name: header.value for header in server.headers}
            entry = {"type": server.type, "url": server.url, "headers": headers}
        else:
            raise UsageError("An MCP server must be reached over stdio, HTTP or SSE.")
        try:
            found[_server_name(server.name, found)] = parse_server(entry)
        except ValueError as error:
            raise UsageError(f"The MCP server `{server.name[:60]}` is wrong: {error}.") from None
    return found


def _server_name(title: str, taken: Container[str]) -> str:
    """A name that rules can spell, for a title that may be any text.

    Where the title gives none of its own, a digest keeps the name the same in every session.
    """
    try:
        name = normalize_name(title)
    except ValueError:
        name = ""
    if name and name not in taken:
        return name
    digest = hashlib.sha256(title.encode(errors="replace")).hexdigest()[:6]
    return f"{name[:56] or 'server'}-{digest}"
