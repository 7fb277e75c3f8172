"""The `apply_patch` tool."""

import posixpath

from msgspec import Struct
from msgspec.structs import replace

from redea.sandbox.contract import PathInfo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Refused, Tool
from redea.tools.files.change import (
    LARGEST,
    Change,
    check_current,
    look_to_change,
    open_text,
    propose,
    reconcile,
)
from redea.tools.files.hidden import Hidden
from redea.tools.files.hunks import Miss, patched
from redea.tools.files.patch_format import Section, parse
from redea.tools.files.paths import absolute, missing, short
from redea.tools.files.text import decode, plain
from redea.tools.files.write import overwrite


class PatchArguments(Struct, frozen=True, forbid_unknown_fields=True):
    input: str


async def plan(ctx: Context, arguments: PatchArguments) -> Action:
    sections = parse(plain(arguments.input))
    added = {section.path for section in sections if section.verb == "Add"}
    # To delete a file and add it again is how these models rewrite one.
    sections = [one for one in sections if not (one.verb == "Delete" and one.path in added)]
    entries = await _look(ctx, sections)

    async def work_out() -> list[Change]:
        changes = [change for one in sections for change in await _changes(ctx, one, entries)]
        # Removals come last, so that a crash on the way loses no content.
        return sorted(changes, key=lambda change: change.data is None)

    return await propose(ctx, list(entries.values()), work_out, reads=True)


async def _look(ctx: Context, sections: list[Section]) -> dict[str, PathInfo]:
    entries: dict[str, PathInfo] = {}
    for section in sections:
        same = section.move_to in (None, section.path)
        for path in [section.path] if same else [section.path, section.move_to or ""]:
            entry = await look_to_change(ctx, path)
            if any(entry.path == other.path for other in entries.values()):
                raise Refused(f"The patch names {path} twice. Give all its hunks in one section.")
            entries[path] = entry
        if sum(len(entry.data or b"") for entry in entries.values()) > 2 * LARGEST:
            raise Refused("The files of this patch are too large to change at once. Split it.")
    return entries


async def _changes(ctx: Context, section: Section, entries: dict[str, PathInfo]) -> list[Change]:
    entry = entries[section.path]
    name = short(ctx, entry.path)
    if section.verb == "Add":
        content = "".join(f"{text}\n" for hunk in section.hunks for _, text in hunk.lines)
        return [overwrite(ctx, entry, content)]
    check_current(ctx, entry)
    if entry.data is None:
        raise await missing(ctx, entry.path)
    data, note = await _updated(ctx, entry, section) if section.hunks else (entry.data, "")
    target = entries[section.move_to or section.path]
    if section.verb == "Update" and target is entry:
        return [Change(entry, data, f"Updated {name}. {note}".strip())]
    await _check_no_link(ctx, section.path, entry)
    if section.verb == "Delete":
        return [Change(entry, None, f"Deleted {name}.")]
    if target.kind != "missing":
        raise Refused(f"{name} cannot move to {short(ctx, target.path)}, which exists.")
    report = f"Moved {name} to {short(ctx, target.path)}. {note}".strip()
    return [Change(target, data, report, origin=entry), Change(entry, None, "")]


async def _updated(ctx: Context, entry: PathInfo, section: Section) -> tuple[bytes, str]:
    document, name = await open_text(ctx, entry), short(ctx, entry.path)
    hidden = Hidden(ctx.redactor, document.text)
    hunks = [
        replace(
            hunk,
            anchors=list(map(hidden.restore, hunk.anchors)),
            lines=[(sign, hidden.restore(text)) for sign, text in hunk.lines],
        )
        for hunk in section.hunks
    ]
    try:
        data = patched(document, hunks)
    except Miss as miss:
        from redea.tools.files.nearest import nearest

        hint = "Its text is earlier in the file. Hunks go in order and do not overlap."
        if not miss.earlier:
            hint = nearest(ctx.redactor.text(document.text), ctx.redactor.text(miss.wanted))
        raise Refused(f"Nothing changed: hunk {miss.number} does not fit {name}. {hint}") from None
    except Refused as refusal:
        raise Refused(f"Nothing changed. In {name}: {refusal}") from None
    return data, hidden.check(after.text) if (after := decode(data)) else ""


async def _check_no_link(ctx: Context, path: str, entry: PathInfo) -> None:
    """The sandbox follows links, so it would remove the file that one points to."""
    folder, name = posixpath.split(absolute(ctx, path))
    if posixpath.join(await ctx.sandbox.resolve(folder), name) != entry.path:
        raise Refused(f"{path} is a link. Move or delete it with bash.")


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
