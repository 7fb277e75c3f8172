"""Converts an image, as it enters a session, to a size and format that every model accepts."""

import asyncio
import re
import warnings
import zlib
from io import BytesIO
from typing import TYPE_CHECKING

from redea.errors import RedeaError
from redea.session.changes import digest_of
from redea.session.messages import Image
from redea.tools.contract import Context

if TYPE_CHECKING:  # Pillow is heavy, so it is imported only when there is an image
    from PIL.Image import Image as Picture

LARGEST_FILE = 16 << 20
MAX_PER_RESULT = 6
_MAX_PIXELS = 64_000_000
_MAX_SIDE = 1568
_MAX_ENCODED_BYTES = 1 << 20
# Pillow reads many more, some by running other programs.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_SIGNATURE = rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*"


def is_image(head: bytes) -> bool:
    return re.match(_SIGNATURE, head) is not None


async def attach(ctx: Context, data: bytes) -> Image:
    """Prepare an image and store it with a call's result. Raises RedeaError as `prepare` does."""
    data, image = await asyncio.to_thread(prepare, data)
    ctx.put_blob(data)
    return image


def prepare(data: bytes) -> tuple[bytes, Image]:
    """Return the image as an upright PNG or JPEG within the limits, and its description.

    The original's metadata is dropped. Raises RedeaError for data that cannot be used.
    """
    if len(data) > LARGEST_FILE:
        raise RedeaError(f"The image is over {LARGEST_FILE >> 20} MB. Scale it down first.")
    if not is_image(data):
        raise RedeaError("This is no PNG, JPEG, GIF, WebP, BMP or TIFF image. Convert it to one.")
    picture = _load(_without_damaged_chunks(data) if data.startswith(b"\x89PNG") else data)
    encoded, media_type = _encode(picture, photo=data.startswith(b"\xff\xd8"))
    return encoded, Image(digest_of(encoded), media_type, *picture.size, len(encoded))


def _without_damaged_chunks(png: bytes) -> bytes:
    """Drop optional chunks with a wrong checksum. Viewers skip them, but Pillow gives up."""
    kept, start, at = bytearray(), 0, 8
    while (end := at + 12 + int.from_bytes(png[at : at + 4])) <= len(png):
        chunk, checksum = png[at + 4 : end - 4], int.from_bytes(png[end - 4 : end])
        if not chunk[:4].isalpha():
            break
        if chunk[:1].islower() and zlib.crc32(chunk) != checksum:
            kept += png[start:at]
            start = end
        at = end
    return bytes(kept) + png[start:]


def _load(data: bytes) -> "Picture":
    from PIL import Image as Pillow
    from PIL import ImageOps

    try:
        with warnings.catch_warnings(action="ignore"):
            picture: Picture = Pillow.open(BytesIO(data), formats=_FORMATS)
            if picture.width * picture.height > _MAX_PIXELS:
                raise Pillow.DecompressionBombError
            picture.draft("RGB", (_MAX_SIDE, _MAX_SIDE))
            ImageOps.exif_transpose(picture, in_place=True)
            picture = _in_plain_colours(picture)
            picture.thumbnail((_MAX_SIDE, _MAX_SIDE), Pillow.Resampling.LANCZOS)
            picture.info.clear()
            return picture
    except Pillow.DecompressionBombError:
        limit = f"{_MAX_PIXELS // 10**6} million pixels"
        raise RedeaError(f"The image has over {limit}. Scale it down or crop it first.") from None
    except Exception as error:  # the decoders raise almost any kind on damaged input
        raise RedeaError("The image is damaged or cut short. Export it again.") from error


def _in_plain_colours(picture: "Picture") -> "Picture":
    picture.load()
    if picture.mode.startswith("I"):  # converting would clip 16 bits to white instead of scaling
        return picture.convert("I").point(lambda level: level / 257).convert("L")
    wanted = "RGBA" if picture.has_transparency_data else "RGB"
    return picture if picture.mode == wanted else picture.convert(wanted)


def _encode(picture: "Picture", *, photo: bool) -> tuple[bytes, str]:
    """Return the bytes and media type: PNG, or JPEG for a photo or if the PNG is too large."""
    from PIL import Image as Pillow

    if not photo and len(data := _saved(picture, "PNG")) <= _MAX_ENCODED_BYTES:
        return data, "image/png"
    if picture.mode == "RGBA":
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture)
    for quality in (88, 70, 45, 20):
        data = _saved(picture.convert("RGB"), "JPEG", quality=quality)
        if len(data) <= _MAX_ENCODED_BYTES:
            break
    return data, "image/jpeg"


def _saved(picture: "Picture", kind: str, **options: int) -> bytes:
    buffer = BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()
