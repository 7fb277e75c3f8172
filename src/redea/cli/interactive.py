"""`redea` with no command, and `redea acp`."""

import math
import os
import sys

from redea.cli.command import (
    SETTING_FLAGS,
    WORKSPACE,
    Arguments,
    argument,
    chosen_session,
    command,
    find_session,
    say,
    text_of,
)
from redea.cli.running import refuse_late_flags
from redea.config.declarations import ATTENDED
from redea.config.options import Options, check_session_id, check_workspace
from redea.errors import UsageError
from redea.service.interactive import InteractiveClient
from redea.settings.layers import Layer


def _options(args: Arguments) -> Options:
    return Options(args.workspace, [Layer("the client", {ATTENDED.key: True}), *args.layers])


def require_terminal() -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError('This needs a terminal. In a script or a pipe, use: redea run "PROMPT".')
    if os.environ.get("TERM") == "dumb":
        raise UsageError('This terminal (TERM=dumb) cannot redraw. Use: redea run "PROMPT".')


@command(
    argument("prompt", nargs="*", metavar="PROMPT", help="the first message"),
    argument("-c", "--continue", dest="last", action="store_true", help="the last session here"),
    argument("-r", "--resume", nargs="?", const="", metavar="ID", help="this session, or pick one"),
    argument("--session", metavar="ID", help="name the session; if it exists, go on with it"),
    WORKSPACE,
    *SETTING_FLAGS,
)
async def terminal(args: Arguments) -> int:
    if args.last + (args.resume is not None) + (args.session is not None) > 1:
        raise UsageError("Give only one of -c, -r and --session.")
    require_terminal()
    from redea.terminal.app import run_local_terminal  # loads prompt_toolkit and rich

    workspace = check_workspace(args.workspace)
    name = None if args.session is None else check_session_id(args.session)
    async with InteractiveClient.connect(_options(args), linger=math.inf) as client:
        session = await find_session(client, args.resume) if args.resume else None
        if args.last:
            session = await chosen_session(client, None, last=True, folder=workspace)
        elif name:
            session = name if await client.head(name) else await client.new(name)
        if session:
            await refuse_late_flags(client, session, args, has_prompt=True)
        prompt = text_of(" ".join(args.prompt)).strip()
        session = await run_local_terminal(
            client, workspace, args.layers, session, prompt, pick=args.resume == ""
        )
    if session and sys.stdout.isatty():
        say(f"\nTo go on with this session: redea -r {session}")
    return 0


@command(*SETTING_FLAGS)
async def acp(args: Arguments) -> int:
    from redea.acp.agent import serve  # loads the protocol's SDK

    args.workspace = None  # the editor names one for each session
    async with InteractiveClient.connect() as client:
        await serve(client, _options(args))
    return 0
