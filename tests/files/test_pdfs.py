import subprocess
import sys
import zlib
from io import BytesIO

from PIL import Image

from redea.tools.files.read import READ
from tests.redaction.samples import named, noise


def pdf_of(*streams, trailer=b""):
    """A PDF with one page for each stream of drawing commands, which must be compressed."""
    font = (
        b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>"
    )
    kids = b" ".join(b"%d 0 R" % (3 + 2 * n) for n in range(len(streams)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%s]/MediaBox[0 0 600 800]>>" % (len(streams), kids),
    ]
    for n, stream in enumerate(streams):
        objects += [
            b"<</Type/Page/Parent 2 0 R/Resources%s/Contents %d 0 R>>" % (font, 4 + 2 * n),
            b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(stream), stream),
        ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%%PDF-1.4\n%strailer<</Root 1 0 R%s>>\n%%%%EOF\n" % (body, trailer)


def page(*lines):
    shown = "".join(f"({line})'" for line in lines)
    return zlib.compress(f"BT /F 12 Tf 14 TL 50 780 Td {shown} ET".encode("cp1252"))


async def test_a_pdf_is_read_as_text_and_a_page_as_a_picture(desk):
    desk.put("a.pdf", pdf_of(page("Café menu", "Soup"), page("Second")))
    outcome = await desk(READ, path="a.pdf")
    assert outcome.text.startswith("--- page 1 ---\nCafé menu\nSoup\n--- page 2 ---\nSecond\n[")
    assert not outcome.images
    outcome = await desk(READ, path="a.pdf", offset=2, limit=1)
    assert outcome.text == "--- page 2, shown as a picture ---\nSecond\n[Pages 2-2 of 2.]"
    picture = Image.open(BytesIO(desk.blobs[outcome.images[0].blob])).convert("L")
    assert picture.size == (1050, 1400) and picture.getextrema()[0] < 100  # the letters are drawn
    assert "no page 3: a.pdf has 2" in await desk.refused(READ, path="a.pdf", offset=3)


async def test_a_long_pdf_is_paged_and_a_scan_is_shown(desk):
    desk.put("long", pdf_of(*[page(*["word " * 12] * 45)] * 9))
    text = await desk.ok(READ, path="long")
    assert (
        len(text.encode()) <= desk.output_budget and "Pages 1-2 of 9. Go on with offset=3" in text
    )
    scan = Image.new("RGB", (300, 100), "red")
    scan.save(desk.root / "scan.pdf", save_all=True, append_images=[scan] * 6)
    outcome = await desk(READ, path="scan.pdf")
    assert (
        len(outcome.images) == 6 and "with no text" in outcome.text and "offset=7" in outcome.text
    )


async def test_no_picture_gives_away_a_secret_in_the_text(desk):
    desk.redactor.add(named(KEY=noise(40)))
    desk.put("a.pdf", pdf_of(page(f"key {noise(40)}")))
    outcome = await desk(READ, path="a.pdf", limit=1)
    assert "key [redacted:KEY]" in outcome.text and not outcome.images


async def test_a_pdf_that_cannot_be_read_says_why(desk):
    keys = b"/O(%s)/U(%s)" % (b"o" * 32, b"u" * 32)
    locked = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4%s>>/ID[(a)(a)]" % keys
    desk.put("locked.pdf", pdf_of(page("a"), trailer=locked))
    assert "needs a password" in await desk.refused(READ, path="locked.pdf")
    desk.put("torn.pdf", pdf_of(page("a"))[:40])
    assert "damaged or cut short" in await desk.refused(READ, path="torn.pdf")
    desk.put("download.pdf", "<html>Not found</html>\n")
    assert await desk.ok(READ, path="download.pdf") == "1\t<html>Not found</html>"


async def test_a_pdf_that_unpacks_to_gigabytes_meets_the_limit(desk):
    packer = zlib.compressobj()
    start, more = (
        packer.compress(b" " * (1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "ab"
    )
    desk.put("a.pdf", pdf_of(start + more * 3000))
    assert "needs over 20 s or 1 GB" in await desk.refused(READ, path="a.pdf")


def test_the_parser_can_open_no_file_and_no_other_process_loads_it(tmp_path):
    (tmp_path / "a").touch()
    script = """if True:
        import sys, redea.tools.catalog
        from redea.tools.files import pdf_worker
        print("pypdfium2" in sys.modules)
        pdf_worker.give_up_rights()
        try:
            open("a")
        except OSError:
            print("refused")
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "False\nrefused\n"
