"""Checks tasks and hands them to the fleet. That only writes to the journal, where workers look."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from redea.config.loading import from_layers, recordable
from redea.config.paths import local_user
from redea.engine.services import Services
from redea.errors import UsageError
from redea.fleet.repositories import pin
from redea.service.schedulers import is_task, submit_task
from redea.session import events as e
from redea.session.messages import Image
from redea.settings.layers import Layer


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
    """Checks and stores tasks, which share these settings and images."""

    def __init__(self, services: Services, layers: list[Layer], images: tuple[Image, ...]) -> None:
        self._services, self._layers, self._images = services, layers, images
        self._pins: dict[tuple[str, str], tuple[str, str]] = {}
        self._redact = services.redactor().text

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
        if isinstance(first, e.Proposed):
            return (first.workflow, origin.arguments) == (task.workflow, task.arguments)
        return isinstance(first, e.UserMessage) and first.text == self._redact(task.prompt or "")

    def _settings(self, task: Task) -> dict[str, Any]:
        return recordable(from_layers(*self._layers, Layer("settings", task.settings)))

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
        """Store a task. False if someone else has just submitted a session of this name."""
        services = self._services
        return await submit_task(
            services, task.session, task.origin, task.settings, task.first, blobs
        )
