"""Turns what a server returns into text and images for the model. This module imports the SDK."""

import base64
import json
from collections.abc import Sequence

import mcp_types as types

from redea.errors import RedeaError
from redea.nested import parse_json
from redea.session.messages import Image
from redea.tools.contract import Context, Outcome
from redea.tools.images import attach

_MAX_IMAGES = 8


async def outcome_of(
    ctx: Context, blocks: Sequence[types.ContentBlock], structured: object = None
) -> Outcome:
    """Text and images are kept, and anything else becomes a note."""
    images: list[Image] = []
    parts = []
    for block in blocks:
        if (encoded := _image_data(block)) is None:
            parts.append(text_of(block))
        else:
            parts.append(await _keep_image(encoded, images, ctx))
    if structured is not None and not any(_repeats(part, structured) for part in parts):
        parts.append(json.dumps(structured, ensure_ascii=False))
    return Outcome("\n".join(parts).strip() or "(no output)", images=tuple(images))


def _repeats(text: str, structured: object) -> bool:
    """Whether a text is the structured result itself, which SDKs put under "result" if need be."""
    try:
        value = parse_json(text)
    except ValueError:
        value = text
    return structured in (value, {"result": value}, {"result": text})


def _image_data(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob if (resource.mime_type or "").startswith("image/") else None
    return None


def text_of(block: types.ContentBlock) -> str:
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
    """Store an image and add it to `images`. Returns the text that takes its place."""
    if not ctx.vision:
        return "[an image was left out: this model cannot see]"
    if len(images) == _MAX_IMAGES:
        return f"[an image was left out: a result holds at most {_MAX_IMAGES}]"
    try:
        image = await attach(ctx, base64.b64decode(encoded))
    except (RedeaError, ValueError) as error:
        return f"[an image was left out: {error}]"
    images.append(image)
    return f"[image {len(images)}, {image.width}x{image.height}]"
