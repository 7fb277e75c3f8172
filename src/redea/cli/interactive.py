"""`redea` with no command, and `redea acp`."""

import math
import os
import sys

from redea.cli.command import (
    SETTING_FLAGS,
    WORKSPACE,
    Arguments,
    argument,
    command,
    find_session,
    opened,
    say,
    text_of,
)
from redea.config.declarations import ATTENDED
from redea.engine.host import Host
from redea.engine.opening import Options, check_id, workspace_of
from redea.errors import UsageError
from redea.session.state import State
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
    from redea.terminal.app import run_terminal
    from redea.terminal.history import FileHistory
    from redea.terminal.local import LocalLink
    from redea.terminal.screen import Screen
    from redea.terminal.welcome import ask_for_trust, explain_model

    options = _options(args)
    workspace = workspace_of(State(), options)
    name = None if args.session is None else check_id(args.session)
    async with opened() as services:
        session = await find_session(services.store, args.resume) if args.resume else None
        if name and await services.store.head(name):
            session, name = name, None
        host = Host(services, options, linger=math.inf)
        link = LocalLink(host, name)
        if args.last and not (session := next((row.id for row in await link.sessions()), None)):
            raise UsageError(f"No session has worked in {workspace}. `redea sessions` lists all.")

        async def welcome(screen: Screen) -> None:
            standing = await link.standing(session) if session else None
            here = standing.workspace if standing else workspace
            if not (standing and standing.afar):
                await ask_for_trust(services, here, options.layers, screen)
            if not session:
                explain_model(services, here, options.layers, screen)

        try:
            session = await run_terminal(
                link,
                session,
                text_of(" ".join(args.prompt)).strip(),
                pick=args.resume == "",
                history=FileHistory(services.paths.project(workspace) / "history", host.redact),
                welcome=welcome,
            )
        finally:
            await host.close()
    if session and sys.stdout.isatty():
        say(f"\nTo go on with this session: redea -r {session}")
    return 0


@command(*SETTING_FLAGS)
async def acp(args: Arguments) -> int:
    from redea.acp.agent import serve

    args.workspace = None  # the editor names one for each session
    async with opened() as services:
        await serve(services, _options(args))
    return 0
