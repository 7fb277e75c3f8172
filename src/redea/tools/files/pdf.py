"""Reads a PDF for the `read` tool, as text and as pictures of its pages."""

import asyncio
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress

import msgspec

from redea.errors import RedeaError
from redea.processes import async_child
from redea.sandbox.contract import PathInfo
from redea.tools import images
from redea.tools.contract import Context, Outcome, Refused
from redea.tools.files import pdf_worker
from redea.tools.files.paths import display_path, look_again
from redea.tools.files.pdf_worker import Pages, Request
from redea.tools.files.text import displayable

_MAX_BYTES = 64 << 20
_MAX_REPLY_BYTES = 64 << 20
_MAX_PAGES = 100  # in one call
_SECONDS = 60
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


async def _extract(request: Request) -> Pages:
    """Run `pdf_worker`, without this process's variables, and check what it returns."""
    argv = [sys.executable, "-P", "-m", pdf_worker.__name__]
    kept = ("PYTHONPATH", "LD_LIBRARY_PATH")
    env = {name: os.environ[name] for name in kept if name in os.environ}
    child = async_child(argv, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, cwd="/")
    async with child as process:
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(_SECONDS):
                process.stdin.write(msgspec.msgpack.encode(request))
                process.stdin.close()
                try:
                    await process.stdout.readexactly(_MAX_REPLY_BYTES)
                except asyncio.IncompleteReadError as ended:  # as it should, within the limit
                    await process.wait()
                    return msgspec.msgpack.decode(ended.partial, type=Pages)
        except (TimeoutError, msgspec.DecodeError):
            pass
        finally:
            if process.returncode is None:
                process.kill()
                await process.communicate()
    limits = f"{pdf_worker.CPU_SECONDS} s or {pdf_worker.MEMORY_BYTES >> 30} GB"
    return Pages(error=f"it is damaged, or needs over {limits}. Try other pages, or fewer.")
