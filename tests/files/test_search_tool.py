import pytest

from redea.settings.declare import Settings
from redea.tools.files.search import SEARCH
from tests.files.desk import open_desk
from tests.redaction.samples import named, noise
from tests.support.cli import bash, call, say


def test_a_search_after_cd_covers_the_workspace(redea):
    redea.write("src/a.py", "x = 1\n")
    redea.write("tests/b.py", "needle\n")
    script = [
        bash("cd src"),
        call("search", pattern="needle"),
        call("search", pattern="x", path="."),
    ]
    redea.run([*script, say("Done.")])
    top = redea.workspace
    assert redea.texts()[1:] == [f"{top}/tests/b.py:1:needle", f"{top}/src/a.py:1:x = 1"]


async def test_context_case_and_files_only(desk):
    desk.put("a", "1\nNeedle\n3\nneedle\n5\n6\n7\nneedle")
    desk.put("B.TXT", "needle\n2\n3\n")
    text = await desk.ok(SEARCH, pattern="needle", context=1, ignore_case=True)
    assert text.split() == [
        *("B.TXT:1:needle", "2-2", "--"),
        *("1-1", "a:2:Needle", "3-3", "a:4:needle", "5-5", "--", "7-7", "a:8:needle"),
    ]
    assert await desk.ok(SEARCH, pattern="needle", files_only=True, context=1) == "B.TXT\na"
    assert await desk.ok(SEARCH, glob="*.txt", ignore_case=True) == "B.TXT"


async def test_a_match_across_lines(desk):
    desk.put("a", "x\r\ndef f(\r\n  a,\r\n):\r\n  pass\r\n")
    text = await desk.ok(SEARCH, pattern=r"def f\(.*?\):\n", multiline=True)
    assert text == "a:2:def f(\na:3:  a,\na:4:):"
    assert "needs `multiline`" in await desk.ok(SEARCH, pattern=r"f\(\n")
    with open(desk.root / "huge", "wb") as file:
        file.truncate(17 << 20)
    text = await desk.ok(SEARCH, pattern=r"x\ndef", multiline=True)
    assert text.endswith("[Passed over: over 16 MB, too large for multiline (huge).]")


async def test_a_match_far_into_a_minified_line_is_shown_with_the_text_around_it(desk):
    desk.redactor.add(named(KEY=noise(600)))
    desk.put("m.js", f"{'f(1);' * 60_000}k='{noise(600)}';f(42);{'g(2);' * 60_000}f(43)")
    text = await desk.ok(SEARCH, pattern=r"f\(\d\d\)")
    assert text.startswith("m.js:1:…[redacted:KEY]';f(42);g(2);") and len(text) < 400
    assert text.endswith("… [the first of 2 matches in this line]")


async def test_finding_nothing_names_what_was_passed_over(tmp_path):
    (tmp_path / "private").mkdir()
    async with open_desk(tmp_path, {"sandbox.hide": ("private",)}) as desk:
        desk.settings = Settings({"policy.deny": ("read(closed.md)",)})
        for name in ("build/a.js", "run.log", "closed.md", "private/a"):
            desk.put(name, "needle\n")
        desk.put(".gitignore", "build\n*.log\n")
        desk.put("dump", b"\0\nneedle\n")
        text = await desk.ok(SEARCH, pattern="needle")
        assert text == (
            f"No matches in {tmp_path}. Passed over: ignored (build/, run.log); binary (dump); "
            "hidden by the sandbox (private/); files that a rule closes. "
            "Give one as `path` to search it."
        )
        assert await desk.ok(SEARCH, pattern="in no file") == text
        assert await desk.ok(SEARCH, pattern="needle", path="dump") == "dump:2:needle"
        text = await desk.ok(SEARCH, pattern="needle", glob="*.js")
        assert text.startswith("No files in") and "ignored (build/);" in text


async def test_a_legacy_file_is_shown_as_read_shows_it(desk):
    desk.put("a.c", "total(); // 合計を表示する\n".encode("cp932"))
    assert await desk.ok(SEARCH, pattern="total") == "a.c:1:total(); // 合計を表示する"
    assert "only ASCII is sure to match (a.c)" in await desk.ok(SEARCH, pattern="合計")


@pytest.mark.parametrize("options", [{"context": 3}, {"multiline": True}])
async def test_more_lines_still_fit_the_budget(desk, options):
    desk.put("f", "needle\n" + "filler line\n" * 3 + "needle\n" * 5000)
    text = await desk.ok(SEARCH, pattern="needle(.*)", **options)
    assert len(text.encode()) <= desk.output_budget and "There are more" in text
