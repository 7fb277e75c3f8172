"""A program that takes the text and the pictures of a PDF's pages, with PDFium.

`parser_process` runs it. It reads a `Request` and writes `Pages`.
"""

import sys
from contextlib import closing
from io import BytesIO
from typing import Any

import msgspec
from msgspec import Struct

from redea.tools.parser_process import give_up_rights

_MAX_PAGE_CHARACTERS = 200_000
_PICTURE_SIDE = 1400  # pixels
_HEADER_BYTES = 50  # what a page costs besides its text


class Request(Struct, frozen=True):
    data: bytes
    first: int  # from 1
    count: int
    room: int  # bytes of text, which only the first page may exceed
    pictures: int  # how many pages may be drawn
    draw_all: bool  # and not only those without text


class Page(Struct, frozen=True):
    text: str
    picture: bytes = b""  # a PNG


class Pages(Struct, frozen=True):
    total: int = 0
    pages: list[Page] = []
    error: str = ""


def _pages(request: Request) -> Pages:
    import pypdfium2  # type: ignore[import-untyped]  # heavy, and only this program needs it
    from PIL import Image

    Image.preinit()  # no module can be loaded from here on
    "".encode("utf-16-le")
    give_up_rights()
    try:
        document = pypdfium2.PdfDocument(request.data)
        document.init_forms()
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            return Pages(error="it needs a password. Ask for a copy without one.")
        return Pages(error="it is damaged or cut short. Export it again.")
    pages: list[Page] = []
    room, pictures = request.room, request.pictures
    for index in range(request.first - 1, len(document))[: request.count]:
        try:
            # This makes what is filled into a form part of the page, once that is loaded again.
            with closing(document[index]) as page:
                pypdfium2.raw.FPDFPage_Flatten(page, pypdfium2.raw.FLAT_NORMALDISPLAY)
            page = document[index]
            text = _text(page)
        except pypdfium2.PdfiumError:
            pages.append(Page("[This page is damaged.]"))
            continue
        room -= len(text.encode()) + _HEADER_BYTES
        is_drawn = request.pictures > 0 and (request.draw_all or not text)
        pictures -= is_drawn
        if pages and min(room, pictures) < 0:
            break
        pages.append(Page(text, _picture(page) if is_drawn else b""))
    return Pages(len(document), pages)


def _text(page: Any) -> str:
    # PDFium joins a word that a hyphen broke across lines, and leaves this code in its place.
    text: str = page.get_textpage().get_text_range().replace("\ufffe", "-").strip()
    if len(text) <= _MAX_PAGE_CHARACTERS:
        return text
    whole_words = text[:_MAX_PAGE_CHARACTERS].rsplit(maxsplit=1)[0]
    return f"{whole_words}\n[The page is cut after {_MAX_PAGE_CHARACTERS:,} characters.]"


def _picture(page: Any) -> bytes:
    buffer = BytesIO()
    bitmap = page.render(scale=_PICTURE_SIDE / max(*page.get_size(), 1))
    bitmap.to_pil().save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


if __name__ == "__main__":
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Request)
    sys.stdout.buffer.write(msgspec.msgpack.encode(_pages(given)))
