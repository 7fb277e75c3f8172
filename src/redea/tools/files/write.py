"""The `write` tool, which creates a file or replaces all of its content."""

import re

from msgspec import Struct

from redea.sandbox.contract import PathInfo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Refused, Tool
from redea.tools.files.change import FileChange, check_current, look_to_change, propose, reconcile
from redea.tools.files.notebook import ANY_HEADER, is_notebook
from redea.tools.files.paths import display_path, look_alikes
from redea.tools.files.secrets import FileSecrets
from redea.tools.files.text import Document, document_of, normalized, split_lines


class WriteArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    content: str


async def plan(ctx: Context, arguments: WriteArguments) -> Action:
    if arguments.path.endswith("/"):
        raise Refused(f"{arguments.path} names a folder. Give the path of a file.")
    entry = await look_to_change(ctx, arguments.path, creating=True)

    async def compute_changes() -> list[FileChange]:
        return [await overwrite(ctx, entry, arguments.content)]

    return await propose(ctx, [entry], compute_changes, reads=False)


WRITE = Tool(
    ToolSpec("write", "Create or overwrite a file.", schema_of(WriteArguments)),
    WriteArguments,
    plan,
    effect="reconciled",
    reconcile=reconcile,
    kind="edit",
    title_from=("path",),
    confined=True,
)


async def overwrite(ctx: Context, entry: PathInfo, content: str) -> FileChange:
    """Return the change that gives a file this content, in the file's encoding and line endings."""
    check_current(ctx, entry)
    if is_notebook(entry.path) and re.match(ANY_HEADER, content):
        raise Refused("A whole notebook is written as JSON. To change cells, edit their text.")
    document = document_of(entry.data or b"") or Document()
    secrets = FileSecrets(ctx, document.text)
    content = secrets.restore(content)
    secrets.check(normalized(content))
    count = len(split_lines(content))
    verb = "Created" if entry.kind == "missing" else "Replaced all of"
    report = f"{verb} {display_path(ctx, entry.path)} ({count} line{'s' * (count != 1)})."
    if entry.kind == "missing" and (alike := await look_alikes(ctx, entry.path)):
        report += f" Its folder has another file whose name looks the same: {alike[0]!a}."
    return FileChange(entry, document.rewritten(content), report, discards=True)
