"""Reads a PDF for the `read` tool, as text and as pictures of its pages."""

from contextlib import suppress

from redea.errors import RedeaError
from redea.sandbox.contract import PathInfo
from redea.tools import images
from redea.tools.contract import Context, Outcome, Refused
from redea.tools.files import pdf_worker
from redea.tools.files.paths import display_path, look_again
from redea.tools.files.pdf_worker import Pages, Request
from redea.tools.files.text import displayable
from redea.tools.parser_process import LIMITS, run_parser

_MAX_BYTES = 64 << 20
_MAX_PAGES = 100  # in one call
_NOTE_BYTES = 480  # the part of the budget that is reserved for the notes after the pages


def is_pdf(path: str, data: bytes) -> bool:
    """Tell a PDF from its start. Viewers accept some bytes before the signature."""
    if path.lower().endswith(".pdf"):
        return b"%PDF-" in data[:1024]
    return data.startswith((b"%PDF-1.", b"%PDF-2."))


async def read(ctx: Context, entry: PathInfo, first: int, limit: int | None) -> Outcome:
    """Return the pages from `first` on that fit the budget.

    A page comes with its picture if it has no text, or if `limit` is 1.
    """
    name = display_path(ctx, entry.path)
    if (data := entry.data or (await look_again(ctx, entry.path, _MAX_BYTES)).data) is None:
        raise Refused(f"{name} is a PDF of over {_MAX_BYTES >> 20} MB. Split it with bash.")
    request = Request(
        data,
        first,
        count=min(limit or _MAX_PAGES, _MAX_PAGES),
        room=ctx.output_budget - _NOTE_BYTES,
        pictures=images.MAX_PER_RESULT * ctx.vision,
        draw_all=limit == 1,
    )
    found = await _extract(request)
    if found.error:
        raise Refused(f"{name} cannot be read as a PDF: {found.error}")
    if not found.pages:
        raise Refused(f"There is no page {first}: {name} has {found.total}. `offset` is a page.")
    parts: list[str] = []
    pictures = []
    for number, page in enumerate(found.pages, first):
        text = ctx.redactor.text(plain := displayable(page.text))
        remark = "" if text else ", with no text"
        if page.picture and text != plain:
            remark += ", whose picture would show a secret"
        elif page.picture:
            with suppress(RedeaError):
                pictures.append(await images.attach(ctx, page.picture))
                remark += ", shown as a picture"
        parts += f"--- page {number}{remark} ---", text
    last = first + len(found.pages) - 1
    notes = [f"Pages {first}-{last} of {found.total}."]
    if last < found.total:
        notes.append(f"Go on with offset={last + 1}.")
    if not ctx.vision:
        notes.append("You cannot see its pictures.")
    elif limit != 1:
        notes.append("To see a page as a picture, give its offset and limit=1.")
    return Outcome("\n".join([*filter(None, parts), f"[{' '.join(notes)}]"]), images=(*pictures,))


async def text_of(data: bytes) -> str:
    """Return the text of a PDF that is no file of the workspace."""
    found = await _extract(Request(data, 1, _MAX_PAGES, _MAX_BYTES, pictures=0, draw_all=False))
    if found.error:
        raise Refused(f"It cannot be read as a PDF: {found.error}")
    parts = [f"--- page {number} ---\n{page.text}" for number, page in enumerate(found.pages, 1)]
    return "\n".join([*parts, f"[Pages 1-{len(parts)} of {found.total}.]"])


async def _extract(request: Request) -> Pages:
    failed = Pages(error=f"it is damaged, or needs over {LIMITS}. Try other pages, or fewer.")
    return await run_parser(pdf_worker.__name__, request, Pages) or failed
