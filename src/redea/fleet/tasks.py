"""Handing tasks to the fleet. This only writes to the journal, where workers find them."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from redea import __version__
from redea.config.loading import REGISTRY, recordable
from redea.engine.dispatching import is_submitted
from redea.engine.log import own
from redea.engine.opening import check_id
from redea.engine.world import Services, local_user
from redea.errors import UsageError
from redea.fleet.repositories import pin
from redea.journal.contract import Owned
from redea.session import events as e
from redea.session.commands import Resume
from redea.session.messages import Image
from redea.settings.layers import Layer, merge


class Task(Struct, frozen=True, forbid_unknown_fields=True):
    """A line of a file of tasks."""

    prompt: str | None = None
    repo: str | None = None
    ref: str | None = None
    session: str | None = None
    settings: dict[str, Any] = {}
    workflow: str | None = None
    arguments: dict[str, Any] = {}


class Submission(Struct, frozen=True):
    """A task that has been checked."""

    session: str
    origin: e.Submitted
    settings: dict[str, Any]
    first: e.UserMessage | e.Proposed


class Submitter:
    def __init__(self, services: Services, layers: list[Layer], images: tuple[Image, ...]) -> None:
        self._services, self._layers, self._images = services, layers, images
        self._pins: dict[tuple[str, str], tuple[str, str]] = {}
        self._redact = services.redactor().text

    async def exists(self, session: str) -> bool:
        if not await self._services.store.head(check_id(session)):
            return False
        if await is_submitted(self._services.store, session):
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
        if (origin.ref, wished.wishes) != (task.ref or "HEAD", self._settings(task)):
            return False
        if isinstance(first, e.Proposed):
            return (first.workflow, origin.arguments) == (task.workflow, task.arguments)
        return isinstance(first, e.UserMessage) and first.text == self._redact(task.prompt or "")

    def _settings(self, task: Task) -> dict[str, Any]:
        return recordable(merge(REGISTRY, [*self._layers, Layer("settings", task.settings)])[0])

    async def check(self, task: Task, session: str) -> Submission:
        if (task.workflow is None) == (task.prompt is None) or not (
            task.workflow or task.prompt or ""
        ).strip():
            raise UsageError("A task needs either a prompt or a workflow.")
        if task.arguments and not task.workflow:
            raise UsageError("Arguments are for a workflow. Name one with --workflow.")
        if task.repo is None:
            raise UsageError("A task needs a repository: --repo URL, or --repo FOLDER.")
        settings = self._settings(task)
        if (
            self._redact(stored := msgspec.json.encode([settings, task.arguments]).decode())
            != stored
        ):
            raise UsageError(
                "The settings or arguments hold a secret. Keep secrets on the workers."
            )
        if (wanted := (task.repo, "HEAD" if task.ref is None else task.ref)) not in self._pins:
            self._pins[wanted] = await pin(self._services.environ, *wanted)
        origin = e.Submitted(*self._pins[wanted], local_user(), task.arguments, wanted[1])
        if task.workflow:
            return Submission(session, origin, settings, e.Proposed(task.workflow))
        message = e.UserMessage(self._redact(task.prompt or ""), self._images, local_user())
        return Submission(session, origin, settings, message)

    async def submit(self, task: Submission, blobs: Mapping[str, bytes]) -> bool:
        """False if someone else has just submitted a session of this name."""
        services = self._services
        try:
            async with own(services, task.session) as log:
                if log.ledger.seq:
                    return False
                # First, so that no crash leaves a task that nothing calls a worker to.
                await services.store.send(task.session, Resume({}, **services.envelope()), {})
                for data in blobs.values():
                    log.keep(data)
                log.record(e.SessionStarted(task.session, "", services.new_id(), __version__))
                for event in (task.origin, e.Configured({}, task.settings), task.first):
                    log.record(event)
                await log.commit()
        except Owned:
            return False
        return True
