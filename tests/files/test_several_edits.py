import pytest

from redea.tools.files.edit import EDIT
from tests.redaction.samples import named, noise


def edits(*pairs):
    return [{"old": old, "new": new} for old, new in pairs]


async def test_edits_apply_in_order_as_one_change(desk):
    path = desk.put("f", "a\r\nx\r\nx\r\nz\r\n")
    several = [
        *edits(("z", "y"), ("y", "end"), ("a", "a\nb")),
        {"old": "x", "new": "w", "all": True},
    ]
    preview = (await desk.plan(EDIT, path="f", edits=several)).preview()
    assert preview.endswith(" a\n-x\n-x\n-z\n+b\n+w\n+w\n+end\n")
    text = await desk.ok(EDIT, path="f", edits=several)
    assert text == "Edited f in 5 places, at lines 1, 3, 4, 5."
    assert path.read_bytes() == b"a\r\nb\r\nw\r\nw\r\nend\r\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"edits": edits(("one", "1"), ("twoo", "2"))}, "Edit 2 of 2: `old` is not in f. The near"),
        ({"edits": edits(("one", "two"), ("two", "2"))}, "more than once, at lines 1, 2"),
        ({"edits": edits(("one", "1"), ("one\ntwo", "2"))}, "An earlier edit has changed"),
        ({"edits": edits(("one", "1")), "old": "two", "new": "2"}, "into `edits`"),
        ({"edits": edits(("one", "1")) * 101}, "at most 100"),
        ({"edits": []}, "Give both"),
        ({"old": "one"}, "Give both"),
    ],
)
async def test_one_bad_edit_stops_them_all(desk, arguments, cause):
    path = desk.put("f", "one\ntwo\n")
    text = await desk.refused(EDIT, path="f", **arguments)
    assert text.startswith("Nothing changed. ") and cause in text
    assert path.read_text() == "one\ntwo\n"


async def test_each_edit_may_use_marks_and_none_may_lose_a_secret(desk):
    desk.redactor.add(named(KEY=noise(20)))
    path = desk.put("f", f"a\nKEY={noise(20)}\n")
    await desk.refused(
        EDIT, path="f", edits=edits(("a\n", "b\n"), ("[redacted:KEY]", "[REDACTED]"))
    )
    several = edits(("a\n", "b\n"), ("KEY=[redacted:KEY]", "K='[redacted:KEY]'"))
    assert noise(20) not in (await desk.plan(EDIT, path="f", edits=several)).preview()
    await desk.ok(EDIT, path="f", edits=several)
    assert path.read_text() == f"b\nK='{noise(20)}'\n"


async def test_a_failed_call_does_not_quote_a_secret_that_its_first_edit_disguised(desk):
    desk.put("f", f'api_key = "{noise(32)}"\n')
    several = edits(("api_key", "word"), ('word = "?"', "x"))
    assert noise(32) not in await desk.refused(EDIT, path="f", edits=several)
