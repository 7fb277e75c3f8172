"""`export`, `import`, `purge` and `gc`: move sessions, erase from them, and free space."""

import os
import sys
from getpass import getpass
from typing import get_args

from redea.cli.command import (
    JSON,
    SESSION_OR_LAST,
    Arguments,
    argument,
    as_json,
    chosen_session,
    command,
    find_session,
    say,
    text_of,
    warn,
)
from redea.config.declarations import QUOTA
from redea.config.loading import configure
from redea.errors import RedeaError, UsageError
from redea.files import decode
from redea.maintenance import collecting, exporting, held_repositories, importing, purging
from redea.maintenance.secret import MAX_SECRET_LENGTH
from redea.service.local import LocalClient
from redea.text import count


@command(
    *SESSION_OR_LAST,
    argument("-o", "--output", metavar="FILE", help="by default, standard output"),
    argument("--format", choices=get_args(exporting.Format), help="by default, as FILE's suffix"),
    argument("--no-files", action="store_true", help="leave recorded files out of the archive"),
    argument("--secrets", action="store_true", help="keep secrets and ignored files in it"),
)
async def export(args: Arguments) -> int:
    contents = exporting.Contents(files=not args.no_files, secrets=args.secrets)
    form = args.format or exporting.format_of(args.output or "")
    if args.secrets and form != "archive":
        raise UsageError("--secrets is for an archive. A transcript is always redacted.")
    async with LocalClient.connect() as client:
        services, session = client.services, await chosen_session(client, args.id, args.last)
        if args.output not in (None, "-"):
            warn(*await exporting.export_file(services, session, args.output, form, contents))
        elif form == "archive" and sys.stdout.isatty():
            raise UsageError("An archive is binary. Name a file with -o, or use --format markdown.")
        else:
            try:
                warn(*await exporting.export(services, session, sys.stdout.buffer, form, contents))
                sys.stdout.flush()
            except BrokenPipeError:
                raise
            except OSError as error:
                raise RedeaError(f"Cannot write the export: {error.strerror}.") from None
    return 0


@command(
    argument("file", metavar="FILE", help="an archive from `redea export`"),
    argument("--session", metavar="NEW", help="name the session"),
    argument("-C", "--workspace", metavar="DIR", help="its folder; a new one gets its files"),
)
async def import_(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        imported = await importing.import_archive(
            client.services, args.file, args.session, args.workspace
        )
    warn(*imported.notes)
    print(imported.session)
    return 0


@command(
    argument("id", nargs="?", metavar="ID", help="the session; with --secret, all by default"),
    argument("--secret", metavar="TEXT", help="erase only this text; - reads standard input"),
    argument("-y", "--yes", action="store_true", help="erase the session; without this, a preview"),
)
async def purge(args: Arguments) -> int:
    if args.id is None and args.secret is None:
        raise UsageError("Name a session to erase, or a text with --secret.")
    async with LocalClient.connect() as client:
        # A purge that was cut short can be finished, though its session may not be found any more.
        is_unfinished = args.id in purging.UnfinishedPurges(client.services.paths).all()
        session = args.id
        if session is not None and not (is_unfinished and args.yes and args.secret is None):
            session = await find_session(client, session)
        if args.secret is not None:
            return _report_erasure(
                await purging.purge_secret(client.services, _secret(args.secret), session)
            )
        assert session is not None
        deleted = [] if args.yes else await held_repositories.deleted_by(client.services, session)
        if not (args.yes or is_unfinished) and (await client.status(session)).isolated:
            say("It has its own copy of the files. Any work there that is not merged goes with it.")
        act = purging.purge_session if args.yes else purging.preview_purge
        subagents = len(await act(client.services, session)) - 1
    children = f" and its {count(subagents, 'subagent')}" if subagents > 0 else ""
    what = f"session {session}{children}"
    for folder in deleted:
        say(
            f"It holds the last copy of the deleted repository {folder}. A rewind brings that back."
        )
    say(f"Erased {what}." if args.yes else f"This erases {what} for good. Add --yes to do it.")
    return 0


def _secret(given: str) -> str:
    if given != "-":
        return text_of(given)
    if sys.stdin.isatty():
        return getpass("The secret: ")
    return decode(sys.stdin.buffer.read(8 * MAX_SECRET_LENGTH))


def _report_erasure(erasure: purging.PurgeReport) -> int:
    lines = [f"Erased it from {count(n, 'event')} of {x}." for x, n in erasure.sessions.items()]
    if erasure.blobs:
        lines.append(f"Removed {count(erasure.blobs, 'blob')} that held it.")
    if erasure.spools:
        lines.append(f"Erased it from {count(erasure.spools, 'spool')}.")
    lines += [f"Removed {path}." for path in erasure.folders]
    advice = (
        "Revoke it all the same, since a provider may have seen it. Your own files were not "
        "touched, and one that still holds it will be recorded again."
    )
    say("\n".join([*lines, advice]) if lines else "The text was not found.")
    warn(*[f"It is still in {x}. Purge it again with no ID and no run." for x in erasure.left])
    return int(bool(erasure.left))


@command(
    argument("--quota", metavar="SIZE", help="such as 5GB; by default, `storage.quota`"),
    argument("--dry-run", action="store_true", help="only say what would go"),
    argument("--delete-sessions", action="store_true", help="whole ones too, to meet the quota"),
    argument("--accept-damage", action="store_true", help="give up what cannot be read"),
    JSON,
)
async def gc(args: Arguments) -> int:
    if args.accept_damage and args.dry_run:
        raise UsageError("--accept-damage has no dry run. `redea doctor` lists what is damaged.")
    async with LocalClient.connect() as client:
        settings = configure(
            client.services.paths, client.services.environ, os.getcwd(), {}, args.layers
        ).settings
        size = settings[QUOTA] if args.quota is None else args.quota
        quota = None if size is None else collecting.parse_size(size)
        if args.delete_sessions and quota is None:
            raise UsageError("--delete-sessions needs a quota. Give one with --quota.")
        report = await collecting.collect(
            client.services,
            quota,
            dry=args.dry_run,
            sessions=args.delete_sessions,
            accepting_damage=args.accept_damage,
        )
    say(as_json(report) if args.json else _describe(report, args.dry_run))
    warn(*report.notes)
    if quota is not None and report.after > quota:
        rest = (
            "" if args.delete_sessions else "conversations, which --delete-sessions removes, and "
        )
        warn(f"That is over the quota of {_size(quota)}. The rest is {rest}unfinished work.")
    return 0


def _describe(report: collecting.GcReport, dry: bool) -> str:
    blobs = f"{count(report.blobs, 'unused blob')} ({_size(report.blob_bytes)})"
    gone = [blobs] if report.blobs else []
    gone += [count(report.spools, "stale spool")] if report.spools else []
    gone += [f"{path} ({_size(n)})" for path, n in report.folders.items()]
    gone += [f"the file records of {x} ({_size(n)})" for x, n in report.file_records.items()]
    gone += [f"the whole session {x} ({_size(n)})" for x, n in report.sessions.items()]
    lines = [f"{'Would remove' if dry else 'Removed'} {item}." for item in gone]
    total = f"The store {'would hold about' if dry else 'holds'} {_size(report.after)}."
    kept = [
        f"Kept the copy of {x}, whose work was not merged. `redea diff {x}` shows it, and purging "
        "its top session removes it."
        for x in report.unmerged
    ]
    return "\n".join([*(lines or ["There is nothing to remove."]), *kept, total])


def _size(size: int) -> str:
    unit = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**unit:.4g} {('bytes', 'KB', 'MB', 'GB', 'TB')[unit]}"
