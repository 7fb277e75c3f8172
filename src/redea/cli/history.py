"""The commands that work on what sessions have recorded: list, print, rewind and replay."""

import os
import sys
import time
from collections import Counter

import msgspec

from redea.cli.batches import BATCH, print_batch, refuse_beside_batch
from redea.cli.command import (
    JSON,
    SESSION,
    SESSION_OR_LAST,
    Arguments,
    argument,
    as_json,
    chosen_session,
    command,
    find_session,
    say,
    warn,
    workspace_paths,
)
from redea.cli.progress import paint
from redea.config.paths import local_user
from redea.errors import UsageError
from redea.service.local import LocalClient
from redea.text import count, one_line, safe, table
from redea.views.batches import STATUSES
from redea.views.model_input import INEXACT, readable
from redea.views.rewinds import (
    RewindRequest,
    conflict_remedy,
    describe_rewind,
    draw,
)
from redea.views.stats import Stats, cut_rows, stats_rows
from redea.views.transcript import Line, Transcript

_INCLUDE = argument(
    "--include",
    action="append",
    default=[],
    metavar="PATH",
    help="also this path's changes that may be someone else's; . is all",
)
_VERDICTS = {
    "differs": "differs from what was sent",
    "damaged": "cannot be rebuilt, because an earlier record is damaged",
    "erased": "held text that was erased later",
    "other encoder": "was made by another version of the encoder, and cannot be rebuilt",
}


@command(
    JSON,
    argument("-C", "--workspace", metavar="DIR", help="only those of this folder"),
    argument("--all", action="store_true", help="subagents too"),
    BATCH,
    argument(
        "--status",
        action="append",
        default=[],
        choices=[*STATUSES, "crashed"],
        metavar="STATUS",
        help="only those with this status, such as failed",
    ),
)
async def sessions(args: Arguments) -> int:
    workspace = os.path.realpath(args.workspace) if args.workspace else None
    async with LocalClient.connect() as client:
        if args.batch is not None:
            refuse_beside_batch(workspace, args.all)
            await print_batch(client, args.batch, args.status, json=args.json)
            return 0
        rows = await client.sessions(workspace, subagents=args.all)
    rows = [row for row in rows if not args.status or row.status in args.status]
    if args.json:
        print(as_json(rows))
    elif rows:
        cells = [
            [
                r.id,
                r.status + " (isolated)" * r.isolated,
                _when(r.updated)[:-3],  # without the seconds
                r.repo or r.workspace,
                one_line(r.prompt, 60),
            ]
            for r in rows
        ]
        say(table([["ID", "STATUS", "UPDATED", "WORKSPACE", "PROMPT"], *cells]))
    elif args.status:
        warn(f"No session is {' or '.join(args.status)}.")
    else:
        where = f" in {workspace}" if workspace else ""
        warn(f'No sessions{where} yet. Start one with: redea run "PROMPT"')
    return 0


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


@command(
    *SESSION_OR_LAST,
    JSON,
    argument("--full", action="store_true", help="do not fold tool output"),
    argument("--tree", action="store_true", help="list the branches that rewinds made"),
)
async def show(args: Arguments) -> int:
    transcript = Transcript(output_lines=None if args.full or args.json else 12)
    items = []
    async with LocalClient.connect() as client:
        session = await chosen_session(client, args.id, args.last)
        if args.tree:
            found = await client.branches(session)
            say(as_json(found) if args.json else draw(found))
            return 0
        for event in await client.events(session):
            lines = transcript.retold(event)
            if lines and args.json:
                text = "\n".join(map(str, lines))
                items.append({"seq": event.seq, "kind": event.kind, "text": text})
            elif lines:
                block = "\n".join(paint(line, sys.stdout) for line in lines)
                number = paint(Line("quiet", f"{event.seq:>4}"), sys.stdout)
                print(number, block.replace("\n", "\n     "))
    if args.json:
        print(as_json(items))
    return 0


