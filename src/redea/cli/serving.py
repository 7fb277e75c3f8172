"""`serve`, `token` and `attach`."""

import contextlib
import os
import re
import time

from redea.cli.command import (
    JSON,
    SETTING_FLAGS,
    WORKSPACE,
    Arguments,
    argument,
    as_json,
    command,
    find_session,
    remark,
    say,
    text_of,
)
from redea.cli.interactive import require_terminal
from redea.config.options import check_session_id, check_workspace
from redea.errors import UsageError
from redea.server.remote import RemoteClient
from redea.server.tokens import DAY, TokenStore
from redea.service.local import LocalClient
from redea.text import table

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": DAY}
_PUBLIC_URL = r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?(/[\w./~-]*)?"


def _seconds(flag: str, given: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", given)
    if not (found and 0 < (seconds := float(found[1]) * _UNITS[found[2]]) <= 3650 * DAY):
        raise UsageError(f"{flag} takes a time such as 90s, 30m, 12h or 7d, not `{given[:40]}`.")
    return seconds


@command(
    argument("--host", default="127.0.0.1", help="the address to listen on; by default loopback"),
    argument("--port", type=int, default=8420, metavar="N", help="by default 8420; 0 picks one"),
    argument("--public-url", metavar="URL", help="how clients reach it, as through a proxy"),
    argument("--tls-cert", metavar="FILE", help="a PEM certificate chain"),
    argument("--tls-key", metavar="FILE", help="its private key"),
    argument("--idle", default="2m", metavar="TIME", help="until a sandbox is released (2m)"),
    argument("--rate", type=float, default=200, metavar="N", help="requests a second per token"),
    WORKSPACE,
    *SETTING_FLAGS,
)
async def serve(args: Arguments) -> int:
    if not 0 <= args.port <= 65535:
        raise UsageError("--port takes a number from 0 to 65535.")
    if not 1 <= args.rate <= 1e6:
        raise UsageError("--rate takes a number from 1 to 1,000,000.")
    if args.public_url and not re.fullmatch(_PUBLIC_URL, args.public_url):
        raise UsageError("--public-url takes an address such as https://agent.example.org.")
    if args.tls_key and not args.tls_cert:
        raise UsageError("--tls-key needs --tls-cert.")
    from redea.server import listening  # loads uvicorn and starlette

    idle = _seconds("--idle", args.idle)
    how = listening.Listening(
        args.host, args.port, args.public_url, args.tls_cert, args.tls_key, idle, args.rate
    )
    await listening.serve(check_workspace(args.workspace), args.layers, how, remark)
    return 0


@command(
    argument("--role", choices=["driver", "spectator"], help="make a token with this role"),
    argument("--name", metavar="NAME", help="the actor that its commands are recorded under"),
    argument("--session", metavar="ID", help="for this session alone"),
    argument("--expires", default="30d", metavar="TIME", help="such as 12h; by default 30d"),
    argument("--list", action="store_true", help="list the tokens that are in force"),
    argument("--revoke", metavar="ID", help="revoke the tokens with this id or name"),
    JSON,
)
async def token(args: Arguments) -> int:
    if bool(args.role) + args.list + (args.revoke is not None) != 1:
        raise UsageError("Give one of --role driver, --role spectator, --list and --revoke ID.")
    async with LocalClient.connect() as client:
        session = args.session if args.session is None else check_session_id(args.session)
        with contextlib.suppress(UsageError):  # it may be for a session that is yet to begin
            session = session and await find_session(client, session)
        with contextlib.closing(TokenStore(client.services.paths.data)) as tokens:
            if args.role:
                name = args.name and text_of(args.name)
                seconds = _seconds("--expires", args.expires)
                secret, made = tokens.issue(args.role, name, session, seconds)
                print(as_json({"secret": secret, "token": made}) if args.json else secret)
            elif args.list:
                say(as_json(tokens.in_force()) if args.json else _listed(tokens))
            else:
                _revoke(tokens, args.revoke)
    return 0


def _listed(tokens: TokenStore) -> str:
    rows = [["ID", "NAME", "ROLE", "SESSION", "EXPIRES"]]
    for found in tokens.in_force():
        expires = time.strftime("%Y-%m-%d %H:%M", time.localtime(found.expires))
        rows.append([found.id, found.name, found.role, found.session or "all", expires])
    return table(rows)


def _revoke(tokens: TokenStore, given: str) -> None:
    secret = tokens.find(given)
    found = [each for each in tokens.in_force() if given in (each.id, each.name) or each == secret]
    if not found:
        raise UsageError("No token in force has that id or name. `redea token --list` shows them.")
    for each in found:
        tokens.revoke(each)
        say(f"Revoked {each.id} ({each.name}), and any links that it shared.")


@command(
    argument(
        "url", metavar="URL", help="a sign-in or shared link; or the address, with REDEA_TOKEN"
    ),
    argument("-r", "--resume", nargs="?", const="", metavar="ID", help="this session, or pick one"),
    argument("--session", dest="resume", metavar="ID", help="the same as -r ID"),
)
async def attach(args: Arguments) -> int:
    from redea.terminal.app import run_terminal  # loads prompt_toolkit and rich

    async with contextlib.aclosing(RemoteClient(args.url, os.environ)) as client:
        may_start = await client.connect()
        require_terminal()
        session = args.resume or client.session
        pick = args.resume == "" or not (session or may_start)
        session = await run_terminal(client, session and check_session_id(session), pick=pick)
    if session:
        say(f"\nSession {session} goes on at the server. Add `-r {session}` to return to it.")
    return 0
