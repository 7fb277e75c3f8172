import random
import subprocess
import sys

import pytest

from redea.files import decode
from redea.tools.files.edit import EDIT
from redea.tools.files.read import READ
from redea.tools.files.text import Encoding, document_of

LEGACY = [
    ("cp932", 'path = "C:\\dir~"  # 日本語のコメントです\n'),
    ("euc_jp", "テストを実行してください。\n"),
    ("cp1251", "# Всегда запускай тесты.\n"),
    ("gbk", "请先运行所有的测试。\n"),
    ("cp1252", "Don\u2019t touch the \u201cvendor\u201d folder, s\u2019il vous plaît.\n"),
    ("iso8859-2", "# coding: iso-8859-2\ns = 'Łódź śpi'\n"),
    ("utf-8-sig", "Olá\n"),
    ("utf-16", "Olá\n"),
    ("utf-16-be", "no byte order mark\n"),
    ("utf-32", "Olá\n"),
]
# What a detector may take for another encoding, or for binary data.
PIECES = [
    *("a", "word ", "\n", "\\", "x" * 300, "é", "—", "日本", "😀", "\ufffd"),
    *("\x1b[31m", "\x1b(B", "\x1b$B", "\x0c", "\x08", "\x07", "\x7f", "+AGE-", "+/v8", "~{", "~}"),
    *("BM", "MZ", "GIF89a", "%PDF-", "PK", "ID3", "RIFF"),
    *("# coding: latin-1\n", "# coding: shift_jis\n", "# coding: utf-7\n", "# coding: cp500\n"),
    *('<meta charset="utf-16">', '<?xml version="1.0" encoding="UTF-16"?>'),
]


def test_valid_utf8_is_never_misread():
    rng = random.Random(1)
    mixtures = ("".join(rng.choices(PIECES, k=rng.randrange(2, 8))) for _ in range(5000))
    for text in ["", *PIECES, *mixtures]:
        document = document_of(text.encode())
        assert (decode(text.encode()), document.raw, document.encoding) == (text, text, Encoding())


@pytest.mark.parametrize(("encoding", "text"), LEGACY, ids=[name for name, _ in LEGACY])
async def test_another_encoding_is_read_and_kept(desk, encoding, text):
    data = f"{text}old\n".encode(encoding)
    assert decode(data) == f"{text}old\n"
    path = desk.put("f", data)
    assert text.splitlines()[-1] in await desk.ok(READ, path="f")
    await desk.ok(EDIT, path="f", old="\nold", new="\nnew")
    assert path.read_bytes() == f"{text}new\n".encode(encoding)


async def test_an_edit_that_would_respell_other_bytes_is_refused(desk):
    other_spelling = b"\xfb\xfc"  # of a kanji that cp932 writes as EE E0
    data = "名前は".encode("cp932") + other_spelling + "橋さんです。\nold\n".encode("cp932")
    path = desk.put("f", data)
    assert "other bytes" in await desk.refused(EDIT, path="f", old="old", new="new")
    assert path.read_bytes() == data


def test_a_missing_file_does_not_load_the_detector():
    script = "import sys, redea.files as f; f.decode(b''); print('chardet' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize("comment", ["合計を表示する", "初期化"])  # 表 ends with a backslash's byte
async def test_japanese_is_added_to_a_shift_jis_source_file(desk, comment):
    source = f'/* {comment} */\nint main(void) {{\n  puts("ok\\n");\n}}\n' + "int unused;\n" * 200
    path = desk.put("main.c", source.encode("cp932"))
    assert comment in await desk.ok(READ, path="main.c")
    await desk.ok(EDIT, path="main.c", old="ok", new="完了しました")
    assert path.read_bytes() == source.replace("ok", "完了しました").encode("cp932")
