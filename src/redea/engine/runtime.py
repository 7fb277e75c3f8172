"""Builds a session's model client, sandbox, tools and file recording from its settings.

The log holds the settings. When they change, by a command or a rewind, `refresh` closes each part
that reads a changed setting, and the part is built again when it is next used.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from redea.config.declarations import (
    BUILTIN_TOOLS,
    FOREIGN_FILES,
    ISOLATE,
    PROCESS_SETTINGS,
    STANDALONE,
)
from redea.config.loading import (
    Configuration,
    check_attempts,
    check_models,
    from_layers,
    recordable,
    unrecorded,
)
from redea.config.options import Options
from redea.config.trust import saved_rules
from redea.directors.builtin import PLAN
from redea.engine.access.approval import Permissions
from redea.engine.access.change_approval import ChangeApproval
from redea.engine.access.pushes import PlannedPush, planned_pushes
from redea.engine.access.rule_checks import refuse_misread_paths
from redea.engine.access.secrets import SessionSecrets
from redea.engine.access.user_access import SessionAccess
from redea.engine.jobs import JobTracker
from redea.engine.log import Log
from redea.engine.models import Models
from redea.engine.outputs import CutOutputs
from redea.engine.recording.commits import Place
from redea.engine.recording.files import Recording
from redea.engine.recording.saved_commits import save_commits
from redea.engine.services import Services
from redea.engine.tool_registry import Plugins, ToolRegistry, ToolServers
from redea.engine.workspaces.places import Files
from redea.errors import UsageError
from redea.extensions import settings as extension_settings
from redea.extensions.host import LoadedExtensions
from redea.extensions.settings import EXTENSIONS
from redea.inference import settings as model_settings
from redea.inference.catalog import key_variables
from redea.inference.settings import SUMMARISER
from redea.mcp import settings as mcp_settings
from redea.policy.grammar import names_missing_tool
from redea.policy.settings import ALLOW, APPROVERS, ASK, DENY, MODE, Mode, rule_texts
from redea.project.instructions import FoundInstructions
from redea.project.root import project_folders
from redea.project.skills import Skill, find_skills
from redea.sandbox import settings as sandbox_settings
from redea.sandbox.contract import Sandbox, SandboxOptions
from redea.sandbox.hidden import HIDDEN_BY, HiddenPaths
from redea.sandbox.paths import within_any
from redea.sandbox.settings import ADD_DIRS, BACKEND, ENV, OUTSIDE, READ
from redea.session.effects import End
from redea.session.events import Alert, ApprovalWithdrawn, Configured, ExtensionsLoaded, Notice
from redea.session.limits import output_budget, window
from redea.session.messages import Json
from redea.session.settings import ATTEMPT_COUNT, MAX_COST
from redea.settings.declare import Setting, Settings, declared_in
from redea.settings.layers import Layer
from redea.tools.catalog import NAMES
from redea.tools.contract import Forbidden
from redea.tools.settings import DIAGNOSTICS, SERVERS
from redea.tracing import settings as trace_settings
from redea.tracing.export import Tracer
from redea.workspace import settings as recording_settings
from redea.workspace.disk import remove_folder


class _Closable(Protocol):
    async def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)


class Part(Generic[T]):
    """Builds its value on first use, and knows when the settings have left it out of date.

    `build` sees only the settings in `reads`, and reading any other is an error. Whatever it reads
    from elsewhere is not tracked.
    """

    def __init__(
        self,
        settings: Callable[[], Settings],
        reads: Sequence[Setting[Any]],
        build: Callable[[Settings], T],
    ) -> None:
        self._settings, self._reads, self._build = settings, reads, build
        self._built_from = Settings()
        self.value: T | None = None

    def get(self) -> T:
        if self.value is None:
            self._built_from = self._settings().only(self._reads)
            self.value = self._build(self._built_from)
        return self.value

    @property
    def is_stale(self) -> bool:
        """Whether a setting that it reads has changed since it was built."""
        wanted = self._settings().only(self._reads)
        return self.value is not None and wanted.values != self._built_from.values

    async def update(self, adopt: Callable[[T, Settings], Awaitable[bool]]) -> None:
        """Let a stale value take the present settings, if it can."""
        wanted = self._settings().only(self._reads)
        if self.value is not None and self.is_stale and await adopt(self.value, wanted):
            self._built_from = wanted

    async def close(self) -> None:
        """Close the value. The next `get` builds another."""
        value, self.value = self.value, None
        if value is not None:
            await value.close()


_RULES = (MODE, ALLOW, ASK, DENY, APPROVERS)
_AUTHORITY: list[Setting[Any]] = [MODE, ALLOW, ASK, DENY, APPROVERS, PLAN]
_AUTHORITY += declared_in(sandbox_settings)


class Parent(Struct, frozen=True):
    """What a child's runtime needs to know about the session that started it."""

    session: str
    call_key: str
    root_nonce: str
    extensions: LoadedExtensions  # as the parent loaded them
    grants: Callable[[], Sequence[str]]
    must_stop: Callable[[], End | None]  # the budget is shared
    has_new_authority: Callable[[], bool]  # than the child was started with, or is about to
    secrets: SessionSecrets
    is_repeated: bool = False  # the child is an attempt or works for one, so others do the same


