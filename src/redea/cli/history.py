"""The commands that go back in time, or compare with it."""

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
    opened,
    say,
    warn,
)
from redea.engine import forking
from redea.engine.changes import patch_of
from redea.engine.folding import load
from redea.engine.opening import check_id
from redea.engine.rewinding import REMEDY, Wish, rewind_unowned
from redea.engine.world import Unobserved, local_user
from redea.errors import UsageError
from redea.text import safe
from redea.views.rewinds import describe_rewind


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
    async with opened() as services:
        session = await find_session(services.store, args.id)
        folded = await load(services.store, session)
        root = folded.state.workspace
        keep = [os.path.relpath(os.path.join(root, path), root) for path in args.keep]
        what = not args.files_only, not args.conversation_only
        wish = Wish(args.seq, local_user(), *what, keep, args.restore_uncertain)
        found = await rewind_unowned(services, session, wish, Unobserved(), preview=not args.yes)
    if args.json:
        print(as_json(found))
        return int(bool(found.conflicts))
    say(describe_rewind(found, conversation=wish.conversation, done=args.yes))
    if found.conflicts:
        say(REMEDY)
    elif args.yes:
        say(f"To undo this: redea rewind {session} {folded.ledger.seq} --yes")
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
    async with opened() as services:
        source = await find_session(services.store, args.id)
        name = services.new_id() if args.session is None else check_id(args.session)
        warn(*await forking.fork(services, source, args.seq, name, args.workspace))
    print(name)
    return 0


@command(*SESSION_OR_LAST, argument("--raw", action="store_true", help="do not redact secrets"))
async def diff(args: Arguments) -> int:
    async with opened() as services:
        session = await chosen_session(services.store, args.id, args.last)
        data, warnings = await patch_of(services, session, redacted=not args.raw)
    warn(*warnings)
    if sys.stdout.isatty():
        print(safe(data.decode(errors="backslashreplace")), end="")
    else:
        sys.stdout.buffer.write(data)
    return 0
