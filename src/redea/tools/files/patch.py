"""The `apply_patch` tool, which takes the patch format that OpenAI's models are trained on."""

import asyncio
import posixpath

from msgspec import Struct
from msgspec.structs import replace

from redea.sandbox.contract import PathInfo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Refused, Tool
from redea.tools.files.change import (
    MAX_FILE_BYTES,
    FileChange,
    check_current,
    look_to_change,
    open_text,
    outputs_note,
    propose,
    reconcile,
)
from redea.tools.files.nearest import nearest_text_hint
from redea.tools.files.patch_format import HunkNotFound, Section, parse, patched
from redea.tools.files.paths import display_path, locate, not_found
from redea.tools.files.secrets import FileSecrets
from redea.tools.files.text import document_of, normalized
from redea.tools.files.write import overwrite


class PatchArguments(Struct, frozen=True, forbid_unknown_fields=True):
    input: str


async def plan(ctx: Context, arguments: PatchArguments) -> Action:
    sections = parse(normalized(arguments.input))
    added = {section.path for section in sections if section.verb == "Add"}
    # To delete a file and add it again is how these models rewrite one.
    sections = [one for one in sections if not (one.verb == "Delete" and one.path in added)]
    entries = await _look(ctx, sections)

    async def compute_changes() -> list[FileChange]:
        changes = [change for one in sections for change in await _changes(ctx, one, entries)]
        # Removals come last, so that a crash on the way loses no content.
        return sorted(changes, key=lambda change: change.data is None)

    return await propose(ctx, list(entries.values()), compute_changes, reads=True)


PATCH = Tool(
    ToolSpec(
        "apply_patch",
        "Change files. `input` is:\n*** Begin Patch\n*** Update File: path\n@@ enclosing line\n"
        " context\n-old\n+new\n*** Add File: path\n+line\n*** Delete File: path\n*** End Patch",
        schema_of(PatchArguments),
    ),
    PatchArguments,
    plan,
    effect="reconciled",
    reconcile=reconcile,
    kind="edit",
    confined=True,
)


async def _look(ctx: Context, sections: list[Section]) -> dict[str, PathInfo]:
    """Look at every file that the patch names, and return them by the path as written."""
    entries: dict[str, PathInfo] = {}
    for section in sections:
        same = section.move_to in (None, section.path)
        for path in [section.path] if same else [section.path, section.move_to or ""]:
            creating = section.verb == "Add" or path != section.path
            entry = await look_to_change(ctx, path, creating=creating)
            if any(entry.path == other.path for other in entries.values()):
                raise Refused(f"The patch names {path} twice. Give all its hunks in one section.")
            entries[path] = entry
        if sum(len(entry.data or b"") for entry in entries.values()) > 2 * MAX_FILE_BYTES:
            raise Refused("The files of this patch are too large to change at once. Split it.")
    return entries


async def _changes(
    ctx: Context, section: Section, entries: dict[str, PathInfo]
) -> list[FileChange]:
    entry = entries[section.path]
    name = display_path(ctx, entry.path)
    if section.verb == "Add":
        content = "".join(f"{text}\n" for hunk in section.hunks for _, text in hunk.lines)
        return [await overwrite(ctx, entry, content)]
    check_current(ctx, entry, keeps_rest=section.verb == "Update")
    if entry.data is None:
        raise await not_found(ctx, entry.path)
    data = await _updated(ctx, entry, section) if section.hunks else entry.data
    target = entries[section.move_to or section.path]
    if section.verb == "Update" and target is entry:
        return [FileChange(entry, data, f"Updated {name}.{outputs_note(entry.path)}")]
    await _check_no_link(ctx, section.path, entry)
    if section.verb == "Delete":
        return [FileChange(entry, None, f"Deleted {name}.", discards=True)]
    if target.kind != "missing":
        raise Refused(f"{name} cannot move to {display_path(ctx, target.path)}, which exists.")
    report = f"Moved {name} to {display_path(ctx, target.path)}."
    return [FileChange(target, data, report, origin=entry), FileChange(entry, None, "")]


async def _updated(ctx: Context, entry: PathInfo, section: Section) -> bytes:
    """Return the file's bytes after a section's hunks."""
    sought = "\n".join(text for sign, text in section.hunks[0].lines if sign != "+")
    document, name = await open_text(ctx, entry, sought), display_path(ctx, entry.path)
    secrets = FileSecrets(ctx, document.text)
    hunks = [
        replace(
            hunk,
            anchors=list(map(secrets.restore, hunk.anchors)),
            lines=[(sign, secrets.restore(text)) for sign, text in hunk.lines],
        )
        for hunk in section.hunks
    ]
    try:
        data = await asyncio.to_thread(patched, document, hunks)
    except HunkNotFound as miss:
        hint = "Its text is earlier in the file. Hunks go in order and do not overlap."
        if not miss.earlier:
            hint = nearest_text_hint(
                ctx.redactor.text(document.text), ctx.redactor.text(miss.wanted)
            )
        raise Refused(f"Nothing changed: hunk {miss.number} does not fit {name}. {hint}") from None
    except Refused as refusal:
        raise Refused(f"Nothing changed. In {name}: {refusal}") from None
    if after := document_of(data):
        secrets.check(after.text)
    return data


async def _check_no_link(ctx: Context, path: str, entry: PathInfo) -> None:
    """Refuse a link, because the sandbox would follow it and remove the file that it points to."""
    folder, name = posixpath.split(await locate(ctx, path))
    if posixpath.join(await ctx.sandbox.resolve(folder), name) != entry.path:
        raise Refused(f"{path} is a link. Move or delete it with bash.")
