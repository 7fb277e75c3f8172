"""`redea fork`, which with `--attempts` also runs the fork."""

from redea.cli.command import (
    SESSION,
    SETTING_FLAGS,
    Arguments,
    argument,
    command,
    find_session,
    text_of,
    warn,
)
from redea.cli.merging import merge_and_report
from redea.cli.running import start_and_follow
from redea.config.declarations import ISOLATE
from redea.config.loading import from_layers
from redea.config.paths import local_user
from redea.errors import UsageError
from redea.service.client import envelope
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session.commands import Prompt
from redea.session.settings import ATTEMPT_COUNT
from redea.views.merges import MergeRequest


@command(
    SESSION,
    argument("seq", type=int, nargs="?", metavar="SEQ", help="by default, the latest event"),
    argument("prompt", nargs="?", metavar="PROMPT", help="with --attempts, a message for them"),
    argument("--session", metavar="NEW", help="name the new session"),
    argument("-C", "--workspace", metavar="DIR", help="a new folder for the files as they were"),
    *SETTING_FLAGS,
)
async def fork(args: Arguments) -> int:
    given = from_layers(*args.layers)
    runs = given[ATTEMPT_COUNT] > 1
    # Only a setting's own flag is stored under the setting's key. `--set` is not.
    flags = [key for key in given.values if vars(args).get(key) and key != ISOLATE.key]
    if not runs and (args.prompt or flags):
        raise UsageError(
            "A fork runs only with --attempts. Give a prompt or a setting to `redea resume`."
        )
    async with LocalClient.connect() as client:
        source = await find_session(client, args.id)
        if runs:
            await client.check_settings(source, args.layers)
        isolate = given[ISOLATE] or (runs and not args.workspace)
        forked = await client.fork(source, args.seq, args.session, args.workspace, isolate=isolate)
        warn(*forked.warnings)
        if not runs:
            print(forked.id)
            return 0
        prompt = Prompt(text_of(args.prompt), **envelope()) if args.prompt else None
        status = await start_and_follow(
            client, forked.id, Start(prompt, layers=args.layers), json=False
        )
        if status or given[ISOLATE] or args.workspace or (await client.status(source)).isolated:
            return status  # the winner stays in the fork if it failed, or if a copy was wanted
        return await merge_and_report(client, forked.id, MergeRequest(local_user()))
