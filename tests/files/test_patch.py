import difflib
import random

import pytest

from redea.tools.contract import Refused
from redea.tools.files.patch import PATCH
from redea.tools.files.patch_format import HunkNotFound, parse, patched
from redea.tools.files.read import READ
from redea.tools.files.text import document_of
from tests.redaction.samples import named, noise

CLASSES = "class A:\n  def f():\n    pass\nclass B:\n  def f():\n    pass\n"


def patch(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def applied(data, hunks):
    return patched(document_of(data), parse(patch("*** Update File: f", hunks))[0].hunks)


@pytest.mark.parametrize(
    ("before", "hunks", "after"),
    [
        (b"a\nb\nc\n", " a\n-b\n+x\n c", b"a\nx\nc\n"),
        (b"a\r\nb\nc", "@@\n b\n-c\n+d", b"a\r\nb\nd"),
        (b"a\r\nb", "@@\n b\n+c", b"a\r\nb\r\nc"),
        (b"\xef\xbb\xbfa\n", "@@\n+top\n a", b"\xef\xbb\xbftop\na\n"),
        (b"a\n\nb\n", "@@\n a\n\n-b\n+c\n\n", b"a\n\nc\n"),
        (b"\ta  \nb\n", "@@\n     a\n-b\n+c", b"\ta  \nc\n"),
        (b"a\na\n", "@@\n-a\n+b\n*** End of File", b"a\nb\n"),
        (b"a\na\n", "@@\n-a\n+b\n@@\n-a\n+c", b"b\nc\n"),
        (b"a\nb\n", "@@\n+c", b"a\nb\nc\n"),
        (b"a\nb\n", "@@ a\n+c", b"a\nc\nb\n"),
        (b"a\nb\n", "@@ a\n a\n-b", b"a\n"),
        (b"a\nb\n", "@@ -1,2 +1,1 @@\n a\n-b", b"a\n"),
        (b"", "@@\n+a", b"a\n"),
        (CLASSES.encode(), "@@ class B\n@@   def f():\n-    pass", CLASSES[:-9].encode()),
    ],
)
def test_hunks(before, hunks, after):
    assert applied(before, hunks) == after


def test_a_hunk_that_fits_twice_is_refused():
    with pytest.raises(Refused, match="more than one place"):
        applied(CLASSES.encode(), "@@\n   def f():\n-    pass\n+    return")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("*** Begin Patch\n*** Add File: a\n+cut off", "End Patch"),
        ("--- a/f\n+++ b/f\n", "Begin Patch"),
        (patch(), "no file"),
        (patch("*** Add File: a", "no plus"), "Line 3"),
        (patch("*** Update File: a", "@@", " only context"), "changes nothing"),
        (patch("*** Update File: a", "-a", "*** Rename: b"), "Line 4"),
        (patch("*** Delete File: a") + "\n*** Delete File: b", "outside"),
    ],
)
def test_a_malformed_patch_is_explained(text, complaint):
    with pytest.raises(Refused, match=complaint):
        parse(text)


