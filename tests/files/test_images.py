import random
import struct
import zlib
from hashlib import sha256
from io import BytesIO

import pytest
from PIL import Image

from redea.errors import RedeaError
from redea.tools.files.read import READ
from redea.tools.images import prepare


def saved(picture, kind="PNG", **options):
    picture.save(buffer := BytesIO(), kind, **options)
    return buffer.getvalue()


def prepared(data):
    data, image = prepare(data)
    picture = Image.open(BytesIO(data))
    assert (image.blob, image.size) == (sha256(data).hexdigest(), len(data))
    assert (image.media_type, (image.width, image.height)) == (
        picture.get_format_mimetype(),
        picture.size,
    )
    return picture


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", mode) for mode in ("RGB", "RGBA", "P")),
        ("JPEG", "CMYK"),
        *((kind, "RGB") for kind in ("JPEG", "GIF", "WEBP", "BMP", "TIFF")),
    ],
)
def test_a_wide_image_is_resized_and_keeps_its_colour(kind, mode):
    picture = prepared(saved(Image.new("RGB", (2162, 322), "red").convert(mode), kind))
    assert picture.size == (1568, 234)
    assert picture.convert("RGB").getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


def test_sixteen_bits_are_scaled_not_clipped():
    assert prepared(saved(Image.new("I;16", (4, 4), 0x8080))).getpixel((0, 0)) == 128


def test_a_photo_is_turned_upright_and_loses_its_metadata():
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "a photographer's name"
    picture = prepared(saved(Image.new("RGB", (40, 20)), "JPEG", exif=exif))
    assert picture.size == (20, 40) and not picture.getexif()


def test_an_image_that_does_not_compress_still_fits():
    noisy = Image.frombytes("RGBA", (1500, 1500), random.Random(0).randbytes(9_000_000))
    assert prepare(saved(noisy, compress_level=0))[1].size <= 1 << 20


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_bomb_is_refused_from_its_header(side):
    data = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(RedeaError, match="million pixels"):
        prepare(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP"])
def test_damage_is_refused(kind):
    data = saved(Image.effect_noise((64, 64), 50), kind)
    for cut in (0, 3, 20, len(data) // 2):
        with pytest.raises(RedeaError):
            prepare(data[:cut])


async def test_read_shows_a_picture_or_says_that_it_cannot(desk):
    desk.put("shot", saved(Image.new("RGB", (30, 20))))
    (image,) = (await desk(READ, path="shot")).images
    assert Image.open(BytesIO(desk.blobs[image.blob])).size == (30, 20)
    desk.vision = False
    outcome = await desk(READ, path="shot")
    assert outcome.images == () and "cannot see" in outcome.text
    desk.put("text.png", "GIF89a is a format\n")
    assert "is a format" in await desk.ok(READ, path="text.png")


def test_a_bad_checksum_matters_only_in_a_chunk_that_the_picture_needs():
    png = saved(Image.new("RGB", (4, 3), "red"))
    extra = struct.pack(">I", 3) + b"tEXta\0b" + bytes(4)
    picture = prepared(png[:33] + extra + png[33:-12] + extra + png[-12:])
    assert (picture.size, picture.getpixel((0, 0))) == ((4, 3), (255, 0, 0))
    with pytest.raises(RedeaError, match="damaged"):
        prepare(png[:29] + bytes(4) + png[33:])
