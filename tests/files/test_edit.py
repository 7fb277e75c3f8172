import codecs
import json
import random
import re

import pytest

from redea.errors import RedeaError
from redea.session.changes import Changed
from redea.settings.declare import Settings
from redea.tools.files.edit import EDIT
from redea.tools.files.read import READ
from redea.tools.files.search import SEARCH
from redea.tools.files.write import WRITE
from tests.redaction.samples import key_lines, named, noise, private_key

EDITS = [
    (b"a\r\nb\nc", "c", "d", b"a\r\nb\nd"),
    (b"a\nb\n", "a", "a\r\nx", b"a\nx\nb\n"),
    (b"a\r\nb\r\n", "a\nb", "a\nx\nb", b"a\r\nx\r\nb\r\n"),
    (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
    (b"a\r\nb\r\n", "a\r\n", "", b"b\r\n"),
    (b"a\rb\r", "a\nb", "a\nx\ny", b"a\rx\ry\r"),
    (b"1\r\nb\nc\r\n2\r\n", "1\nb\nc\n2", "x\nb\nc\ny", b"x\r\nb\nc\r\ny\r\n"),
    (b"\xef\xbb\xbfa\n", "a", "é", b"\xef\xbb\xbf\xc3\xa9\n"),
    (b"caf\xe9 \x81\n", "café", "thé €", b"th\xe9 \x80 \x81\n"),
    (b"\xc3\xa9\xc3\xa9 a \xc3", "é a \ufffd", "e b \ufffd", b"\xc3\xa9e b \xc3"),
    (b"# coding: koi8-r\n\xc4\xc1\n", "да", "нет", b"# coding: koi8-r\n\xce\xc5\xd4\n"),
    ("a\r\nb\r\n".encode("utf-16"), "b", "b\n😀", "a\r\nb\r\n😀\r\n".encode("utf-16")),
    ("one\ntwo\n".encode("utf-16-be"), "two", "2", "one\n2\n".encode("utf-16-be")),
    (b"a\x0cb\xe2\x80\xa8c\n", "c", r"\1$&", b"a\x0cb\xe2\x80\xa8\\1$&\n"),
    (
        b"a log with a stray \0 in it\n",
        "y \ufffd in",
        "Y \ufffd IN",
        b"a log with a straY \0 IN it\n",
    ),
    (b"", "", "new", b"new"),
]


async def test_an_edit_follows_the_file_and_touches_nothing_else(desk):
    for number, (before, old, new, after) in enumerate(EDITS):
        path = desk.put(f"f{number}", before)
        await desk.ok(EDIT, path=path.name, old=old, new=new)
        assert path.read_bytes() == after


async def test_random_edits_change_only_their_span(desk):
    rng = random.Random(1)
    for number in range(150):
        head, tail = (b"".join(rng.choices([b"a", b"\n", b"\r\n", b"\xc3\xa9"], k=9)) for _ in "12")
        path = desk.put(f"f{number}", head + b"<" + rng.choice([b"\n", b"\r\n"]) + b">" + tail)
        new = "".join(rng.choices("x<>\n", k=4))
        await desk.ok(EDIT, path=path.name, old="<\n>", new=new)
        data = path.read_bytes()
        assert data.startswith(head) and data.endswith(tail)
        assert data[len(head) : -len(tail)].replace(b"\r\n", b"\n") == new.encode()


@pytest.mark.parametrize(
    ("bom", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be"), (b"", "cp1252")],
)
async def test_overwriting_keeps_the_encoding_and_line_ends(desk, bom, encoding):
    path = desk.put("f", bom + "é\r\n".encode(encoding))
    await desk.ok(WRITE, path="f", content="à\nb\n")
    assert path.read_bytes() == bom + "à\r\nb\r\n".encode(encoding)


async def test_a_character_that_the_encoding_lacks_is_refused(desk):
    path = desk.put("f", b"caf\xe9 cr\xe8me\n")
    assert "cp1252" in await desk.refused(EDIT, path="f", old="caf", new="😀")
    assert path.read_bytes() == b"caf\xe9 cr\xe8me\n"


async def test_mode_and_links_survive(desk):
    path = desk.put("run.sh", "old\n")
    path.chmod(0o755)
    (desk.root / "soft").symlink_to("run.sh")
    (desk.root / "hard").hardlink_to(path)
    await desk.ok(EDIT, path="soft", old="old", new="new")
    assert (desk.root / "soft").is_symlink() and (desk.root / "hard").read_text() == "new\n"
    assert path.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize(
    ("old", "shown"),
    [
        ("def f():\n    return 1", ["3\t\treturn 1", r"'\treturn 1'", "'    return 1'"]),
        ("x = 'a b'", [r"'a\xa0b'"]),
        ("retrun 1", [r"'\treturn 1'"]),
        ("2\tdef f():", ["line numbers"]),
        ("zzzzzzzz", ["Nothing in the file is close"]),
    ],
)
async def test_a_miss_shows_the_nearest_text_and_the_difference(desk, old, shown):
    desk.put("f", "x = 'a\xa0b'\ndef f():\n\treturn 1\n")
    text = await desk.refused(EDIT, path="f", old=old, new="y")
    assert all(piece in text for piece in shown), text


async def test_text_that_occurs_twice_needs_all(desk):
    path = desk.put("f", "aa\nb\naaa\n")
    assert "lines 1, 3" in await desk.refused(EDIT, path="f", old="aa", new="x")
    assert "more than once" in await desk.refused(EDIT, path="f", old="aa\n", new="x")
    await desk.ok(EDIT, path="f", old="aa", new="x", all=True)
    assert path.read_text() == "x\nb\nxa\n"


async def test_a_file_that_changed_since_it_was_read_is_refused(desk):
    path = desk.put("f", "a\n")
    await desk.ok(READ, path="f")
    path.write_text("a\ntheirs\n")
    assert "Read it again" in await desk.refused(EDIT, path="f", old="a", new="b")
    assert "Read it again" in await desk.refused(WRITE, path="f", content="b")
    await desk.ok(READ, path="f")
    await desk.ok(EDIT, path="f", old="a", new="b")
    action = await desk.plan(EDIT, path="f", old="b", new="c")
    path.write_text("theirs again\n")
    assert (await action.run()).status == "error" and path.read_text() == "theirs again\n"


async def test_what_is_no_text_file_is_refused(desk):
    desk.put("binary", bytes(range(256)))
    desk.put("main.py", "a")
    assert "not a text file" in await desk.refused(EDIT, path="binary", old="a", new="b")
    assert "Did you mean main.py" in await desk.refused(EDIT, path="mian.py", old="a", new="b")
    assert "folder" in await desk.refused(WRITE, path=".", content="")
    assert "folder" in await desk.refused(WRITE, path="new/", content="")
    assert "`old` is empty" in await desk.refused(EDIT, path="main.py", old="", new="b")
    for path in ("", "a\0b", "~/a", "main.py/a"):
        await desk.refused(WRITE, path=path, content="")


async def test_paths_are_relative_to_the_working_folder(desk):
    desk.cwd = str(desk.put("a/f", "").parent)
    assert await desk.ok(WRITE, path="b/c", content="x\n") == f"Created {desk.cwd}/b/c (1 line)."
    assert (desk.root / "a/b/c").read_text() == "x\n"


async def test_a_plan_previews_without_acting_and_reconciles_by_hash(desk):
    path = desk.put("f", "a\nprivate\n")
    action = await desk.plan(EDIT, path="f", old="a\n", new="b\n")
    assert action.preview() == "--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n-a\n+b\n private\n"
    intent = json.loads(json.dumps(action.intent))
    assert "private" not in str(intent) and action.edits == (str(path),)
    assert await EDIT.reconcile(desk, intent) is None
    facts = (await action.run()).facts
    assert isinstance(facts[0], Changed) and (await EDIT.reconcile(desk, intent)).facts == facts
    path.write_text("something else")
    with pytest.raises(RedeaError, match="neither"):
        await EDIT.reconcile(desk, intent)


async def test_a_miss_in_a_file_that_rules_close_waits_for_the_rules(desk):
    desk.settings = Settings({"policy.deny": ("read(f)",)})
    path = desk.put("f", "classified\n")
    assert (await desk.plan(EDIT, path="f", old="classifie d", new="x")).reads == (str(path),)


def unnumbered(page):
    return re.sub(r"(?m)^\d+\t", "", page) + "\n"


async def test_marks_turn_back_into_their_secrets(desk):
    desk.redactor.add(named(KEY=noise(20)))
    first, second = ("gh" + "p_" + noise(36, seed) for seed in (1, 2))
    key = private_key(key_lines())
    path = desk.put("f", f"KEY={noise(20)}\nA={first}\nB={second}\n{key}".replace("\n", "\r\n"))
    seen = unnumbered(await desk.ok(READ, path="f"))
    assert noise(20) not in seen and first not in seen and key_lines()[3] not in seen
    a, b = seen.split("\n")[1:3]
    await desk.ok(WRITE, path="f", content="# top\n" + seen)
    await desk.ok(EDIT, path="f", old=f"{a}\n{b}", new=f"{b}\n{a}")
    await desk.ok(EDIT, path="f", old="KEY=[redacted:KEY]", new='KEY="[redacted:KEY]"')
    await desk.ok(EDIT, path="f", old="KEY=", new="export KEY=")
    assert path.read_text() == f'# top\nexport KEY="{noise(20)}"\nB={second}\nA={first}\n{key}'


async def test_an_edit_neither_reaches_into_a_secret_nor_shows_it(desk):
    desk.redactor.add(named(KEY="abc-secret-abc"))
    path = desk.put("f", "abc\nKEY=abc-secret-abc\n")
    await desk.ok(EDIT, path="f", old="abc", new="x", all=True)
    assert path.read_text() == "x\nKEY=abc-secret-abc\n"
    assert "secret" not in await desk.refused(EDIT, path="f", old="KEY=abc", new="")
    assert "secret" not in (await desk.plan(WRITE, path="f", content="")).preview()


@pytest.mark.parametrize("mark", ["[REDACTED]", "[redacted:OTHER]", "[redacted:KEY"])
async def test_a_garbled_mark_never_displaces_a_secret(desk, mark):
    desk.redactor.add(named(KEY=noise(20)))
    path = desk.put("f", f"KEY={noise(20)}\n")
    assert "[redacted:KEY]" in await desk.refused(WRITE, path="f", content=f"KEY={mark}\n")
    await desk.refused(EDIT, path="f", old="[redacted:KEY]", new=mark)
    assert path.read_text() == f"KEY={noise(20)}\n"
    await desk.ok(EDIT, path="f", old="[redacted:KEY]", new="${KEY}")


def test_the_specs_stay_small():
    specs = [
        (tool.spec.name, tool.spec.description, tool.spec.schema)
        for tool in (READ, WRITE, EDIT, SEARCH)
    ]
    assert len(json.dumps(specs, separators=(",", ":"))) < 1500
