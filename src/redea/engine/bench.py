"""What a session's tools work with: its sandbox, jobs, secrets, rules and file records."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from redea.config.declarations import BUILTIN_TOOLS
from redea.config.trust import saved_rules
from redea.context.prompt import render_instructions
from redea.engine.gate import NetworkGate
from redea.engine.log import Log
from redea.engine.opening import Options, mode_of
from redea.engine.recording import Author, Recording
from redea.engine.world import Services
from redea.policy.secrets import secrets_in_dotenv
from redea.policy.settings import Mode
from redea.project.dotenv import Dotenvs
from redea.project.instructions import nested_instructions
from redea.project.markdown import find_skills
from redea.sandbox.contract import Sandbox
from redea.sandbox.settings import ADD_DIRS, BACKEND, READ
from redea.session.events import Notice, ToolStarted
from redea.session.limits import output_budget, window
from redea.settings.declare import Settings
from redea.tools.contract import Action, Tool
from redea.tools.processes import Jobs

if TYPE_CHECKING:
    from redea.extensions.contract import Extensions
    from redea.policy.judge import Policy

_FILES_NAMED = 30


class Bench:
    def __init__(
        self, services: Services, log: Log, settings: Settings, workspace: str, options: Options
    ) -> None:
        self.services, self.log, self.settings, self.options = services, log, settings, options
        self.workspace = workspace
        self.project = options.lineage.project if options.lineage else workspace
        self.view = view = options.lineage.view if options.lineage else None
        self.root = view.root if view else workspace  # where the host finds the files
        self.coding = settings[BUILTIN_TOOLS] != ()
        self.woken = asyncio.Event()  # something that a waiting driver should look at
        self.tools: dict[str, Tool] = {}
        self.extensions: Extensions | None = None
        self.jobs = Jobs(lambda: log.state.jobs, self.woken.set)
        self.jobs_ran = False  # one has ended since the last look at the files
        self.gate = NetworkGate(log, lambda: self.settings, lambda: self.grants)
        views = options.lineage.views if options.lineage else None
        opener = partial(views.recorder, view, settings) if views and view else None
        self.recording = Recording(services, log, settings, self.root, opener)
        self.recording.enabled &= self.coding
        self.skills, self.warnings = (
            find_skills(workspace, services.paths.home) if self.coding else ([], [])
        )
        self.redactor = services.redactor(settings)
        self._saved = saved_rules(services.paths, workspace)
        self._box: tuple[bool, Sandbox] | None = None
        self._started: dict[object, Any] = {}
        self._policy: tuple[object, Policy] | None = None
        self._dotenvs = Dotenvs(self.root)
        self._folder = self._identity()
        self.learn_secrets(search=False)

    @property
    def mode(self) -> Mode:
        return "read-only" if self.log.state.direction.read_only else mode_of(self.settings)

    @property
    def sandbox(self) -> Sandbox:
        if self._box is None:
            read_only, places = self.mode == "read-only", self.services.paths
            skills = [os.path.dirname(skill.path) for skill in self.skills]
            readable = [
                *self.settings[READ],
                *(s for s in skills if not s.startswith(self.workspace)),
            ]
            values = {**self.settings.values, READ.key: tuple(readable)}
            box = self.services.sandbox(
                Settings(values, self.settings.origins),
                self.workspace,
                read_only=read_only,
                private=places.private,
                cache=str(places.packages(self.workspace)),
                environ=self.services.environ,
                gate=self.gate,
                namespace=self.view.namespace if self.view else None,
                tmp=str(places.tmp(self.log.session)),
            )
            self._box = read_only, box
        return self._box[1]

    @property
    def box_fits_mode(self) -> bool:
        return self._box is None or self._box[0] == (self.mode == "read-only")

    def _identity(self) -> tuple[int, int] | None:
        try:
            found = os.stat(self.root)
        except OSError:
            return None
        return found.st_dev, found.st_ino

    @property
    def was_replaced(self) -> bool:
        """The box and the recorder hold the folder itself, which its path may no longer name."""
        return not self.view and self._identity() != self._folder

    async def follow_folder(self) -> None:
        self._folder = self._identity()
        await self.recording.close()
        text = f"{self.workspace} was {'replaced' if self._folder else 'removed'}."
        self.log.record(Notice(f"{text} Its files may all have changed.", shown=True))

    def contains(self, action: Action) -> bool:
        """Whether all that the action can change lies in the workspace."""
        if action.command is not None:
            return self.settings[BACKEND] == "native" and not self.settings[ADD_DIRS]
        return all(path.startswith(f"{self.workspace}/") for path in action.edits)

    def learn_secrets(self, *, search: bool = True, also: Iterable[str] = ()) -> None:
        for data in self._dotenvs.changed(search=search and self.coding, also=also):
            self.redactor.add(secrets_in_dotenv(data))

    @property
    def grants(self) -> list[str]:
        inherited = self.options.lineage.grants() if self.options.lineage else ()
        grants = [*self._saved, *inherited, *self.log.state.grants]
        # A worker never asks about a host, so nothing in a log may open one.
        return [g for g in grants if not (self.options.ceiling and g.startswith("network("))]

    @property
    def policy(self) -> "Policy":
        from redea.policy import judge

        basis = self.settings, self.mode, self.grants
        if self._policy is None or self._policy[0] != basis:
            confined = self.settings[BACKEND] != "none"
            policy = judge.Policy(
                self.settings, self.mode, self.workspace, self.grants, confined=confined
            )
            self._policy = basis, policy
        return self._policy[1]

    @property
    def budget(self) -> int:
        return output_budget(window(self.log.state, self.settings))

    def job_author(self) -> Author:
        """Who made a change that no call explains."""
        known = self.log.state.jobs
        ran, self.jobs_ran = self.jobs_ran, False
        commands = any(n not in known or not known[n].origin.agent for n in self.jobs.live)
        return "job" if ran or commands else "outside"

    async def look_before(self, edits: Sequence[str] = ()) -> None:
        beside = [p.started for p in self.log.state.calls if p.running and p.started]
        writing = next((started.call for started in beside if started.edits is None), "")
        await self.recording.look(
            "call" if writing else self.job_author(), call=writing, also=edits
        )

    async def look_after(self, calls: Sequence[ToolStarted]) -> None:
        vague = [started for started in calls if started.edits is None]
        only = None if vague else [path for started in calls for path in started.edits or ()]
        call = next((started.call for started in [*vague, *calls]), "")
        await self.recording.look("call", call=call, only=only, others=self.job_author())

    def changed_by(self, call: str) -> str:
        paths = self.recording.latest.get(call, [])
        more = f" and {len(paths) - _FILES_NAMED} more" if len(paths) > _FILES_NAMED else ""
        return ", ".join(paths[:_FILES_NAMED]) + more

    def tell_of_instructions(self, paths: Iterable[str]) -> None:
        """A folder's own AGENTS.md is shown when the model first touches something in it."""
        for path in paths:
            for found in nested_instructions(self.workspace, path):
                topic = f"instructions {found.path}"
                if topic not in self.log.state.told:
                    self.log.record(Notice(self.redactor.text(render_instructions([found])), topic))

    def service(self, kind: Callable[..., Any]) -> Any:
        if kind not in self._started:
            self._started[kind] = kind(self.sandbox, self.settings)
        return self._started[kind]

    async def close_box(self) -> None:
        """The next use starts a new one."""
        box, started, self._box, self._started = self._box, self._started, None, {}
        try:
            for service in started.values():
                await service.close()
        finally:
            if box:
                await box[1].close()

    async def close(self) -> None:
        for job in self.jobs.live.values():
            job.end.cancel()
        try:
            await self.close_box()
            self._drop_tmp()
        finally:
            await self.recording.close()

    def _drop_tmp(self) -> None:
        """A run that is not done will want its files again, and so may a conversation."""
        if self.log.state.outcome == "done" and not self.options.keep_jobs:
            from redea.workspace.disk import remove_folder

            with contextlib.suppress(OSError):  # `redea gc` tries again
                remove_folder(self.services.paths.tmp(self.log.session))
