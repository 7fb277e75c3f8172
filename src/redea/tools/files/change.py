"""What `write`, `edit` and `apply_patch` share.

Each of them computes `FileChange`s, and `propose` makes the action that applies them, all or none.
The action's intent holds each file's digest before and after, which is how `reconcile` tells after
a crash whether the change was made.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial

from msgspec import Struct

from redea.diff import unified
from redea.errors import RedeaError
from redea.redaction.marks import MARK
from redea.sandbox.capture import output_of
from redea.sandbox.contract import AccessDenied, FileChanged, FileError, PathInfo
from redea.session.changes import Changed, digest_of
from redea.session.messages import Json
from redea.tools.contract import Action, Context, Outcome, Refused
from redea.tools.diagnostics import report
from redea.tools.files.notebook import Cells, is_notebook
from redea.tools.files.paths import display_path, locate, not_found
from redea.tools.files.text import Document, document_of, split_lines
from redea.tools.language_servers import Revision

MAX_FILE_BYTES = 16 << 20
_MAX_DIFFED_BYTES = 1 << 20  # clients are shown no diff for larger files
_MAX_DIFF_CHARACTERS = 20_000


class FileChange(Struct, frozen=True, dict=True):
    """The new content of one file."""

    old: PathInfo
    data: bytes | None  # None removes the file
    report: str  # what the model is told
    origin: PathInfo | None = None  # the file that this one was, before a move
    discards: bool = False  # nothing of the old content is kept

    @cached_property
    def fact(self) -> Changed:
        after = None if self.data is None else digest_of(self.data)
        return Changed(self.old.path, self.old.digest, after)


async def look_to_change(ctx: Context, path: str, *, creating: bool = False) -> PathInfo:
    """Look at a path from the model, and fetch its content unless it is too large to change."""
    if mark := re.search(MARK, path):
        raise Refused(f"{mark[0]} stands for a secret, and cannot be part of a file's name.")
    return await ctx.sandbox.look(await locate(ctx, path, creating=creating), limit=MAX_FILE_BYTES)


def check_current(ctx: Context, entry: PathInfo, *, keeps_rest: bool = False) -> None:
    """Refuse what is not a file, is too large, or has changed since the model saw it.

    `keeps_rest` is for an edit, which leaves the rest of the file as it is. It may therefore follow
    a change that one of the session's own commands made.
    """
    name = display_path(ctx, entry.path)
    if entry.kind in ("folder", "other"):
        raise Refused(f"{name} is {'a folder' if entry.kind == 'folder' else 'no regular file'}.")
    if entry.kind == "missing":
        return
    if entry.data is None:
        raise Refused(f"{name} is over {MAX_FILE_BYTES >> 20} MB. Change it with bash.")
    is_own = keeps_rest and ctx.revised.get(entry.path) == entry.digest
    if ctx.seen.get(entry.path, entry.digest) != entry.digest and not is_own:
        raise _stale(name)


async def open_text(ctx: Context, entry: PathInfo, sought: str) -> Document:
    """Return the content of an existing text file, or refuse if it cannot be edited safely.

    Of a notebook it returns the cells, unless the `sought` text is a piece of the JSON itself.
    """
    check_current(ctx, entry, keeps_rest=True)
    if entry.data is None:
        raise await not_found(ctx, entry.path)
    if (document := document_of(entry.data)) is None:
        raise Refused(f"{display_path(ctx, entry.path)} is not a text file. Change it with bash.")
    # Some encodings, such as cp932, have two spellings of a character and write only one of them.
    if document.encode(document.raw) != entry.data:
        raise Refused(
            f"{display_path(ctx, entry.path)} cannot be written back as {document.encoding.name} "
            "without changing other bytes. Change it with bash."
        )
    if is_notebook(entry.path):
        with suppress(ValueError):  # `read` has shown it as JSON
            cells = await asyncio.to_thread(Cells.of, document)
            if '"' not in sought or sought in cells.text or sought not in document.text:
                return cells
    return document


def outputs_note(path: str) -> str:
    """Return what the model must know after a change to this file, if it is a notebook."""
    return " Nothing was run, so outputs are from before." if is_notebook(path) else ""


async def propose(
    ctx: Context,
    entries: Sequence[PathInfo],
    compute_changes: Callable[[], Awaitable[list[FileChange]]],
    *,
    reads: bool,
) -> Action:
    """Return the action that changes these files.

    `reads` says that the result or an error may reveal their content, so rules on reading apply
    too.
    """
    paths = tuple(entry.path for entry in entries)
    read = tuple(entry.path for entry in entries if reads and entry.kind == "file")
    unreadable = {path for path in paths if not ctx.readable(path)}
    try:
        changes = await compute_changes()
    except Refused as refusal:
        if unreadable.isdisjoint(read):
            raise
        # Even an error reveals something of a file, so it waits until the rules allow the read.
        return Action(partial(_refuse, refusal), reads=read, edits=paths)
    for change in changes:
        if len(change.data or b"") > MAX_FILE_BYTES:
            raise Refused(
                f"{display_path(ctx, change.old.path)} would be over {MAX_FILE_BYTES >> 20} MB."
            )
    _check_nothing_unseen_is_lost(ctx, changes)
    files = [[c.fact.path, c.fact.before, c.fact.after] for c in changes]
    return Action(
        partial(_apply, ctx, changes),
        reads=read,
        edits=paths,
        preview=lambda: "".join(_preview(ctx, change) for change in changes),
        intent={"files": files},
        contents={change.fact.path: change.data or b"" for change in changes},
    )


def intended_digests(intent: Json) -> set[str]:
    """Return the digests of the contents that a call with this recorded intent meant to write."""
    return {fact.after for fact in _intended(intent) if fact.after}


async def reconcile(ctx: Context, intent: Json) -> Outcome | None:
    """Tell from the files' digests how far an interrupted call got. See `Tool.reconcile`."""
    facts = _intended(intent)
    landed: list[Changed] = []
    waiting: list[Changed] = []
    for fact in facts:
        digest = (await ctx.sandbox.look(fact.path)).digest
        if digest not in (fact.before, fact.after):
            raise RedeaError(
                f"{display_path(ctx, fact.path)} is neither as it was before the call nor as "
                "the call would have left it. Read it to see where it stands."
            )
        if fact.before != fact.after:
            (landed if digest == fact.after else waiting).append(fact)
    if not landed:
        return None
    done = ", ".join(display_path(ctx, fact.path) for fact in landed)
    if not waiting:
        return Outcome(f"Changed {done}.", facts=tuple(landed))
    rest = ", ".join(display_path(ctx, fact.path) for fact in waiting)
    text = f"The call was cut short. Changed: {done}. Not changed, so still to do: {rest}."
    return Outcome(text, "error", tuple(landed))