@command(*SESSION_OR_LAST, JSON)
async def log(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        session = await chosen_session(client, args.id, args.last)
        async for event in client.all_events(session):
            if args.json:
                print(as_json(event))
                continue
            fields = msgspec.to_builtins(event)
            details = " ".join(
                f"{name}={one_line(value if isinstance(value, str) else as_json(value), 60)}"
                for name, value in fields.items()
                if value and name not in ("kind", "seq", "parent", "time")
            )
            say(f"{event.seq:>4} {_when(event.time)} {event.kind:<18} {one_line(details, 200)}")
    return 0


@command(*SESSION_OR_LAST, BATCH, JSON)
async def stats(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        if args.batch is not None:
            refuse_beside_batch(args.id, args.last)
            await print_batch(client, args.batch, [], json=args.json, totals=True)
            return 0
        found = await client.stats(await chosen_session(client, args.id, args.last))
    if args.json:
        print(as_json(found))
    else:
        say(_figures(found))
    return 0


def _figures(found: Stats) -> str:
    rows = [
        *stats_rows(found),
        *(["", f"{tokens:>9,} missed: {cause}"] for cause, tokens in found.cache_misses.items()),
        *cut_rows(found),
        ["Window", f"about {sum(found.context.values()):,} tokens"],
        *(["", f"{tokens:>9,} {source}"] for source, tokens in found.context.items()),
    ]
    return table(rows) + (f"\n\nWarning: {found.warning}" if found.warning else "")


@command(
    SESSION,
    argument("seq", nargs="?", type=int, metavar="SEQ", help="a reply; by default the latest"),
    JSON,
)
async def request(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        found = await client.request(await find_session(client, args.id), args.seq)
    if args.json:
        print(found.body)
    else:
        say(readable(found))
    if not found.exact:
        warn(INEXACT)
    return 0


@command(*SESSION_OR_LAST, JSON)
async def replay(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        session = await chosen_session(client, args.id, args.last)
        checks = await client.replay(session)
    verdicts = Counter(check.verdict for check in checks)
    if args.json:
        print(as_json(checks))
    else:
        for check in checks:
            if check.verdict != "matches":
                say(f"The request before event {check.seq} {_VERDICTS[check.verdict]}.")
        say(f"{verdicts['matches']:,} of {count(len(checks), 'request')} rebuilt exactly.")
    return 1 if verdicts["differs"] or verdicts["damaged"] else 0


@command(
    SESSION,
    argument("seq", type=int, metavar="SEQ", help="the event to go back to; `show` numbers them"),
    argument("-y", "--yes", action="store_true", help="do it; without this, only a preview"),
    argument("--conversation-only", action="store_true", help="leave the files as they are"),
    argument("--files-only", action="store_true", help="leave the conversation as it is"),
    argument("--git", action="store_true", help="also HEAD, the refs, the stash and the index"),
    argument("--keep", action="append", default=[], metavar="PATH", help="leave this path alone"),
    _INCLUDE,
    argument("--restore-uncertain", action="store_true", help="also files that may not be ours"),
    JSON,
)
async def rewind(args: Arguments) -> int:
    if args.conversation_only and args.files_only:
        raise UsageError("Give --conversation-only or --files-only, not both.")
    async with LocalClient.connect() as client:
        session = await find_session(client, args.id)
        root = (await client.status(session)).workspace
        request = RewindRequest(
            args.seq,
            local_user(),
            conversation=not args.files_only,
            files=not args.conversation_only,
            keep=workspace_paths(root, args.keep),
            restore_uncertain=args.restore_uncertain,
            include=workspace_paths(root, args.include),
            git=args.git,
        )
        found = await client.rewind(session, request, preview=not args.yes)
    if args.json:
        print(as_json(found))
        return int(bool(found.conflicts))
    say(describe_rewind(found, conversation=request.conversation, done=args.yes))
    if found.git_stays:
        say("Add --git to put HEAD, the refs, the stash and the index back too.")
    if found.left:
        say("Take back a file that stays with --include PATH, or all of them with --include .")
    if found.conflicts:
        say(conflict_remedy(found))
    elif args.yes:
        flags = "--yes --git" if found.git_changes else "--yes"
        say(f"To undo this: redea rewind {session} {found.undo_to} {flags}")
    else:
        say("This is a preview. Add --yes to do it.")
    return int(bool(found.conflicts))


@command(
    *SESSION_OR_LAST, _INCLUDE, argument("--raw", action="store_true", help="do not redact secrets")
)
async def diff(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        session = await chosen_session(client, args.id, args.last)
        include = workspace_paths((await client.status(session)).workspace, args.include)
        patch = await client.diff(session, redacted=not args.raw, include=include)
    warn(*patch.warnings)
    if sys.stdout.isatty():
        print(safe(patch.data.decode(errors="backslashreplace")), end="")
        return 0
    sys.stdout.buffer.write(patch.data)
    return 1 if patch.is_redacted else 0
