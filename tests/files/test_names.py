"""Names that only look like the one on disk, and paths after a `cd`."""

import pytest

from redea.tools.files.edit import EDIT
from redea.tools.files.patch import PATCH
from redea.tools.files.read import READ
from redea.tools.files.search import SEARCH
from redea.tools.files.write import WRITE
from tests.support.cli import bash, call, say


@pytest.mark.parametrize(
    ("on_disk", "typed"),
    [
        ("cafe\u0301.txt", "caf\xe9.txt"),
        ("caf\xe9.txt", "cafe\u0301.txt"),
        ("Screenshot at 9.41.00\u202fAM.txt", "Screenshot at 9.41.00 AM.txt"),
        ("Zoe\u0308\u2019s/d\u2019e\u0301cran \u201ca\u201d", "Zo\xeb's/d'\xe9cran \"a\""),
    ],
)
async def test_a_name_that_looks_the_same_is_read_and_edited(desk, on_disk, typed):
    path = desk.put(on_disk, "one\n")
    text = await desk.ok(READ, path=typed)
    assert text.startswith("1\tone\n") and ascii(on_disk) in text
    assert await desk.ok(EDIT, path=typed, old="one", new="two") == f"Edited {on_disk} at line 1."
    assert path.read_text() == "two\n" and len(list(path.parent.iterdir())) == 1


async def test_an_exact_name_wins_and_two_that_look_alike_are_not_guessed(desk):
    desk.put("a\u202fb", "narrow")
    desk.put("a\xa0b", "wide")
    assert "does not exist" in await desk.refused(READ, path="a b")
    assert await desk.ok(READ, path="a\xa0b") == "1\twide"


async def test_a_new_file_replaces_only_one_with_the_same_letters(desk):
    accented, curly = desk.put("e\u0301", "old"), desk.put("Al\u2019s/it\u2019s", "old")
    await desk.ok(WRITE, path="\xe9", content="new")
    assert r"'it\u2019s'" in await desk.ok(WRITE, path="Al's/it's", content="new")
    assert (accented.read_text(), curly.read_text()) == ("new", "old")
    assert (curly.parent / "it's").read_text() == "new"


async def test_answers_name_the_real_place_from_another_folder(desk):
    desk.put("sub/a", "one\n")
    desk.cwd = sub = str(desk.root / "sub")
    assert f"{sub}/a at line" in await desk.ok(EDIT, path="a", old="one", new="two")
    patch = "*** Begin Patch\n*** Add File: sub/b\n+b\n*** End Patch"
    assert f"Created {sub}/sub/b" in await desk.ok(PATCH, input=patch)
    assert f"Did you mean {sub}/a?" in await desk.refused(READ, path="sub/a")
    assert f"Did you mean {sub}/a?" in await desk.refused(SEARCH, pattern="x", path="sub/a")


def test_a_write_after_cd_names_its_place_and_rules_judge_the_name_on_disk(redea):
    redea.write("sub/Al\u2019s", "classified")
    script = [
        bash("cd sub"),
        call("write", path="sub/new.txt", content="x"),
        call("read", path="Al's"),
    ]
    redea.run([*script, say("Done.")], "--set", "policy.deny=read(sub/Al\u2019s)")
    assert redea.texts()[1] == f"Created {redea.workspace}/sub/sub/new.txt (1 line)."
    assert redea.statuses()[2] == "denied"