def _intended(intent: Json) -> list[Changed]:
    return [Changed(*file) for file in intent.get("files", ())]


def _check_nothing_unseen_is_lost(ctx: Context, changes: list[FileChange]) -> None:
    for change in changes:
        if change.discards and change.old.size and change.old.path in ctx.unseen:
            raise Refused(
                f"Someone else has changed or created {display_path(ctx, change.old.path)}, and "
                "their work would be lost. Read it, then retry."
            )


async def _refuse(refusal: Refused) -> Outcome:
    raise refusal


async def _apply(ctx: Context, changes: list[FileChange]) -> Outcome:
    # Again, since the workspace is scanned for others' changes only just before a call starts.
    _check_nothing_unseen_is_lost(ctx, changes)
    done: list[FileChange] = []
    for change in changes:
        try:
            await _put(ctx, change.fact.path, change.data, change.fact.before)
        except FileError as error:
            name = display_path(ctx, change.fact.path)
            return await _undo(ctx, done, _stale(name) if isinstance(error, FileChanged) else error)
        done.append(change)
        if change.origin:
            await _copy_mode(ctx, change.origin.path, change.fact.path)
    lines = [change.report for change in changes if change.report]
    lines += await _problems(ctx, changes)
    facts = tuple(change.fact for change in changes)
    return Outcome("\n".join(lines), facts=facts, view=_view(ctx, changes))


