"""The `edit` tool, which replaces exact text in a file."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from redea.sandbox.contract import PathInfo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Refused, Tool
from redea.tools.files.change import (
    MAX_FILE_BYTES,
    FileChange,
    FileSecrets,
    look_to_change,
    nearest_text_hint,
    open_text,
    propose,
    reconcile,
)
from redea.tools.files.paths import display_path
from redea.tools.files.text import document_of, normalized
from redea.tools.files.write import overwrite

_MAX_REPLACEMENTS = 50_000


class EditArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    old: str
    new: str
    all: bool = False


async def plan(ctx: Context, arguments: EditArguments) -> Action:
    entry = await look_to_change(ctx, arguments.path)

    async def compute_changes() -> list[FileChange]:
        if not arguments.old and not entry.size:
            return [overwrite(ctx, entry, arguments.new)]
        return [await _replace(ctx, entry, arguments)]

    return await propose(ctx, [entry], compute_changes, reads=True)


EDIT = Tool(
    ToolSpec(
        "edit",
        "Replace exact text in a file. `old` must occur once, unless `all`.",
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


async def _replace(ctx: Context, entry: PathInfo, arguments: EditArguments) -> FileChange:
    document = await open_text(ctx, entry)
    text, name = document.text, display_path(ctx, entry.path)
    secrets = FileSecrets(ctx, text)
    old, new = (secrets.restore(normalized(side)) for side in (arguments.old, arguments.new))
    if not old:
        raise Refused("`old` is empty. Give the text to replace, or use write for a whole file.")
    if old == new:
        raise Refused("`old` and `new` are the same, so there is nothing to change.")
    found = _occurrences(text, old, secrets, overlapping=not arguments.all)
    starts = list(islice(found, _MAX_REPLACEMENTS + 1 if arguments.all else 11))
    if not starts:
        hint = nearest_text_hint(ctx.redactor.text(text), normalized(arguments.old))
        raise Refused(f"`old` is not in {name}. {hint}")
    where = _line_numbers(text, starts)
    if len(starts) > 1 and not arguments.all:
        raise Refused(
            f"`old` is in {name} more than once, at {where}. "
            "Include more of the text around it, or set `all`."
        )
    if len(starts) > _MAX_REPLACEMENTS:
        raise Refused(f"`old` is in {name} over {_MAX_REPLACEMENTS:,} times. Change it with bash.")
    if len(starts) * (len(new) - len(old)) > MAX_FILE_BYTES:
        raise Refused(f"{name} would be over {MAX_FILE_BYTES >> 20} MB.")
    head, tail = _shared_ends(old, new)  # only context, so its bytes stay as they are
    middle = new[head : len(new) - tail]
    changes = [(at + head, at + len(old) - tail, middle) for at in starts]
    data = document.encode(document.spliced(changes))
    if "[" in new and (after := document_of(data)):
        secrets.check(after.text)
    count = f" in {len(starts)} places," if len(starts) > 1 else ""
    return FileChange(entry, data, f"Edited {name}{count} at {where}.")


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


def _line_numbers(text: str, starts: list[int]) -> str:
    numbers = list(dict.fromkeys(str(text.count("\n", 0, start) + 1) for start in starts[:10]))
    more = " and later" if len(starts) > 10 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers)}{more}"
