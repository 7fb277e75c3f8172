"""The `write` tool."""

from msgspec import Struct

from redea.sandbox.contract import PathInfo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Refused, Tool
from redea.tools.files.change import (
    Change,
    FileSecrets,
    check_current,
    look_to_change,
    propose,
    reconcile,
)
from redea.tools.files.paths import display_path
from redea.tools.files.text import Document, document_of, normalized, split_lines


class WriteArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    content: str


def overwrite(ctx: Context, entry: PathInfo, content: str) -> Change:
    check_current(ctx, entry)
    document = document_of(entry.data or b"") or Document()
    hidden = FileSecrets(ctx.redactor, document.text)
    content = hidden.restore(content)
    note = hidden.check(normalized(content))
    count = len(split_lines(content))
    verb = "Created" if entry.kind == "missing" else "Replaced all of"
    report = f"{verb} {display_path(ctx, entry.path)} ({count} line{'s' * (count != 1)}). {note}"
    return Change(entry, document.rewritten(content), report.strip())


async def plan(ctx: Context, arguments: WriteArguments) -> Action:
    if arguments.path.endswith("/"):
        raise Refused(f"{arguments.path} names a folder. Give the path of a file.")
    entry = await look_to_change(ctx, arguments.path)

    async def work_out() -> list[Change]:
        return [overwrite(ctx, entry, arguments.content)]

    return await propose(ctx, [entry], work_out, reads=False)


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
