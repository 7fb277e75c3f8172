"""Checks tasks and hands them to the fleet. That only writes to the journal, where workers look."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from redea.config.declarations import BATCH_CONCURRENCY, BATCH_COST
from redea.config.loading import from_layers, recordable
from redea.config.options import SESSION_ID
from redea.engine.services import Services
from redea.errors import UsageError
from redea.service.remote_git import pin
from redea.service.schedulers import is_task, submit_task
from redea.session import events as e
from redea.session.messages import Image
from redea.settings.layers import Layer

OTHER_WORK = "exists with another prompt, repository, ref, batch or setting"


class Task(Struct, frozen=True, forbid_unknown_fields=True):
    """A line of a file of tasks."""

    prompt: str | None = None
    repo: str | None = None
    ref: str | None = None
    session: str | None = None
    settings: dict[str, Any] = {}
    workflow: str | None = None
    arguments: dict[str, Any] = {}
    push: bool | None = None

    def with_defaults(self, defaults: "Task") -> "Task":
        """This task, with whatever it leaves out taken from `defaults`."""
        given = {name: value for name, value in asdict(self).items() if value not in (None, {})}
        return replace(defaults, **given)


class Submission(Struct, frozen=True):
    """A task that has been checked."""

    session: str
    origin: e.Submitted
    settings: dict[str, Any]
    first: e.UserMessage | e.Proposed


class Submitter:
    """Checks and stores tasks, which share these settings, images, batch and submitter."""

    def __init__(
        self,
        services: Services,
        layers: Sequence[Layer],
        actor: str,
        batch: str | None = None,
        images: tuple[Image, ...] = (),
    ) -> None:
        if batch is not None and not re.fullmatch(SESSION_ID, batch):
            raise UsageError(
                f"`{batch[:60]}` cannot name a batch. Use up to 128 letters, digits and _.:@+-."
            )
        self._services, self._layers, self._images = services, layers, images
        self._actor, self._batch = actor, batch or ""
        self._pins: dict[tuple[str, str], tuple[str, str]] = {}
        self._redact = services.redactor().text

    async def name_by_number(self, prefix: str, tasks: Mapping[int, Task]) -> dict[int, Task]:
        """Give each task that has no session the name PREFIX-NUMBER.

        One that was submitted before under another number keeps that name. Otherwise a blank
        line that is added above it would make it run again.
        """
        named = {
            number: task.with_defaults(Task(session=f"{prefix}-{number}"))
            for number, task in tasks.items()
        }
        numbered = re.compile(rf"{re.escape(prefix)}-\d+")
        sessions = await self._services.store.sessions()
        unclaimed = {x.id: None for x in sessions if x.repo and numbered.fullmatch(x.id)}
        stored = set(unclaimed)
        unmatched = []
        with contextlib.suppress(UsageError):  # `check_all` reports it, with the task's place
            for number, task in named.items():
                name, is_own_name = task.session or "", tasks[number].session is not None
                if is_own_name or (name in unclaimed and await self.is_same(task, name)):
                    unclaimed.pop(name, None)
                else:
                    unmatched.append(number)
            for number in unmatched:
                if earlier := await self._first_same(named[number], unclaimed):
                    named[number] = replace(named[number], session=earlier)
                    del unclaimed[earlier]
                elif named[number].session in stored:
                    break  # `check_all` will refuse them all, so searching on would only take time
        return named

    async def _first_same(self, task: Task, sessions: Iterable[str]) -> str | None:
        for session in sessions:
            if await self.is_same(task, session):
                return session
        return None

    async def check_all(self, tasks: Mapping[str, Task]) -> dict[str, Submission | None]:
        """Check every task before any is submitted, so that a bad one leaves nothing half done.

        Each is given by the words that begin an error about it. The result is by session, and has
        None for one that exists.
        """
        checked: dict[str, Submission | None] = {}
        for place, task in tasks.items():
            try:
                session = self._services.session_name(task.session)
                exists = await self.exists(session)
                if exists and not await self.is_same(task, session):
                    raise UsageError(
                        f"Session {session} {OTHER_WORK}. Add new tasks at the end, or give each "
                        "a session of its own. Nothing was submitted."
                    )
                if session in checked:
                    raise UsageError(f"An earlier task also names the session {session}.")
                checked[session] = None if exists else await self._check(task, session)
            except UsageError as error:
                raise UsageError(f"{place}{error}") from None
        return checked

    async def exists(self, session: str) -> bool:
        if not await self._services.store.head(session):
            return False
        if await is_task(self._services.store, session):
            return True
        raise UsageError(
            f"Session {session} exists, and is no task of the fleet. Use another name."
        )

    async def is_same(self, task: Task, session: str) -> bool:
        """Whether a session that exists was given this work. Its ref may have moved since."""
        _, origin, wished, first = await self._services.store.read(session, 0, 4)
        if not (isinstance(origin, e.Submitted) and isinstance(wished, e.Configured)):
            return False
        repo = task.repo or ""
        if origin.repo not in (repo, os.path.realpath(os.path.expanduser(repo))):
            return False
        if (origin.ref, wished.requested_settings) != (task.ref or "HEAD", self._settings(task)):
            return False
        # A task from before there were batches is in none.
        if bool(origin.branch) != bool(task.push) or origin.batch not in ("", self._batch):
            return False
        if isinstance(first, e.Proposed):
            return (first.workflow, origin.arguments) == (task.workflow, task.arguments)
        return isinstance(first, e.UserMessage) and first.text == self._redact(task.prompt or "")

    def _settings(self, task: Task) -> dict[str, Any]:
        return recordable(from_layers(*self._layers, Layer("settings", task.settings)))

    async def _check(self, task: Task, session: str) -> Submission:
        if (task.workflow is None) == (task.prompt is None) or not (
            task.workflow or task.prompt or ""
        ).strip():
            raise UsageError("A task needs either a prompt or a workflow.")
        if task.arguments and not task.workflow:
            raise UsageError("Arguments are for a workflow. Name one with --workflow.")
        if task.repo is None:
            raise UsageError("A task needs a repository: --repo URL, or --repo FOLDER.")
        if task.push and re.search(r":|\.\.|(\.|\.lock)$", session):
            raise UsageError(f"Git takes no branch `redea/{session}`. Give the task another name.")
        settings = self._settings(task)
        if not self._batch and settings.keys() & {BATCH_COST.key, BATCH_CONCURRENCY.key}:
            raise UsageError("A batch's limits need a batch. Name one with --batch.")
        if (
            self._redact(stored := msgspec.json.encode([settings, task.arguments]).decode())
            != stored
        ):
            raise UsageError(
                "The settings or arguments hold a secret. Keep secrets on the workers."
            )
        if (wanted := (task.repo, "HEAD" if task.ref is None else task.ref)) not in self._pins:
            self._pins[wanted] = await pin(self._services.environ, *wanted)
        branch = f"redea/{session}" if task.push else ""
        origin = e.Submitted(
            *self._pins[wanted], self._actor, task.arguments, wanted[1], branch, self._batch
        )
        if task.workflow:
            return Submission(session, origin, settings, e.Proposed(task.workflow))
        message = e.UserMessage(self._redact(task.prompt or ""), self._images, self._actor)
        return Submission(session, origin, settings, message)

    async def submit(self, task: Submission, blobs: Mapping[str, bytes]) -> bool:
        """Store a task. False if someone else has just submitted a session of this name."""
        services = self._services
        return await submit_task(
            services, task.session, task.origin, task.settings, task.first, blobs
        )