class Runtime:
    """The live objects of one open session. Building it checks the settings and records nothing."""

    def __init__(
        self, services: Services, log: Log, options: Options, files: Files, parent: Parent | None
    ) -> None:
        self.services, self.log, self.options = services, log, options
        self.files, self.parent = files, parent
        self.configuration = self._configure(options.layers)
        self._recorded: Json | None = None  # what `sync_settings` last found or put in the log
        self._folder = files.identity()

        self.woken = asyncio.Event()  # set when a waiting driver has something to look at
        self.put_off_by_child: End | None = None  # a child's fault, for which this run must end too
        self.waiting_changes: list[Json] = []  # of the settings, as last seen in the inbox
        self.secrets: SessionSecrets = SessionSecrets(
            services,
            log,
            files,
            lambda: self.settings,
            lambda: self.sandbox,
            parent.secrets if parent else None,
        )
        self.redactor = self.secrets.redactor
        self.outputs = CutOutputs(log, services.store)
        self.jobs = JobTracker(log, services.store, self.redactor, self.outputs, self.woken.set)
        saved_grants = partial(saved_rules, services.paths, files.original)
        saved_grants()  # a file with a mistake is refused before anything is recorded
        self.permissions = Permissions(
            log,
            lambda: self.settings,
            saved_grants,
            parent.grants if parent else lambda: (),
            lambda: self.tool_names,
            allows_network_grants=not options.hostile_project,
            copied_from=files.original if files.copy else None,
            is_repeated=self.is_repeated,
        )
        self.access = SessionAccess(
            services, log, lambda: self.settings, self.permissions, options, self.woken.set
        )
        self.tools = ToolRegistry()
        tmp = services.paths.tmp(log.session)
        self.has_lost_tmp = bool(log.state.outcome) and not tmp.exists()
        self.instructions: FoundInstructions | None = None
        self.keeps_tmp = False  # the user was told of a file in the sandbox's /tmp
        self._earlier_rules = rule_texts(log.state.settings)

        part = partial(Part, lambda: self.settings)
        self._models: Part[Models] = part(
            [*declared_in(model_settings), SUMMARISER, MAX_COST, ADD_DIRS],
            partial(Models, services, log, hide=self.redactor.add),
        )
        self._sandbox: Part[Sandbox] = part(declared_in(sandbox_settings), self._open_sandbox)
        self._sandbox_is_read_only = False
        self._host: Part[Sandbox] = part([], self._open_host)
        # Helpers that tools share, such as language servers.
        self._tool_servers: Part[ToolServers] = part([DIAGNOSTICS, SERVERS, MODE], ToolServers)
        self._recording: Part[Recording] = part(
            [*declared_in(recording_settings), *HIDDEN_BY, BUILTIN_TOOLS], self._open_recording
        )
        # Extensions and MCP servers.
        self._plugins: Part[Plugins] = part(
            [*declared_in(extension_settings, mcp_settings), STANDALONE, FOREIGN_FILES],
            lambda settings: Plugins(services, settings, options, files.project),
        )
        self._tracer: Part[Tracer] = part(
            declared_in(trace_settings),
            lambda settings: Tracer(settings, services.environ, services.store, log.session),
        )

    # Settings

    @property
    def settings(self) -> Settings:
        return self.configuration.settings

    @property
    def mode(self) -> Mode:
        """The mode in force, which is read-only while a Director such as Plan asks for that."""
        return self.permissions.mode

    @property
    def authority(self) -> object:
        """A value that differs whenever the mode, the rules or the sandbox's settings do."""
        return self.mode, self.settings.only(_AUTHORITY).values

    @property
    def authority_is_changing(self) -> bool:
        """Whether a change of `authority` waits for the end of this step, here or in a parent."""
        for values in self.waiting_changes:
            with contextlib.suppress(UsageError):  # it will be refused
                if from_layers(Layer("The change", values, "other")).only(_AUTHORITY).values:
                    return True
        return bool(self.parent and self.parent.has_new_authority())

    @property
    def has_builtin_tools(self) -> bool:
        """False if no built-in tool is offered, so that there is no sandbox and no recording."""
        return self.settings[BUILTIN_TOOLS] != ()

    @property
    def is_repeated(self) -> bool:
        """Whether other attempts do the same task, so that an outside effect would be repeated."""
        return bool(self.parent and self.parent.is_repeated)

    @property
    def output_budget(self) -> int:
        """The bytes of one tool's output that reach the model."""
        return output_budget(window(self.log.state, self.settings))

    def _configure(self, layers: Sequence[Layer]) -> Configuration:
        services, state = self.services, self.log.state
        paths, folder = services.paths, self.files.original
        found = self.options.configuration(paths, services.environ, folder, state, layers)
        if self.options.workflow:  # only its agent steps need a model, and they check
            if found.settings[ATTEMPT_COUNT] > 1:
                raise UsageError("A workflow takes no --attempts. Run its agent steps in parallel.")
        elif self.options.needs_model:
            check_models(found.settings, paths, services.environ, services.fetched_keys)
            check_attempts(found.settings, paths, services.environ, services.fetched_keys)
        return found

    def change_settings(self, values: Json) -> None:
        """Record the log's settings with these changes. Raises, changing nothing, if they are bad.

        The caller's flags are not applied again, since they would undo earlier changes.
        """
        change = Layer("The change", values, "other")
        changed = from_layers(change).values
        if changed.get(ISOLATE.key, self.files.is_isolated) != self.files.is_isolated:
            raise UsageError(
                "`isolate` cannot change once a session has begun. To go on in a copy of the "
                "files, use `redea fork ID --isolate`."
            )
        for setting in PROCESS_SETTINGS:
            if setting.key in changed:
                raise UsageError(
                    f"`{setting.key}` is no setting of a session. Give it to the command that "
                    "uses it, or put it in your settings file."
                )
        known_warnings = self.configuration.warnings
        self.configuration = self._configure([unrecorded(self.settings), change])
        self.redactor.add(self.services.secrets(self.settings))
        self._record_settings()
        for warning in (x for x in self.configuration.warnings if x not in known_warnings):
            self.log.record(Alert(warning))

    def restore_settings(self, earlier: Configuration) -> None:
        """Go back to an earlier `configuration`, and record that."""
        self.configuration = earlier
        self._record_settings()

    def sync_settings(self) -> None:
        """Record our settings the first time, and later adopt those that a rewind restored."""
        if self._recorded is None:
            self._record_settings()
            for warning in self.configuration.warnings:
                # Other harnesses' files are spoken of once in a session.
                topic = warning if warning.startswith("Not in force") else ""
                if not (topic and topic in self.log.state.alerted):
                    self.log.record(Alert(warning, topic))
        elif self._recorded != self.log.state.settings:
            self.change_settings({})

    def _record_settings(self) -> None:
        log, values = self.log, recordable(self.settings)
        if any(values.get(rule.key) != log.state.settings.get(rule.key) for rule in _RULES):
            # Waiting calls are judged again. A subagent does that itself, once it has our rules.
            for request in list(log.state.approvals.values()):
                subagent_is_running = request.relay and self._recorded is not None
                if request.call and not subagent_is_running:
                    log.record(ApprovalWithdrawn(request.seq))
        requested_settings = dict(self.configuration.requested_settings)
        if (values, requested_settings) != (log.state.settings, log.state.requested_settings):
            log.record(Configured(values, requested_settings))
        self._recorded = values

    @property
    def folder_was_replaced(self) -> bool:
        """Whether the workspace's path names another folder than the sandbox and recorder hold."""
        return self.files.identity() != self._folder

    async def refresh(self) -> None:
        """Close each part that no longer fits the settings, the mode or the workspace's folder."""
        if replaced := self.folder_was_replaced:
            self._folder = self.files.identity()
            await self._recording.close()
            text = f"{self.files.path} was {'replaced' if self._folder else 'removed'}."
            self.log.record(Notice(f"{text} Its files may all have changed.", shown=True))
        await self._sandbox.update(lambda box, settings: box.adopt(self._with_skills(settings)))
        wrong_mode = self._sandbox_is_read_only != (self.mode == "read-only")
        if replaced or self._sandbox.is_stale or (self._sandbox.value and wrong_mode):
            why = " for a change of mode" * wrong_mode
            await self.end_jobs(f"was killed when the sandbox was set up anew{why}")
            await self._tool_servers.close()
            await self._sandbox.close()
        if self._recording.is_stale:
            await self.recording.scan_if_watching()
        for part in (self._models, self._tool_servers, self._recording):
            if part.is_stale:
                await part.close()

    # Parts

    @property
    def models(self) -> Models:
        return self._models.get()

    @property
    def sandbox(self) -> Sandbox:
        return self._sandbox.get()

    @property
    def place(self) -> Place:
        """The workspace in the sandbox, for redea's own commands."""
        return Place(self.sandbox, self.files.path)

    @property
    def host(self) -> Sandbox:
        """Runs commands outside the sandbox. Raises `Forbidden` where none may run."""
        if not self.access.is_granted(OUTSIDE):
            raise Forbidden(f"Nothing ran. {OUTSIDE.key} is off for this session.")
        if self.files.namespace:
            raise Forbidden(
                "Nothing ran. This session works in a copy of the files, which exists only in the "
                "sandbox. A command can run outside once the work is merged."
            )
        return self.unconfined

    @property
    def unconfined(self) -> Sandbox:
        """Runs commands of the user's own on the host."""
        return self._host.get()

    async def pushes_in(self, script: str, cwd: str) -> list[PlannedPush]:
        """The pushes in a script that would use the user's login."""
        is_relayed = self.access.uses_git_login and self.settings[BACKEND] == "native"
        return await planned_pushes(self.sandbox, script, cwd) if script and is_relayed else []

    @property
    def recording(self) -> Recording:
        return self._recording.get()

    @property
    def plugins(self) -> Plugins:
        return self._plugins.get()

    @property
    def tool_names(self) -> set[str]:
        """Every tool that a rule can name, whether or not the model is offered it now."""
        plugins = self._plugins.value
        added = [*self.options.tools, *(plugins.provided.tools if plugins else ())]
        return {*NAMES, *self.tools.by_name, *(tool.spec.name for tool in added)}

    def start_sandbox(self) -> None:
        """Launch the sandbox now, and not on first use. This does not wait for it."""
        self._sandbox.get()

    @cached_property
    def skills(self) -> tuple[list[Skill], list[str]]:
        """The skills that were found, and warnings about those that could not be read."""
        files, home = self.files, self.services.paths.home
        # A copy of a subfolder may lie where the project's root is not above it.
        where = files.project if project_folders(files.project, home)[1:] else files.path
        return find_skills(where, home, foreign=self.settings[FOREIGN_FILES])

    def find_instructions(self) -> FoundInstructions:
        """Read the instructions again, and keep them as `instructions`."""
        paths, files = self.services.paths, self.files
        hidden = HiddenPaths(self.settings, files.original, str(paths.home), paths.private)

        def may_read(path: str) -> bool:
            is_denied = self.permissions.judge_files("read", reads=(path,)).decision != "allow"
            return not (is_denied or within_any(path, hidden.secrets))

        self.instructions = FoundInstructions(
            files.project,
            paths.config,
            paths.home,
            foreign=self.settings[FOREIGN_FILES],
            may_read=may_read,
        )
        return self.instructions

    def tool_server(self, kind: Callable[..., Any]) -> Any:
        """The session's one `kind(sandbox, settings)`, such as its pool of language servers."""
        return self._tool_servers.get().get(kind, self.sandbox)

    def _with_skills(self, settings: Settings) -> Settings:
        """The sandbox's settings, with the folders of the user's own skills readable."""
        skills, _ = self.skills if self.has_builtin_tools else ([], [])
        outside = (x.path for x in skills if not x.path.startswith(f"{self.files.path}/"))
        return settings.replaced({READ.key: (*settings[READ], *map(os.path.dirname, outside))})

    def _open_host(self, _: Settings) -> Sandbox:
        """The backend `none`, with the user's whole environment apart from redea's own keys."""
        paths, withheld = self.services.paths, key_variables(self.settings)
        environ = {k: v for k, v in self.services.environ.items() if k not in withheld}
        options = SandboxOptions(
            Settings({BACKEND.key: "none", ENV.key: ("*",)}),
            self.files.path,
            read_only=False,
            private=paths.private,
            cache=str(paths.packages(self.files.original)),
            environ=environ | {"GIT_TERMINAL_PROMPT": "0", "GIT_EDITOR": "true"},
        )
        return self.services.sandbox(options)

    def _open_sandbox(self, settings: Settings) -> Sandbox:
        paths, workspace = self.services.paths, self.files.path
        self._sandbox_is_read_only = self.mode == "read-only"
        options = SandboxOptions(
            self._with_skills(settings),
            workspace,
            read_only=self._sandbox_is_read_only,
            private=paths.private,
            cache=str(paths.packages(self.files.original)),
            environ=self.services.environ,
            gate=self.permissions.network,
            namespace=self.files.namespace,
            tmp=str(paths.tmp(self.log.session)),
            original=self.files.original,
            shared=not (self.files.copy or self.files.scratch),
            changes=ChangeApproval(self.log, self.permissions, self.redactor, self.woken.set),
            preserve=lambda paths: self.recording.preserve(paths),
            user=self.access,
            shared_cache=paths.shared_packages,
        )
        return self.services.sandbox(options)

    def _open_recording(self, settings: Settings) -> Recording:
        log, author = self.log, self.jobs.take_author
        on_refs = (lambda: save_commits(log, self.place)) if log.ledger.task else None
        return self.files.recording(self.services, log, settings, author, on_refs)

    async def load_plugins(self) -> None:
        """Start the extensions, the MCP servers and the tracer, or restart those that are stale."""
        # An extension is checked against its digest in the log. One that the caller names skips
        # that check, but only when this runtime first loads it.
        is_named = self.settings.origin(EXTENSIONS).kind == "caller"
        accepted = is_named and not (self.parent or self._plugins.value)
        for part in (self._tracer, self._plugins):
            if part.is_stale:
                await part.close()
        if not self.parent:  # a session's tracer also traces its subagents
            self.log.tracer = self._tracer.get()
        if not self.plugins.is_loaded:
            own = LoadedExtensions({} if accepted else self.log.state.extensions)
            earlier = self.parent.extensions if self.parent else own
            await self.plugins.load(earlier, self.settings[ADD_DIRS])
            self.redactor.add(self.plugins.secrets())
        self._refuse_void_rules()

    def _refuse_void_rules(self) -> None:
        """Raise for a new rule that misses the tool or the file that it seems to name."""
        # A subagent has its parent's rules, and a workflow's tools are known only as it runs.
        if self.parent or self.options.workflow:
            return
        tools, servers = self.tool_names, self.plugins.mcp.names if self.plugins.mcp else []
        rules = [one for one in rule_texts(self.settings.values) if one not in self._earlier_rules]
        limits = (rule for rule in rules if rule not in self.settings[ALLOW])
        refuse_misread_paths(limits, self.files.root, tools, self.services.environ.get("PATH", ""))
        for rule in rules:
            if names_missing_tool(rule, tools, servers):
                known = ", ".join([*sorted(tools), *(f"mcp__{name}" for name in servers)])
                problem = (
                    f"The rule `{rule}` names no tool of this session, which has: {known}. "
                    "If only some sessions have that tool, write its name without `tool(…)`."
                )
                raise UsageError(" ".join([problem, *self.plugins.warnings]))

    def record_extensions(self) -> None:
        if (digests := dict(self.plugins.provided.digests)) != self.log.state.extensions:
            self.log.record(ExtensionsLoaded(digests))

    # Work that spans parts

    async def end_jobs(self, how: str = "was killed when the run ended") -> None:
        """Kill the background commands, and record their ends and their last changes to files."""
        await self.jobs.kill_and_record(how)
        await self.recording.scan_if_watching()

    async def close(self) -> None:
        for job in self.jobs.live.values():
            job.end.cancel()
        self.secrets.close()
        # Last in, first out; and one that fails does not keep the others open.
        async with contextlib.AsyncExitStack() as stack:
            for part in (self._tracer, self._models, self._recording):
                stack.push_async_callback(part.close)
            stack.callback(self._remove_tmp)
            for inner in (self._host, self._sandbox, self._tool_servers, self._plugins):
                stack.push_async_callback(inner.close)

    def _remove_tmp(self) -> None:
        """Remove the sandbox's /tmp, unless an unfinished run or a conversation may want it."""
        if self.log.state.outcome == "done" and not (self.options.keep_jobs or self.keeps_tmp):
            with contextlib.suppress(OSError):  # `redea gc` tries again
                remove_folder(self.services.paths.tmp(self.log.session))
