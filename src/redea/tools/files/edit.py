"""The `edit` tool, which replaces exact text in a file."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from redea.sandbox.contract import PathInfo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Refused, Tool
from redea.tools.files.change import (
    MAX_FILE_BYTES,
    FileChange,
    look_to_change,
    open_text,
    outputs_note,
    propose,
    reconcile,
)
from redea.tools.files.nearest import nearest_text_hint
from redea.tools.files.paths import display_path
from redea.tools.files.secrets import FileSecrets
from redea.tools.files.text import Document, normalized
from redea.tools.files.write import overwrite

_MAX_REPLACEMENTS = 50_000
_MAX_EDITS = 100
_MAX_NAMED_PLACES = 10


class Edit(Struct, frozen=True, forbid_unknown_fields=True):
    old: str
    new: str
    all: bool | None = None


class EditArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    old: str | None = None
    new: str | None = None
    all: bool = False
    edits: tuple[Edit, ...] = ()


async def plan(ctx: Context, arguments: EditArguments) -> Action:
    edits = _edits_of(arguments)
    entry = await look_to_change(ctx, arguments.path, creating=not edits[0].old)

    async def compute_changes() -> list[FileChange]:
        if len(edits) == 1 and not edits[0].old and not entry.size:
            return [await overwrite(ctx, entry, edits[0].new)]
        return [await _edited(ctx, entry, edits)]

    return await propose(ctx, [entry], compute_changes, reads=True)


EDIT = Tool(
    ToolSpec(
        "edit",
        "Replace exact text in a file. `old` must occur once, unless `all`. `edits` makes several.",
        schema_of(EditArguments),
    ),
    EditArguments,
    plan,
    effect="reconciled",
    reconcile=reconcile,
    kind="edit",
    title_from=("path",),
    confined=True,
)


def _edits_of(arguments: EditArguments) -> list[Edit]:
    if not arguments.edits:
        if arguments.old is None or arguments.new is None:
            raise Refused("Nothing changed. Give both `old` and `new`, or `edits`.")
        return [Edit(arguments.old, arguments.new, arguments.all)]
    if arguments.old or arguments.new:
        raise Refused("Nothing changed. Put `old` and `new` into `edits`, with the others.")
    if len(arguments.edits) > _MAX_EDITS:
        raise Refused(f"Nothing changed. Give at most {_MAX_EDITS} edits in one call.")
    return [replace(x, all=arguments.all) if x.all is None else x for x in arguments.edits]


async def _edited(ctx: Context, entry: PathInfo, edits: list[Edit]) -> FileChange:
    """Return the change that makes these edits, each in the text that the one before it left."""
    original = document = await open_text(ctx, entry, normalized(edits[0].old))
    name = display_path(ctx, entry.path)
    places: list[int] = []  # the offsets at which `document` was changed
    for number, edit in enumerate(edits, 1):
        try:
            document, starts, growth = _replace(ctx, name, original, document, edit)
        except Refused as refusal:
            which = f"Nothing changed. Edit {number} of {len(edits)}: " if len(edits) > 1 else ""
            raise Refused(f"{which}{refusal}") from None
        moved = (place + growth * bisect_left(starts, place) for place in places)
        places = sorted([*moved, *(start + growth * at for at, start in enumerate(starts))])
        await asyncio.sleep(0)
    data = await asyncio.to_thread(original.encode, document.raw)
    count = f" in {len(places)} places," if len(places) > 1 else ""
    report = f"Edited {name}{count} at {_first_places(document, places)}."
    return FileChange(entry, data, report + outputs_note(entry.path))


def _replace(
    ctx: Context, name: str, original: Document, document: Document, edit: Edit
) -> tuple[Document, list[int], int]:
    """Return the edited document, where `old` began, and by how much each place has grown."""
    secrets = FileSecrets(ctx, document.text)
    old, new = (secrets.restore(normalized(side)) for side in (edit.old, edit.new))
    if not old:
        raise Refused("`old` is empty. Give the text to replace, or use write for a whole file.")
    if old == new:
        raise Refused("`old` and `new` are the same, so there is nothing to change.")
    found = _occurrences(document.text, old, secrets, overlapping=not edit.all)
    starts = list(islice(found, _MAX_REPLACEMENTS + 1 if edit.all else _MAX_NAMED_PLACES + 1))
    if not starts:
        # Only the file as it is may be quoted: an earlier edit can have disguised a secret.
        shown, wanted = ctx.redactor.text(original.text), normalized(edit.old)
        if document is not original and wanted in shown:
            raise Refused("An earlier edit has changed the text of `old`. Join the two.")
        raise Refused(f"`old` is not in {name}. {nearest_text_hint(shown, wanted)}")
    if len(starts) > 1 and not edit.all:
        raise Refused(
            f"`old` is in {name} more than once, at {_first_places(document, starts)}. "
            "Include more of the text around it, or set `all`."
        )
    if len(starts) > _MAX_REPLACEMENTS:
        raise Refused(f"`old` is in {name} over {_MAX_REPLACEMENTS:,} times. Change it with bash.")
    if len(document.text) + len(starts) * (growth := len(new) - len(old)) > MAX_FILE_BYTES:
        raise Refused(f"{name} would be over {MAX_FILE_BYTES >> 20} MB.")
    head, tail = _shared_ends(old, new)  # only context, so its bytes stay as they are
    middle = new[head : len(new) - tail]
    changes = [(at + head, at + len(old) - tail, middle) for at in starts]
    edited = replace(document, raw=document.spliced(changes))
    if "[" in new:
        secrets.check(edited.text)
    return edited, starts, growth


def _occurrences(text: str, old: str, secrets: FileSecrets, *, overlapping: bool) -> Iterator[int]:
    """Yield each offset at which `old` occurs, unless it would begin or end inside a secret."""
    start = text.find(old)
    while start >= 0:
        whole = not (secrets.cuts(start) or secrets.cuts(start + len(old)))
        if whole:
            yield start
        start = text.find(old, start + (len(old) if whole and not overlapping else 1))


def _shared_ends(old: str, new: str) -> tuple[int, int]:
    """Count the characters that both begin with, and then those that both end with."""
    most = min(len(old), len(new))
    head = next((at for at in range(most) if old[at] != new[at]), most)
    tail = next((at for at in range(most - head) if old[~at] != new[~at]), most - head)
    return head, tail


def _first_places(document: Document, offsets: list[int]) -> str:
    more = " and later" if len(offsets) > _MAX_NAMED_PLACES else ""
    return document.places(offsets[:_MAX_NAMED_PLACES]) + more
