"""`submit`, `worker` and `fleet`."""

import importlib.util
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from redea.cli.batches import BATCH_LIMITS, limit_layers
from redea.cli.command import (
    SETTING_FLAGS,
    Arguments,
    argument,
    as_json,
    command,
    remark,
    text_of,
)
from redea.cli.prompts import IMAGE, read_prompt
from redea.config.declarations import FLEET_FOLDER
from redea.config.paths import find_paths, local_user
from redea.errors import UsageError
from redea.files import decode
from redea.fleet import trial
from redea.inference.settings import MODEL
from redea.nested import parse_json, without_comments
from redea.service.local import LocalClient
from redea.service.tasks import OTHER_WORK, Submission, Submitter, Task
from redea.settings.layers import Layer

_LARGEST_FILE = 64 << 20
_SLOTS = argument("--slots", type=int, default=4, metavar="N", help="sessions at once (4)")


def _require_store() -> None:
    if not os.environ.get("REDEA_STORE"):
        raise UsageError(
            "The fleet needs a shared store. Set REDEA_STORE to a postgresql:// URL. "
            "`redea fleet` starts one for a trial."
        )


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("temporalio", "psycopg"))):
        raise UsageError("This needs redea[fleet]. From a clone: uv tool install '.[fleet]'.")


@command(
    argument("prompt", nargs="?", metavar="PROMPT", help="what to do; - reads standard input"),
    argument("--repo", metavar="REPO", help="a git URL, or a folder that the workers can read"),
    argument("-C", "--workspace", metavar="DIR", help="the same as --repo DIR"),
    argument("--ref", metavar="REF", help="a branch, tag or commit; by default HEAD"),
    argument("--session", metavar="ID", help="name the session; if it exists, nothing is added"),
    argument("--tasks", metavar="FILE", help="JSON Lines, a task each; - reads standard input"),
    argument("--batch", metavar="NAME", help="add the tasks to this batch"),
    *BATCH_LIMITS,
    argument("--push", action="store_true", help="a task that is done becomes redea/SESSION"),
    argument("--workflow", metavar="NAME", help="one of the workers' workflows, for a prompt"),
    argument("--arguments", default="{}", metavar="JSON", help="the workflow's, as an object"),
    IMAGE,
    argument("--json", action="store_true", help="print a line of JSON for each task"),
    *SETTING_FLAGS,
)
async def submit(args: Arguments) -> int:
    _require_store()
    if args.tasks is not None and args.prompt is not None:
        raise UsageError("Give either a prompt or --tasks FILE.")
    async with LocalClient.connect() as client:
        prompt, blobs = read_prompt(args, args.prompt)
        flags = _from_flags(args, prompt.text if prompt else None)
        named = {MODEL.key: model} if (model := os.environ.get("REDEA_MODEL")) else {}
        layers = [Layer("$REDEA_MODEL", named), *args.layers, *limit_layers(args)]
        # A file of tasks under one name is a batch of that name.
        batch = args.session if args.batch is None and args.tasks else args.batch
        images = prompt.images if prompt else ()
        submitter = Submitter(client.services, layers, local_user(), batch, images)
        name = client.session_name(args.session)
        if args.tasks is not None:
            checked = await _check_file(submitter, args.tasks, flags)
        elif await submitter.exists(name):
            if not await submitter.is_same(flags, name):
                remark(f"Session {name} {OTHER_WORK}. These are not used.")
            checked = {name: None}
        else:
            checked = await submitter.check_all({"": flags})
        for session, task in checked.items():
            new = task is not None and await submitter.submit(task, blobs)
            print(as_json({"id": session, "new": new}) if args.json else session, flush=True)
            if not new:
                remark(f"Session {session} exists. `redea wait {session}` says how it stands.")
    return 0


def _from_flags(args: Arguments, prompt: str | None) -> Task:
    try:
        arguments = parse_json(text_of(args.arguments), dict[str, object])
    except ValueError as error:
        raise UsageError(f'--arguments takes JSON such as {{"version": "1.0"}}: {error}.') from None
    repo = args.repo or args.workspace
    return Task(prompt, repo, args.ref, args.session, {}, args.workflow, arguments, args.push)


async def _check_file(submitter: Submitter, path: str, flags: Task) -> dict[str, Submission | None]:
    """Check a file's tasks. Flags fill in what a line leaves out, and --session names the lines."""
    defaults = replace(flags, session=None)
    tasks = {number: task.with_defaults(defaults) for number, task in _read_tasks(path)}
    if flags.session:
        tasks = await submitter.name_by_number(flags.session, tasks)
    return await submitter.check_all({f"{path}, line {n}: ": task for n, task in tasks.items()})


def _read_tasks(path: str) -> Iterator[tuple[int, Task]]:
    """Yield each task of a file, with the number of its line."""
    try:
        with open(0 if path == "-" else os.path.expanduser(path), "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the tasks in {path}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is over the limit of 64 MB. Split it.")
    if not (text := without_comments(decode(data))).strip():
        raise UsageError(f"{path} holds no tasks.")
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield number, parse_json(line, Task)
        except ValueError as error:
            fields = ", ".join(Task.__struct_fields__)
            raise UsageError(
                f"{path}, line {number}: {error}. A line is one object, of: {fields}."
            ) from None


@command(
    _SLOTS,
    argument("-C", "--workspace", metavar="DIR", help="where tasks' files go; sets fleet.folder"),
    *SETTING_FLAGS,
)
async def worker(args: Arguments) -> int:
    _require_extra()
    _require_store()
    if not 1 <= args.slots <= 1000:
        raise UsageError("--slots takes a number from 1 to 1,000.")
    from redea.fleet.worker import work  # loads temporalio, an optional extra

    folder = {FLEET_FOLDER.key: os.path.abspath(args.workspace)} if args.workspace else {}
    async with LocalClient.connect() as client:
        # The folder that a worker happens to start in is no project of its own.
        (empty := client.services.paths.cache / "no-project").mkdir(
            mode=0o700, parents=True, exist_ok=True
        )
        layers = [*args.layers, Layer("-C", folder)]
        return 128 + await work(client.services, str(empty), layers, args.slots, remark)


@command(
    argument("--workers", type=int, default=2, metavar="N", help="how many to start (2)"),
    _SLOTS,
    argument("--data", metavar="DIR", help="where the services keep their data"),
    *SETTING_FLAGS,
)
async def fleet(args: Arguments) -> int:
    _require_extra()
    if not 0 <= args.workers <= 16:
        raise UsageError("--workers takes a number from 0 to 16.")
    usual = find_paths(os.environ).data / "trial"
    if os.geteuid() == 0:  # PostgreSQL then runs as nobody, who cannot enter root's folders
        usual = Path(f"/var/tmp/redea-trial-{zlib.crc32(bytes(usual)):08x}")
    flags = _without(sys.argv[1:], "--workers", "--data")  # the workers get all the others
    flags.remove("fleet")
    return 128 + trial.run(
        Path(args.data).resolve() if args.data else usual, args.workers, flags, remark
    )


def _without(words: list[str], *flags: str) -> list[str]:
    """A command line without these flags and their values."""
    pairs = zip(["", *words], words, strict=False)
    return [word for last, word in pairs if last not in flags and word.split("=")[0] not in flags]
