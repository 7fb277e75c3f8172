"""The routes for batches of the fleet's tasks."""

from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct

from redea.config.declarations import FLEET_REPOS
from redea.errors import UsageError
from redea.server.errors import Refusal
from redea.server.routing import ApiCall, SessionId, route
from redea.service.manager import Start
from redea.service.tasks import Submitter, Task
from redea.session.messages import Json
from redea.settings.layers import Layer
from redea.views.batches import STOPPED, Batch

_INTERRUPT_TIME = 5.0  # seconds


class BatchName(Struct):
    name: SessionId


class BatchRow(Struct):
    name: str
    statuses: dict[str, int]  # how many of its tasks have each
    updated: float


@route("GET", "/v1/batches", everywhere=True)
async def list_batches(call: ApiCall) -> list[BatchRow]:
    """The batches, the latest first."""
    found: dict[str, BatchRow] = {}
    for row in await call.server.rows():
        if row.batch:
            batch = found.setdefault(row.batch, BatchRow(row.batch, Counter(), row.updated))
            batch.statuses[row.status] += 1
    return list(found.values())


async def _read(call: ApiCall, name: str) -> Batch:
    try:
        return await call.server.batches.read(name)
    except UsageError as error:
        raise Refusal(404, str(error)) from None


@route("GET", "/v1/batches/{name}", driver=True, everywhere=True)
async def get_batch(call: ApiCall, query: BatchName) -> Batch:
    """Each task's outcome, check, change, cost and branch, and the batch's totals."""
    return await _read(call, query.name)


class NewBatch(Struct, forbid_unknown_fields=True):
    """All but `name` and `tasks` fill in what a task leaves out."""

    name: SessionId
    tasks: Annotated[list[Task], Meta(min_length=1, max_length=10_000)]
    repo: str | None = None
    ref: str | None = None
    push: bool = False
    settings: Json = {}


class Tasks(Struct):
    tasks: list[str]


@route("POST", "/v1/batches", driver=True, everywhere=True, status=201)
async def submit_batch(call: ApiCall, body: NewBatch) -> Tasks:
    """Hand tasks to the fleet, as a new batch or as more of an old one.

    A task without a `session` is named NAME-1, NAME-2 and so on, so the same request again adds
    nothing. The settings `batch.cost` and `batch.concurrency` limit the batch.
    """
    ceiling, services = call.server.ceiling, call.client.services
    # Workers use their own git logins, which a token must not get unless the owner says so.
    if FLEET_REPOS.key not in ceiling.settings.values or not services.environ.get("REDEA_STORE"):
        raise Refusal(
            403,
            "To take batches, start the server with the fleet's REDEA_STORE and "
            f"--set {FLEET_REPOS.key}=PATTERN, which names the repositories that it may submit.",
        )
    defaults = Task(repo=body.repo, ref=body.ref, push=body.push)
    tasks = {number: task.with_defaults(defaults) for number, task in enumerate(body.tasks, 1)}
    for task in tasks.values():
        if task.repo and not ceiling.allows_repo(task.repo):
            raise Refusal(403, f"The server's {FLEET_REPOS.key} does not allow {task.repo}.")
        ceiling.check_change(task.settings)
    ceiling.check_change(body.settings)
    submitter = Submitter(
        services, [Layer("`settings`", body.settings)], call.token.name, body.name
    )
    tasks = await submitter.name_by_number(body.name, tasks)
    checked = await submitter.check_all({f"Task {n}: ": task for n, task in tasks.items()})
    for submission in filter(None, checked.values()):
        await submitter.submit(submission, {})
    call.server.forget_rows()
    return Tasks(list(checked))


@route("POST", "/v1/batches/{name}/interrupt", driver=True, everywhere=True)
async def interrupt_batch(call: ApiCall, query: BatchName) -> Tasks:
    """Stop all of a batch's tasks at once. The answer names those that were not over."""
    await _read(call, query.name)
    return Tasks(await call.server.batches.interrupt(query.name, call.token.name, _INTERRUPT_TIME))


class Retry(Struct, forbid_unknown_fields=True):
    settings: Json = {}


@route("POST", "/v1/batches/{name}/resume", driver=True, everywhere=True)
async def resume_batch(call: ApiCall, query: BatchName, body: Retry) -> Tasks:
    """Resume the tasks that failed, reached a limit or were interrupted, with any new settings.

    One that a safety stop ended is left out.
    """
    ceiling = call.server.ceiling
    ceiling.check_change(body.settings)
    for task in (await _read(call, query.name)).tasks:
        if task.status in STOPPED:
            ceiling.check_session(await call.client.recorded_settings(task.id))
    start = Start(layers=[Layer("`settings`", body.settings)])
    return Tasks((await call.server.batches.retry(query.name, start, call.token.name))[0])
