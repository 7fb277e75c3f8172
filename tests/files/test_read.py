import os
import re

import pytest

from redea.settings.declare import Settings
from redea.tools.files.read import READ
from redea.tools.files.search import SEARCH
from tests.redaction.samples import key_lines, named, noise, private_key

TEXT = "".join(f"line {number} of the file\n" for number in range(1, 101))
PADDING = "a line that only makes the file large\n" * 80_000


async def test_pages_fit_the_budget_and_add_up_to_the_file(desk):
    lines = [f"{number} {'é' * (number % 90)}" for number in range(600)]
    desk.put("f", "\r\n".join(lines))
    offset, found = 1, []
    while offset:
        page = await desk.ok(READ, path="f", offset=offset)
        assert len(page.encode()) <= desk.output_budget
        found += re.findall(r"(?m)^(\d+)\t(.*)", page)
        offset = (more := re.search(r"of 600\. Go on with offset=(\d+)", page)) and int(more[1])
    assert found == [(str(number), line) for number, line in enumerate(lines, 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
async def test_a_large_file_is_paged_anywhere(desk, encoding):
    desk.put("f", f"first\n{PADDING}café\nlast\n".encode(encoding))
    assert (await desk.ok(READ, path="f", limit=1)).startswith("1\tfirst\n[Lines 1-1. Go on")
    assert (await desk.ok(READ, path="f", offset=80_002)).startswith("80002\tcafé\n80003\tlast")
    assert "no line" in await desk.refused(READ, path="f", offset=80_004)
    assert "no line" in await desk.refused(READ, path="f", offset=10**30)


@pytest.mark.parametrize("size", [50_000, 5_000_000])
async def test_a_huge_line_is_cut_and_can_be_passed(desk, size):
    desk.put("f", f"a\n{'é' * size}\nb\n")
    assert "offset=2" in await desk.ok(READ, path="f")
    page = await desk.ok(READ, path="f", offset=2)
    assert "line cut" in page and "offset=3" in page and len(page.encode()) <= desk.output_budget
    assert await desk.ok(READ, path="f", offset=3) == "3\tb"


async def test_what_is_not_text_gets_a_clear_answer(desk):
    desk.put("d/binary", b"\x7fELF\0\0\0\1" * 99)
    desk.put("d/sub/empty", "")
    os.mkfifo(desk.root / "pipe")
    assert await desk.ok(READ, path="d") == "d is a folder:\nbinary\nsub/"
    assert "binary file of 792 bytes" in await desk.ok(READ, path="d/binary")
    assert "is empty" in await desk.ok(READ, path="d/sub/empty")
    assert "pipe" in await desk.refused(READ, path="pipe")
    assert "does not exist" in await desk.refused(READ, path="nothing/here")
    assert "plain text file" in await desk.refused(READ, path="d", offset=-1)


async def test_a_second_read_is_a_reference_or_a_diff_while_the_first_is_in_view(desk):
    path = desk.put("f", TEXT)
    whole = await desk.ok(READ, path="f")
    assert (await desk.ok(READ, path="f")).startswith("Unchanged: lines 1-100 of f")
    assert (await desk.ok(READ, path="f", offset=9, limit=50)).startswith("Unchanged: lines 9-58")
    path.write_text(TEXT.replace("line 50 ", "LINE 50 "))
    diff = await desk.ok(READ, path="f", offset=20)
    assert diff.endswith("@@ -50 +50 @@\n-line 50 of the file\n+LINE 50 of the file")
    path.write_text(TEXT[: TEXT.index("line 100")])
    assert (await desk.ok(READ, path="f")).endswith("-line 100 of the file")
    path.write_text(TEXT)
    for forget in (desk.shown.clear, desk.blobs.clear):
        forget()
        assert await desk.ok(READ, path="f") == whole
    path.write_text(TEXT.upper())
    assert await desk.ok(READ, path="f") == whole.upper()


async def test_lines_beyond_an_earlier_page_are_not_passed_off_as_a_change(desk):
    desk.put("f", TEXT)
    await desk.ok(READ, path="f", limit=95)
    assert (await desk.ok(READ, path="f")).endswith("100\tline 100 of the file")


@pytest.mark.parametrize("padding", ["", PADDING], ids=["small", "large"])
async def test_the_middle_of_a_private_key_is_hidden(desk, padding):
    lines = key_lines()
    desk.put("f", padding + private_key(lines))
    first = padding.count("\n") + 10
    page = await desk.ok(READ, path="f", offset=first, limit=2)
    assert page.startswith(f"{first}\t[redacted:private-key:") and lines[9] not in page
    for line in (lines[9], lines[-1]):
        hits = await desk.ok(SEARCH, pattern=re.escape(line[:8]))
        assert hits.startswith("f:") and "[redacted:private-key:" in hits and line not in hits


async def test_a_cut_line_does_not_show_the_start_of_a_secret(desk):
    desk.redactor.add(named(KEY=noise(40)))
    desk.put("f", noise(40) * 5000)
    for text in (await desk.ok(READ, path="f"), await desk.ok(SEARCH, pattern=".")):
        assert noise(40)[:4] not in text


async def test_search_finds_lines_and_names(desk):
    desk.put("src/a.py", "x\nneedle one\n")
    desk.put("b.txt", "needle two\r\n")
    assert await desk.ok(SEARCH, pattern="ne+dle") == "b.txt:1:needle two\nsrc/a.py:2:needle one"
    assert await desk.ok(SEARCH, glob="*.py") == "src/a.py"
    desk.put("c", "Sa\u0303o\n")
    assert await desk.ok(SEARCH, pattern="S\xe3o") == "c:1:Sa\u0303o"
    assert "No matches" in await desk.ok(SEARCH, pattern="two", path="src")
    assert "not valid" in await desk.refused(SEARCH, pattern="(")
    await desk.refused(SEARCH, pattern="a", path="nowhere")


async def test_search_fits_the_budget_and_shows_the_match_in_a_long_line(desk):
    desk.put("f", f"{'x ' * 400}needle{' y' * 400}\n" * 500)
    text = await desk.ok(SEARCH, pattern="needle")
    assert len(text.encode()) <= desk.output_budget and "There are more" in text
    assert text.count("needle") == text.count("f:") > 10


async def test_search_leaves_out_what_rules_close(desk):
    desk.settings = Settings({"policy.deny": ("read(closed)",)})
    desk.put("closed/a", "needle\n")
    desk.put("open", "needle\n")
    assert await desk.ok(SEARCH, pattern="needle") == "open:1:needle"
    assert await desk.ok(SEARCH) == "open"
