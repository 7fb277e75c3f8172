"""What `sessions`, `stats`, `wait`, `interrupt` and `resume` do with `--batch`."""

import asyncio
from typing import Any

from msgspec.structs import replace

from redea.cli.command import Arguments, argument, as_json, remark, say, warn
from redea.config.declarations import BATCH_CONCURRENCY, BATCH_COST
from redea.config.paths import local_user
from redea.errors import UsageError
from redea.service.batches import Batches
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.settings.declare import Setting
from redea.settings.layers import Layer, Typed
from redea.text import abridged, count
from redea.views.batches import UNDER_WAY, batch_report

_EXPLAIN_EVERY = 5.0  # seconds

BATCH = argument("--batch", metavar="NAME", help="the tasks of this batch of the fleet")
BATCH_LIMITS = (
    argument("--batch-cost", metavar="USD", help="stop once the batch has cost this much in all"),
    argument("--concurrency", metavar="N", help="at most this many of the batch's tasks at once"),
)


def limit_layers(args: Arguments) -> list[Layer]:
    """The settings that `BATCH_LIMITS` give."""
    flags: list[tuple[str, Setting[Any], str | None]] = [
        ("--batch-cost", BATCH_COST, args.batch_cost),
        ("--concurrency", BATCH_CONCURRENCY, args.concurrency),
    ]
    return [Layer(flag, {x.key: Typed(text)}) for flag, x, text in flags if text is not None]


def refuse_beside_batch(*others: object) -> None:
    """Raise if any of these arguments, which also choose sessions, was given."""
    if any(others):
        raise UsageError("--batch chooses the sessions, so leave out IDs, --last, --all and -C.")


async def print_batch(
    client: LocalClient, name: str, statuses: list[str], *, json: bool, totals: bool = False
) -> None:
    """Print the tasks that have one of these statuses, or all. As JSON, `totals` go around them."""
    batch = await Batches(client).read(name)
    tasks = [task for task in batch.tasks if not statuses or task.status in statuses]
    if json:
        print(as_json(replace(batch, tasks=tasks) if totals else tasks))
    else:
        say(batch_report(batch, tasks))


async def explain_hold_ups(batches: Batches, name: str) -> None:
    """Until this is cancelled, give each reason why tasks are paused or handed back, once."""
    said = set()
    while True:
        await asyncio.sleep(_EXPLAIN_EVERY)
        for task in (await batches.read(name)).tasks:
            if task.note and task.status in UNDER_WAY and task.note not in said:
                said.add(task.note)
                remark(f"{task.id} is {task.status}. {task.note}")


async def interrupt_batch(client: LocalClient, name: str, seconds: float) -> None:
    stopped = await Batches(client).interrupt(name, local_user(), seconds)
    done = f"Interrupted {count(len(stopped), 'task')}. To go on: redea resume --batch {name}"
    warn(done if stopped else f"No task of batch {name} is under way.")


async def retry_batch(client: LocalClient, name: str, start: Start) -> None:
    batches = Batches(client)
    resumed, left = await batches.retry(name, start, local_user())
    warn(f"Resumed {count(len(resumed), 'task')}." if resumed else "No task has stopped.")
    if not resumed and start.prompt:
        warn("So none got the prompt. To send it to one that is done: redea resume ID PROMPT")
    if start.values and (await batches.read(name)).statuses.keys() == {"done"}:
        warn("All are done, so the new settings are not kept.")
    if left:
        names = ", ".join(abridged(left, 20))
        warn(f"A safety stop ended these, so review each and resume it by name: {names}")
