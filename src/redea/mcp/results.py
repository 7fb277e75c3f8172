"""A server's result, as an outcome."""

import asyncio
import base64
import json

import mcp_types as types

from redea.errors import RedeaError
from redea.session.messages import Image
from redea.tools.contract import Context, Outcome
from redea.tools.images import prepare

_MOST_IMAGES = 8


async def outcome_of(result: types.CallToolResult, ctx: Context) -> Outcome:
    images: list[Image] = []
    parts = []
    for block in result.content:
        if (encoded := _image_data(block)) is None:
            parts.append(_text(block))
        else:
            parts.append(await _keep_image(encoded, images, ctx))
    structured = result.structured_content
    if structured is not None and not any(isinstance(b, types.TextContent) for b in result.content):
        parts.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(parts).strip() or "(no output)"
    return Outcome(text, "error" if result.is_error else "ok", images=tuple(images))


def _image_data(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob if (resource.mime_type or "").startswith("image/") else None
    return None


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[link: {block.uri}] {block.description or block.name}"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[{block.resource.uri} was left out: it is binary]"
    return f"[{block.type} was left out]"


async def _keep_image(encoded: str, images: list[Image], ctx: Context) -> str:
    if not ctx.vision:
        return "[an image was left out: this model cannot see]"
    if len(images) == _MOST_IMAGES:
        return f"[an image was left out: a result holds at most {_MOST_IMAGES}]"
    try:
        data, image = await asyncio.to_thread(prepare, base64.b64decode(encoded))
    except (RedeaError, ValueError) as error:
        return f"[an image was left out: {error}]"
    ctx.keep(data)
    images.append(image)
    return f"[image {len(images)}, {image.width}x{image.height}]"
