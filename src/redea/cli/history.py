"""`rewind`, `fork` and `diff`: go back to an earlier event, or compare with the start."""

import os
import sys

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
)
from redea.config.paths import local_user
from redea.errors import UsageError
from redea.service.local import LocalClient
from redea.text import safe
from redea.views.rewinds import CONFLICT_REMEDY, RewindRequest, describe_rewind


@command(
    SESSION,
    argument("seq", type=int, metavar="SEQ", help="the event to go back to; `show` numbers them"),
    argument("-y", "--yes", action="store_true", help="do it; without this, only a preview"),
    argument("--conversation-only", action="store_true", help="leave the files as they are"),
    argument("--files-only", action="store_true", help="leave the conversation as it is"),
    argument("--keep", action="append", default=[], metavar="PATH", help="leave this path alone"),
    argument("--restore-uncertain", action="store_true", help="also files that may not be ours"),
    JSON,
)
async def rewind(args: Arguments) -> int:
    if args.conversation_only and args.files_only:
        raise UsageError("Give --conversation-only or --files-only, not both.")
    async with LocalClient.connect() as client:
        session = await find_session(client, args.id)
        before = await client.status(session)
        root = before.workspace
        request = RewindRequest(
            args.seq,
            local_user(),
            conversation=not args.files_only,
            files=not args.conversation_only,
            keep=[os.path.relpath(os.path.join(root, path), root) for path in args.keep],
            restore_uncertain=args.restore_uncertain,
        )
        found = await client.rewind(session, request, preview=not args.yes)
    if args.json:
        print(as_json(found))
        return int(bool(found.conflicts))
    say(describe_rewind(found, conversation=request.conversation, done=args.yes))
    if found.conflicts:
        say(CONFLICT_REMEDY)
    elif args.yes:
        say(f"To undo this: redea rewind {session} {before.seq} --yes")
    else:
        say("This is a preview. Add --yes to do it.")
    return int(bool(found.conflicts))


@command(
    SESSION,
    argument("seq", type=int, nargs="?", metavar="SEQ", help="by default, the latest event"),
    argument("--session", metavar="NEW", help="name the new session"),
    argument("-C", "--workspace", metavar="DIR", help="a new folder for the files as they were"),
)
async def fork(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        source = await find_session(client, args.id)
        forked = await client.fork(source, args.seq, args.session, args.workspace)
    warn(*forked.warnings)
    print(forked.id)
    return 0


@command(*SESSION_OR_LAST, argument("--raw", action="store_true", help="do not redact secrets"))
async def diff(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        session = await chosen_session(client, args.id, args.last)
        data, warnings = await client.diff(session, redacted=not args.raw)
    warn(*warnings)
    if sys.stdout.isatty():
        print(safe(data.decode(errors="backslashreplace")), end="")
    else:
        sys.stdout.buffer.write(data)
    return 0