async def test_one_patch_adds_updates_moves_and_deletes(desk):
    for name in ("update", "move", "delete", "rewrite"):
        desk.put(name, "a\n").chmod(0o750)
    text = patch(
        *("*** Delete File: delete", "*** Add File: new/file", "+x", "+", "+y"),
        *("*** Update File: update", "-a", "+b"),
        *("*** Update File: move", "*** Move to: new/moved", "@@", "-a", "+c"),
        *("*** Delete File: rewrite", "*** Add File: rewrite", "+d"),
    )
    await desk.ok(PATCH, input=f"apply_patch <<'EOF'\n{text}\nEOF\n")
    files = {path.name: path.read_text() for path in desk.root.rglob("*") if path.is_file()}
    assert files == {"update": "b\n", "file": "x\n\ny\n", "moved": "c\n", "rewrite": "d\n"}
    assert (desk.root / "new/moved").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ("*** Update File: b\n-two  two\n+x", "'two two'"),
        ("*** Update File: nothing\n-a", "does not exist"),
        ("*** Update File: ./a\n-one", "twice"),
        ("*** Update File: b\n*** Move to: stale", "exists"),
        ("*** Delete File: link", "is a link"),
        ("*** Delete File: stale", "Read it again"),
        ("*** Add File: /usr/redea-test\n+x", "Nothing changed"),
    ],
)
async def test_a_patch_that_fails_anywhere_changes_nothing(desk, section, complaint):
    desk.put("stale", "old")
    await desk.ok(READ, path="stale")
    files = {"a": "one\n", "b": "two two\n", "stale": "new", "link": "two two\n"}
    (desk.root / "link").symlink_to("b")
    for name, content in files.items():
        desk.put(name, content)
    text = patch("*** Update File: a", "-one", "+1", "*** Add File: c", "+c", section)
    assert complaint in await desk.refused(PATCH, input=text)
    assert {path.name: path.read_text() for path in desk.root.iterdir()} == files


async def test_a_patch_cut_short_by_a_crash_says_what_is_left(desk):
    action = await desk.plan(PATCH, input=patch("*** Add File: a", "+a", "*** Add File: b", "+b"))
    assert await PATCH.reconcile(desk, action.intent) is None
    desk.put("a", "a\n")
    outcome = await PATCH.reconcile(desk, action.intent)
    assert outcome.status == "error" and "Changed: a." in outcome.text and "do: b." in outcome.text
    desk.put("b", "b\n")
    assert (await PATCH.reconcile(desk, action.intent)).status == "ok"


async def test_a_patch_keeps_secrets(desk):
    desk.redactor.add(named(KEY=noise(20)))
    path = desk.put("f", f"A={noise(20)}\n")
    hunk = ("*** Update File: f", "-A=[redacted:KEY]")
    await desk.refused(PATCH, input=patch(*hunk, "+B=[redacted]"))
    await desk.ok(PATCH, input=patch(*hunk, "+B=[redacted:KEY]"))
    assert path.read_text() == f"B={noise(20)}\n"


def random_change(rng):
    def line():
        return rng.choice(["", "}", "@@", "+a", "*** End of File", f"é {rng.random()}", "  x"])

    before = [line() for _ in range(rng.randrange(1, 30))]
    after = [new for old in before for new in rng.choice([[old]] * 8 + [[], [line(), old]])]
    return before, after, "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])


@pytest.mark.parametrize("seed", range(5))
def test_a_true_diff_gives_the_new_file_or_is_called_ambiguous(seed):
    rng, exact = random.Random(seed), 0
    for before, after, hunks in (random_change(rng) for _ in range(400)):
        newline, encoding = rng.choice(["\n", "\r\n"]), rng.choice(["utf-8", "utf-16"])
        old, new = ("".join(x + newline for x in side).encode(encoding) for side in (before, after))
        try:
            assert not hunks or applied(old, hunks) == new
            exact += 1
        except Refused as refusal:
            assert "more than one place" in str(refusal)
    assert exact > 380


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_patch_is_refused_or_applied_and_never_crashes(seed):
    rng, outcomes = random.Random(seed), set()
    pieces = ["\n", "@@ ", "\n@@ }\n", "\n*** End of File\n", "\n*** Move to: x\n", "-", "\r", "\0"]
    for before, _, hunks in (random_change(rng) for _ in range(600)):
        text = patch(f"*** {rng.choice(['Update'] * 8 + ['Add', 'Delete'])} File: f", hunks)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.randrange(3) :]
        try:
            outcomes.add(
                type(patched(document_of("\n".join(before).encode()), parse(text)[0].hunks))
            )
        except (Refused, HunkNotFound) as error:
            outcomes.add(type(error))
    assert outcomes == {bytes, Refused, HunkNotFound}
