import base64
import json
from io import BytesIO

import nbformat
import pytest
from nbformat import v4
from PIL import Image

from redea.tools.files.edit import EDIT
from redea.tools.files.patch import PATCH
from redea.tools.files.read import READ
from redea.tools.files.write import WRITE
from tests.redaction.samples import named, noise


def png(width=40):
    Image.new("RGB", (width, 30), "green").save(buffer := BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def plot(width=40):
    return v4.new_output("display_data", {"image/png": png(width), "text/plain": "<Figure>"})


def saved(*cells):
    """A notebook as Jupyter saves it."""
    return nbformat.writes(v4.new_notebook(cells=list(cells))) + "\n"


def sample():
    error = v4.new_output("error", ename="E", evalue="v", traceback=["\x1b[31mNameError\x1b[0m: z"])
    printed = v4.new_output("stream", text="x = 1\n")
    return saved(
        v4.new_markdown_cell("# Preços"),
        v4.new_code_cell('x = 1\nprint("x =", x)', outputs=[printed, plot()], execution_count=1),
        v4.new_code_cell("z", outputs=[error]),
    )


def cells_in(path):
    nbformat.validate(notebook := json.loads(path.read_bytes()))
    return [
        (cell["cell_type"], "".join(cell["source"]), len(cell.get("outputs", ())))
        for cell in notebook["cells"]
    ]


async def test_a_notebook_is_read_as_cells_and_pictures(desk):
    desk.put("n.ipynb", sample())
    outcome = await desk(READ, path="n.ipynb")
    assert [line.partition("\t")[2] for line in outcome.text.split("\n")[:-1]] == [
        *("--- cell 1: markdown ---", "# Preços"),
        *("--- cell 2: code ---", "x = 1", 'print("x =", x)'),
        *("--- output ---", "x = 1", "[picture 1]"),
        *("--- cell 3: code ---", "z", "--- output ---", "NameError: z"),
    ]
    assert [(image.width, image.blob in desk.blobs) for image in outcome.images] == [(40, True)]
    desk.vision = False
    outcome = await desk(READ, path="n.ipynb")
    assert not outcome.images and "cannot see pictures" in outcome.text


async def test_pages_end_before_too_many_pictures_and_reach_them_all(desk):
    embedded = v4.new_markdown_cell(f"![a](data:image/png;base64,{png(9)})")
    cells = [v4.new_code_cell("plot()", outputs=[plot(10 + n)]) for n in range(8)]
    desk.put("n.ipynb", saved(embedded, *cells))
    first = await desk(READ, path="n.ipynb")
    assert "![a]([picture 1])" in first.text and "offset=26" in first.text
    rest = await desk(READ, path="n.ipynb", offset=26)
    assert [image.width for image in first.images + rest.images] == list(range(9, 18))


async def test_long_outputs_secrets_and_damaged_pictures(desk):
    desk.redactor.add(named(KEY=noise(40)))
    log = v4.new_output("stream", text=f"start {noise(40) * 9000} end")
    broken = v4.new_output("display_data", {"image/png": png()[:60]})
    path = desk.put("n.ipynb", saved(v4.new_code_cell(f"k = '{noise(40)}'", outputs=[log, broken])))
    text = await desk.ok(READ, path="n.ipynb")
    assert len(text) < 3000 and noise(40)[:4] not in text
    assert all(part in text for part in ("start", " end", "bytes cut", "Picture 1 is left out"))
    await desk.ok(EDIT, path="n.ipynb", old="k = '[redacted:KEY]'", new="key = '[redacted:KEY]'")
    assert cells_in(path) == [("code", f"key = '{noise(40)}'", 2)]


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), indent=2),
        lambda text: json.dumps(json.loads(text), indent="\t"),
        lambda text: json.dumps(json.loads(text), separators=(",", ":")),
    ],
    ids=["jupyter", "windows", "escaped", "tabs", "compact"],
)
async def test_an_edit_of_a_cell_changes_no_other_byte(desk, spell):
    path = desk.put("n.ipynb", before := spell(sample()))
    await desk.ok(READ, path="n.ipynb")
    text = await desk.ok(EDIT, path="n.ipynb", old='x = 1\nprint("x', new='x = 1\nprint("y')
    assert text == "Edited n.ipynb at cell 2. Nothing was run, so outputs are from before."
    assert path.read_bytes() == before.replace('print(\\"x', 'print(\\"y').encode()


async def test_cells_are_added_removed_and_retyped(desk):
    path = desk.put("n.ipynb", sample())
    second = "--- cell 2: code ---"
    edits = [
        {"old": second, "new": f"{second}\nimport os\n{second}"},
        {"old": "--- cell 1: markdown ---\n# Preços\n", "new": ""},
        {"old": "3: code ---\nz", "new": "3: markdown ---\nz\n--- cell: code ---\nend()"},
    ]
    await desk.ok(EDIT, path="n.ipynb", edits=edits)
    await desk.ok(
        PATCH, input="*** Begin Patch\n*** Update File: n.ipynb\n-x = 1\n+x = 2\n*** End Patch"
    )
    assert cells_in(path) == [
        ("code", "import os", 0),
        ("code", 'x = 2\nprint("x =", x)', 2),
        ("markdown", "z", 0),
        ("code", "end()", 0),
    ]


async def test_what_is_no_cell_is_refused_and_the_json_can_still_be_edited(desk):
    path = desk.put("n.ipynb", before := sample())
    for old, new, cause in [
        ("--- cell 1: markdown ---\n", "", "above the first cell"),
        ("# Preços", "--- output ---", "Outputs cannot be edited"),
        ("NameError", "", "not in n.ipynb"),
    ]:
        assert cause in await desk.refused(EDIT, path="n.ipynb", old=old, new=new)
    assert "JSON" in await desk.refused(WRITE, path="n.ipynb", content="--- cell 1: code ---\nx")
    await desk.ok(EDIT, path="n.ipynb", old='"execution_count": 1', new='"execution_count": 7')
    assert path.read_text() == before.replace('_count": 1', '_count": 7')


async def test_a_source_that_looks_like_a_header_stays_a_source(desk):
    path = desk.put("n.ipynb", saved(v4.new_raw_cell("a\n--- cell 2: code ---\nb")))
    assert "1\t---- cell 1: raw ----" in await desk.ok(READ, path="n.ipynb")
    await desk.ok(EDIT, path="n.ipynb", old="b", new="c")
    assert cells_in(path) == [("raw", "a\n--- cell 2: code ---\nc", 0)]


@pytest.mark.parametrize(
    "text",
    [
        "<<<<<<< HEAD\n" + sample(),
        '{"nbformat": 3, "worksheets": []}',
        '{"nbformat": 4, "cells": [{"cell_type": "code", "source": 1}]}',
        '{"nbformat": 4, "metadata": ' + "[" * 200_000,
        '{"nbformat": 4, "cells": [], "x": [' + "{}," * 200_000 + "{}]}",
    ],
    ids=["conflict", "old", "mistyped", "deep", "crowded"],
)
async def test_what_is_no_notebook_is_shown_as_text_with_the_cause(desk, text):
    desk.put("n.ipynb", text)
    shown = await desk.ok(READ, path="n.ipynb")
    assert text[:12] in shown and "Shown as text, not as cells: " in shown