def _view(ctx: Context, changes: list[FileChange]) -> Json | None:
    """Return the changes as a patch for clients to show, or None if it is large or unreadable."""
    size = sum(len(c.old.data or b"") + len(c.data or b"") for c in changes)
    if size > _MAX_DIFFED_BYTES or not all(ctx.readable(c.old.path) for c in changes):
        return None
    patch = "".join(_preview(ctx, change) for change in changes)
    if len(patch) > _MAX_DIFF_CHARACTERS:
        whole_lines = patch[: patch.rfind("\n", 0, _MAX_DIFF_CHARACTERS) + 1]
        return {"type": "diff", "patch": whole_lines, "cut": True}
    return {"type": "diff", "patch": patch}


async def _copy_mode(ctx: Context, source: str, target: str) -> None:
    # GNU and BusyBox spell this one way, BSD the other.
    script = 'chmod "$(stat -c %a "$SOURCE" 2>/dev/null || stat -f %Lp "$SOURCE")" "$TARGET"'
    await output_of(ctx.sandbox, script, ctx.workspace, SOURCE=source, TARGET=target)


async def _problems(ctx: Context, changes: list[FileChange]) -> list[str]:
    """Return the lines that report errors which the changes introduced."""

    def text(data: bytes | None) -> str | None:
        return document.text if data is not None and (document := document_of(data)) else None

    revisions = [
        Revision(c.old.path, text((c.origin or c.old).data), text(c.data)) for c in changes
    ]
    return await report(ctx, revisions, partial(display_path, ctx))


async def _put(ctx: Context, path: str, data: bytes | None, expect: str | None) -> None:
    if data is not None:
        await ctx.sandbox.write(path, data, expect=expect)
    elif expect is not None:
        await ctx.sandbox.remove(path, expect=expect)


async def _undo(ctx: Context, done: list[FileChange], cause: Exception) -> Outcome:
    """Put back the files that were already changed when `cause` stopped the call."""
    stuck = []
    for change in reversed(done):
        try:
            await _put(ctx, change.fact.path, change.old.data, change.fact.after)
        except FileError:
            stuck.append(change.fact)
    names = ", ".join(display_path(ctx, fact.path) for fact in stuck)
    state = f"Already changed, and could not be put back: {names}" if stuck else "Nothing changed."
    blocked = isinstance(cause, AccessDenied)
    return Outcome(f"{cause}\n{state}", "error", tuple(stuck), blocked=blocked)


def _stale(name: str) -> Refused:
    return Refused(f"{name} has changed since you last saw it. Read it again, then retry.")


def _preview(ctx: Context, change: FileChange) -> str:
    """Return a change as a redacted unified diff."""
    name = change.old.path.removeprefix(ctx.workspace.rstrip("/") + "/").lstrip("/")
    sides = [document_of(data or b"") for data in (change.old.data, change.data)]
    before, after = (_diff_lines(ctx, side) for side in sides)
    header = [
        "--- /dev/null" if change.old.data is None else f"--- a/{name}",
        "+++ /dev/null" if change.data is None else f"+++ b/{name}",
    ]
    return "\n".join([*header, *unified(before, after, 3), ""])


def _diff_lines(ctx: Context, document: Document | None) -> list[str]:
    text = ctx.redactor.text(document.text) if document else "(binary content)\n"
    lines = split_lines(text)
    if lines and not text.endswith("\n"):
        lines[-1] += "\n\\ No newline at end of file"
    return lines
