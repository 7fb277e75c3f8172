"""`merge`, `open` and `shell`, the commands for a session with its own copy of the files."""

import asyncio
import os
import shlex
import signal
import sys
from collections.abc import Sequence

from redea.cli.command import (
    JSON,
    PROGRAM,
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
from redea.cli.running import start_and_follow
from redea.config.paths import local_user
from redea.errors import RedeaError, UsageError
from redea.sandbox.environment import ACROSS_MOUNTS
from redea.service.client import envelope
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session.commands import Prompt
from redea.views.merges import MergeReport, MergeRequest, describe_merge, request_to_resolve
from redea.workspace.copies.mounting import in_namespace

_ANYWAY = argument(
    "-y", "--yes", action="store_true", help="even if it has files that run by themselves"
)


@command(
    *SESSION_OR_LAST,
    argument("--branch", metavar="NAME", help="make this branch instead, and touch no file"),
    argument("--resolve", action="store_true", help="have the agent resolve the conflicts"),
    argument(
        "--include",
        action="append",
        default=[],
        metavar="PATH",
        help="take the copy's version of a path that would stay behind; . is all",
    ),
    argument("--dry-run", action="store_true", help="only say what it would do"),
    argument("-y", "--yes", action="store_true", help="do not ask first, as it does on a terminal"),
    JSON,
)
async def merge(args: Arguments) -> int:
    if args.branch is not None and (args.resolve or args.include or not args.branch):
        raise UsageError("--branch takes a name, and no --resolve or --include.")
    async with LocalClient.connect() as client:
        session = await chosen_session(client, args.id, args.last)
        root = (await client.status(session)).workspace
        include = tuple(workspace_paths(root, args.include))
        request = MergeRequest(local_user(), args.branch or "", args.resolve, include)
        asks = sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()
        if args.dry_run or (asks and not (args.yes or args.json or args.branch)):
            found = await client.merge(session, request, preview=True)
            say(as_json(found) if args.json else describe_merge(found, done=False))
            if args.dry_run:
                return int(not found.is_complete)
            if not (found.is_empty or _is_confirmed()):
                return 1
        return await merge_and_report(client, session, request, json=args.json)


def _is_confirmed() -> bool:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the loop's own would not end `input`
    try:
        return input("Merge? [Y/n] ").strip().lower() in ("", "y", "yes")
    except EOFError:
        return False


async def merge_and_report(
    client: LocalClient, session: str, request: MergeRequest, *, json: bool = False
) -> int:
    """Merge, have the agent resolve the conflicts that go back to it, and return the status."""
    report = await client.merge(session, request, preview=False)
    if report.returned:
        warn(describe_merge(report, done=True))
        prompt = Prompt(request_to_resolve(report.returned), **envelope())
        if status := await start_and_follow(client, session, Start(prompt), json=json):
            warn(f"Once it has resolved them: redea merge {session}")
            return status
        again = MergeRequest(request.actor, include=request.include)
        report.returned = []
        report = report.followed_by(await client.merge(session, again, preview=False))
    if json:
        say(as_json(report))
    else:
        say("\n".join([describe_merge(report, done=True), *_next_steps(session, report)]))
    return int(not report.is_complete)


def _next_steps(session: str, report: MergeReport) -> list[str]:
    steps = []
    if report.left:
        steps.append(f"To take the copy's version of one: redea merge {session} --include PATH")
    if report.undo and (report.changes or report.commits):
        name, seq = report.undo
        flags = " --files-only" * (name != session)  # an attempt's parent keeps its messages
        flags += " --git" * bool(report.commits)
        if report.conflicts and name == session:
            steps.append("To have the agent resolve texts, undo this and merge with --resolve.")
        steps.append(f"To undo this: redea rewind {name} {seq} --yes{flags}")
    return steps


@command(SESSION, _ANYWAY)
async def open_(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        session = await find_session(client, args.id)
        await _refuse_auto_run(client, session, is_accepted=args.yes)
        print(await client.copy_folder(session))
    return 0


@command(SESSION, PROGRAM, _ANYWAY)
async def shell(args: Arguments) -> int:
    words: Sequence[str] = args.program or [os.environ.get("SHELL") or "/bin/sh"]
    async with LocalClient.connect() as client:
        session = await find_session(client, args.id)
        await _refuse_auto_run(client, session, is_accepted=args.yes)
        async with client.entered_copy(session) as files:
            if not args.program:
                warn(f"{files.path} is now the copy of session {session}, until you exit.")
            environ = os.environ | {"REDEA_COPY": session, "PWD": files.path, **ACROSS_MOUNTS}
            line = in_namespace(files.namespace, files.path, words)
            process = await asyncio.create_subprocess_exec(*line, env=environ)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is meant for the command
            status = await process.wait()
    return status if status >= 0 else 128 - status


async def _refuse_auto_run(client: LocalClient, session: str, *, is_accepted: bool) -> None:
    """Raise if the copy has unapproved changes to files that an editor or git may run."""
    if (paths := await client.auto_run_changes(session)) and not is_accepted:
        raise RedeaError(
            f"The copy has changes to files that run by themselves: {shlex.join(paths[:20])}. "
            f"Read them with `redea diff {session}`, and then add --yes."
        )
