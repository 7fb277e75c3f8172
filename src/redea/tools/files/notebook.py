"""Jupyter notebooks as text: a header line for each cell, and then its source.

`read` shows that text with the outputs between the cells. `edit` and `apply_patch` change it as
they would any file, and `Cells.encode` turns the result back into the notebook's JSON.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from redea.context.truncation import clip
from redea.tools.contract import Refused
from redea.tools.files.text import Document, displayable, lines_with_ends
from redea.tools.processes import terminal_text

MAX_BYTES = 32 << 20
PICTURE = r"\[picture (\d{1,9})\]"  # stands in the text for the picture with this number
ANY_HEADER = r"-{3,} cell( \d+)?: (code|markdown|raw) -{3,}"
_MAX_CELLS = 10_000
_MAX_OBJECTS = 200_000  # decoding holds the GIL, so it must be quick even in a thread
_MAX_OUTPUT_BYTES = 2000  # of one cell
_REDACTED_CHARACTERS = 50_000  # at each end of an output: far more than any secret's length
_EMBEDDED = r"data:image/(?:png|jpeg|gif|webp);base64,([A-Za-z0-9+/=]+)"

Lines = str | list[str]


class _Bundle(Struct):
    """A MIME bundle, with only the types that can be shown."""

    png: Lines = msgspec.field(default="", name="image/png")
    jpeg: Lines = msgspec.field(default="", name="image/jpeg")
    gif: Lines = msgspec.field(default="", name="image/gif")
    markdown: Lines = msgspec.field(default="", name="text/markdown")
    plain: Lines = msgspec.field(default="", name="text/plain")

    @property
    def picture(self) -> str:
        return "".join(self.png or self.jpeg or self.gif)


class _Output(Struct):
    output_type: str
    text: Lines = ""
    data: _Bundle | None = None
    ename: str = ""
    evalue: str = ""
    traceback: list[str] = []

    def as_text(self) -> str:
        if self.output_type == "error":
            return "\n".join(self.traceback) or f"{self.ename}: {self.evalue}"
        if self.data is None or self.data.picture:
            return "".join(self.text)
        return "".join(self.data.markdown or self.data.plain) or "[an output with no text form]"


class _Cell(Struct):
    cell_type: Literal["code", "markdown", "raw"]
    source: Lines
    id: str | None = None
    outputs: list[_Output] = []
    attachments: dict[str, _Bundle] | None = None


class Notebook(Struct, dict=True):
    cells: list[_Cell]
    nbformat: Literal[4]
    nbformat_minor: int = 0

    @cached_property
    def sources(self) -> list[str]:
        return ["".join(cell.source) for cell in self.cells]

    @cached_property
    def rule(self) -> str:
        """The dashes around a header. They outnumber those of any look-alike line in a source."""
        found = (re.findall(r"(?m)^(-+) (?:cell|output)", source) for source in self.sources)
        return "-" * max([3, *(len(dashes) + 1 for runs in found for dashes in runs)])

    def header(self, index: int) -> str:
        return f"{self.rule} cell {index + 1}: {self.cells[index].cell_type} {self.rule}"


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def parse(text: str) -> Notebook:
    """Decode a notebook. Raises ValueError, with the cause, if it is not one of format 4."""
    if text.count("{") > _MAX_OBJECTS:
        raise ValueError(f"it has over {_MAX_OBJECTS:,} objects")
    try:
        notebook = msgspec.json.decode(text, type=Notebook)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(str(error)[:200]) from None
    if len(notebook.cells) > _MAX_CELLS:
        raise ValueError(f"it has over {_MAX_CELLS:,} cells")
    if len(notebook.rule) > 80:
        raise ValueError("a line in it would pass for a cell's header")
    return notebook


async def render(notebook: Notebook, redact: Callable[[str], str]) -> tuple[str, list[str]]:
    """Return the redacted text of the cells and their outputs, and the pictures in base64."""
    pictures: list[str] = []
    parts: list[str] = []

    def placeholder(picture: str) -> str:
        pictures.append(picture)
        return f"[picture {len(pictures)}]"

    for index, (cell, source) in enumerate(zip(notebook.cells, notebook.sources, strict=True)):
        if cell.cell_type == "markdown":
            source = re.sub(_EMBEDDED, lambda found: placeholder(found[1]), source)
        parts += notebook.header(index), redact(displayable(source))
        texts = (output.as_text().removesuffix("\n") for output in cell.outputs)
        printed = _shortened("\n".join(filter(None, texts)), redact)
        bundles = [*(output.data for output in cell.outputs), *(cell.attachments or {}).values()]
        shown = [placeholder(bundle.picture) for bundle in bundles if bundle and bundle.picture]
        if printed or shown:
            parts += f"{notebook.rule} output {notebook.rule}", *filter(None, [printed]), *shown
        await asyncio.sleep(0)
    return "".join(f"{part}\n" for part in parts), pictures


def _shortened(output: str, redact: Callable[[str], str]) -> str:
    """Return an output without colours and secrets, and without its middle if it is long."""
    if (skipped := len(output) - 2 * _REDACTED_CHARACTERS) > 0:
        output = f"{output[:_REDACTED_CHARACTERS]}\n{output[-_REDACTED_CHARACTERS:]}"
    more = f"with {skipped:,} more characters, " if skipped > 0 else ""
    text = redact(displayable(terminal_text(output.encode())))
    return clip(text, _MAX_OUTPUT_BYTES, f"{more}they are in the file's JSON")


class Cells(Document, frozen=True, kw_only=True):
    """A notebook's headers and sources, as a document to change."""

    notebook: Notebook
    file: Document  # its JSON

    @classmethod
    def of(cls, file: Document) -> "Cells":
        """Raises ValueError if the file is no notebook."""
        notebook = parse(file.text)
        blocks = (f"{notebook.header(at)}\n{text}\n" for at, text in enumerate(notebook.sources))
        return cls("".join(blocks), notebook=notebook, file=file)

    def places(self, offsets: Sequence[int]) -> str:
        starts = [found.start() for found in re.finditer(self._header, self.text)]
        numbers = dict.fromkeys(max(1, sum(start <= at for start in starts)) for at in offsets)
        return f"cell{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"

    def encode(self, raw: str) -> bytes:
        """Return the notebook with these cells. Whatever the text does not show stays as it is."""
        if re.search(rf"(?m)^{self.notebook.rule} output -+\r?$", raw):
            raise Refused("Outputs cannot be edited. Give only the cells' source.")
        before, *pieces = re.split(self._header, raw)
        if before.strip():
            example = f"{self.notebook.rule} cell: code {self.notebook.rule}"
            raise Refused(f"That leaves text above the first cell. Put `{example}` before it.")
        top = msgspec.json.decode(self.file.text, type=dict[str, Raw])
        stored = msgspec.json.decode(top["cells"], type=list[dict[str, Raw]])
        unused = dict(enumerate(zip(self.notebook.sources, stored, strict=True), 1))
        blocks = [
            (int(number or 0), kind, text.removesuffix("\n"))
            for number, kind, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
        ]
        # Pair each block with the old cell of its number. The model may give a new cell an old
        # one's number, so blocks whose source is unchanged choose first.
        kept = {
            at: unused.pop(number)
            for exact in (True, False)
            for at, (number, _, source) in enumerate(blocks)
            if number in unused and (unused[number][0] == source or not exact)
        }
        taken = {cell.id for cell in self.notebook.cells}
        ids = (name for number in count(1) if (name := f"cell-{number}") not in taken)
        cells = []
        for at, (_, kind, source) in enumerate(blocks):
            has_id = at not in kept and self.notebook.nbformat_minor >= 5
            old_source, fields = kept.get(at, (None, {}))
            cell = _cell({**fields, **({"id": next(ids)} if has_id else {})}, kind)
            if source != old_source:
                cell["source"] = lines_with_ends(source)
            cells.append(cell if at in kept else dict(sorted(cell.items())))
        return self._formatted(msgspec.json.encode({**top, "cells": cells}).decode())

    @property
    def _header(self) -> str:
        rule = self.notebook.rule
        return rf"(?m)^{rule} cell(?: (\d{{1,9}}))?: (code|markdown|raw) {rule}\r?(?:\n|\Z)"

    def _formatted(self, json: str) -> bytes:
        """Return JSON with the file's indentation, line endings and encoding."""
        text = self.file.text
        if indent := re.match(r"\s*\{\n([ \t]+)", text):
            json = msgspec.json.format(json, indent=len(indent[1]))
            if "\t" in indent[1]:
                json = re.sub(r"(?m)^ +", lambda found: "\t" * len(found[0]), json)
        json += text[len(text.rstrip()) :]
        return self.file.encode(json.replace("\n", self.file.newline))


def _cell(fields: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return a cell's fields, with those that its kind needs and without those that it forbids."""
    needed: dict[str, Any] = {"execution_count": None, "outputs": []} if kind == "code" else {}
    if "cell_type" in fields and msgspec.json.decode(fields["cell_type"]) == kind:
        return fields
    forbidden = ("attachments",) if kind == "code" else ("execution_count", "outputs")
    allowed = {name: value for name, value in fields.items() if name not in forbidden}
    return {"metadata": {}, **allowed, "cell_type": kind, **needed}
