"""A patch is refused or applied, and one that applies adds and removes just its own lines."""

from contextlib import suppress

from redea.tools.contract import Refused
from redea.tools.files.patch_format import HunkNotFound, parse, patched
from redea.tools.files.text import Document, normalized
from tests.fuzz.damage import damaged

LINES = ["def f():", "    return 1", "", "  ", "x = 1", "x = 1 ", "\u201cé\u201d", "@@", "-", "}"]
PIECES = [
    *("*** Begin Patch\n", "*** End Patch\n", "*** End of File\n", "*** Move to: b\n"),
    *("*** Add File: a\n", "*** Update File: a\n", "*** Delete File: a\n", "```\n", "<<'EOF'\n"),
    *("@@\n", "@@ def f():\n", "@@ -1,2 +1,2 @@\n", "@@", "+", "-", " ", "\n", "\r\n", "\r", "\0"),
    *(f"{sign}{line}\n" for sign in " +-" for line in LINES),
]


def generate(chance):
    lines = chance.choices(LINES, k=chance.choice([0, 3, 12, 12]))
    patch = ["*** Begin Patch", "*** Update File: a"]
    for line in lines or [""]:
        patch += chance.choice([[f" {line}"], [f"-{line}"], [f" {line}", "+new"], ["@@"]])
    lines += chance.choices(LINES, k=20_000) if chance.random() < 0.02 else []
    newline = chance.choice(["\n", "\r\n"])
    file = newline.join(lines) + chance.choice(["", newline])
    return damaged(chance, "\n".join([*patch, "*** End Patch"]), PIECES), file


def check(given):
    patch, file = given
    with suppress(Refused, HunkNotFound):
        for section in parse(normalized(patch))[:10]:
            after = patched(Document(file), section.hunks).decode()
            signs = [sign for hunk in section.hunks for sign, _ in hunk.lines]
            grown = after.count("\n") - file.count("\n")
            # The last line may lack its ending, and may be the only one.
            assert abs(grown - signs.count("+") + signs.count("-")) <= 1
