"""All that a session's settings give rise to, kept in step with them."""

import contextlib
from typing import TYPE_CHECKING

from msgspec.structs import replace

from redea.config.loading import REGISTRY, recordable
from redea.directors.builtin import ONE_SHOT_SETTINGS, PLAN
from redea.engine.bench import Bench
from redea.engine.directing import Directing
from redea.engine.epochs import align
from redea.engine.job_events import end_jobs
from redea.engine.log import Log
from redea.engine.models import Models
from redea.engine.opening import Options, settings_of, workspace_of
from redea.engine.toolbox import Toolbox
from redea.engine.world import Services
from redea.errors import UsageError
from redea.session.commands import Compact, Set, Shell, UserCommand
from redea.session.events import Alert, ApprovalWithdrawn, Configured
from redea.settings.declare import Settings
from redea.settings.layers import Layer

if TYPE_CHECKING:
    from redea.engine.compactor import Compactor

_OF_THE_BOX = ("sandbox.", "network.", "diagnostics")
_OF_THE_RULES = ("mode", "policy")
_OF_THE_TOOLBOX = ("ext", "mcp.")


class Kit:
    """Checks the settings as it is made, so a run that cannot work leaves no trace."""

    def __init__(self, services: Services, log: Log, options: Options) -> None:
        self._services, self._log, self._options = services, log, options
        _require_program(log, options)
        workspace = workspace_of(log.state, options)
        found = settings_of(services, log.state, workspace, options)
        self.settings, self.warnings = found.settings, found.warnings
        self._wishes = found.wishes
        self.models = self._checked_models(self.settings)
        self.bench = Bench(services, log, self.settings, workspace, options)
        self.toolbox = Toolbox(self.bench)
        self._recorded: object = None  # the settings in the log that this kit was made for
        self._aligned: object = None
        self._model = self.models.chosen
        self.directing = Directing(self.bench, self.toolbox, self.models)

    def _checked_models(self, settings: Settings) -> Models:
        models = Models(self._services, settings)
        if not self._options.workflow:  # only its agent steps need a model, and they check
            models.check()
        return models

    @property
    def compactor(self) -> "Compactor":
        from redea.engine.compactor import Compactor

        return Compactor(self._services, self._log, self.settings, self.models)

    def record_settings_once(self) -> None:
        """After that the log leads, and `align` follows it."""
        if self._recorded is None:
            self._record_settings()

    def _record_settings(self) -> None:
        log, values = self._log, recordable(self.settings)
        keys = (key for key in {*values, *log.state.settings} if key.split(".")[0] in _OF_THE_RULES)
        if any(values.get(key) != log.state.settings.get(key) for key in keys):
            # These calls are judged again. A subagent that is running keeps the rules that it has.
            for request in list(log.state.approvals.values()):
                if request.call and not (request.relay and self._recorded is not None):
                    log.record(ApprovalWithdrawn(request.seq))
        wishes = dict(self._wishes)
        if (values, wishes) != (log.state.settings, log.state.wishes):
            log.record(Configured(values, wishes))
        self._recorded = self._log.state.settings

    async def switch(self, model: str | None = None) -> None:
        """Use this model for the rest of the run; by default, the chosen one."""
        self._model, self._aligned = model or self.models.chosen, None
        await self.align()

    def asked_for_again(self) -> list[str]:
        """The Directors that finish, and that these flags name once more."""
        given = {layer.label for layer in self._options.layers}
        return [
            name
            for name, on in ONE_SHOT_SETTINGS.items()
            if self.settings.origin(on).label in given
        ]

    @property
    def may_change_mode(self) -> bool:
        """A Director may be about to make the session read-only, so the box has to wait."""
        own = any(director.read_only for director in self._options.directors)
        return own or self.settings[PLAN]

    @property
    def is_aligned(self) -> bool:
        state = self._log.state
        same = self._recorded is state.settings and self._aligned == self.bench.mode
        return same and not self.bench.was_replaced

    async def align(self) -> None:
        """Follow the state, after a rewind, a change of settings or the end of plan mode."""
        if self.bench.was_replaced:
            await self.bench.follow_folder()
            await self._restart_box()
        if self._recorded is not self._log.state.settings:
            await self._adopt(self._settings_with())
        await self.toolbox.load()
        self.toolbox.record()
        self.directing.install()
        if not self.bench.box_fits_mode:
            await self._restart_box()
        await align(self.bench, self.toolbox, self._model, self.models.profile(self._model))
        self._aligned = self.bench.mode

    def _settings_with(self, *layers: Layer) -> Settings:
        """The flags have been recorded by now, and must not undo later changes."""
        values = self.settings.values.items()
        passing = Layer("this run", {k: v for k, v in values if not REGISTRY[k].recorded})
        options = replace(self._options, layers=[passing, *layers])
        found = settings_of(self._services, self._log.state, self.bench.workspace, options)
        self._wishes = found.wishes
        return found.settings

    async def _adopt(self, settings: Settings) -> None:
        models, old = self._checked_models(settings), self.settings.values
        changed = [k for k in {*old, *settings.values} if old.get(k) != settings.values.get(k)]
        if any(key.startswith(("model.", "context.", "budget.")) for key in changed):
            await self.models.close()
            self.models, self._model = models, models.chosen
        self.settings = self.bench.settings = settings
        if any(key.startswith(_OF_THE_BOX) for key in changed):
            await self._restart_box()
        if any(key.startswith(_OF_THE_TOOLBOX) for key in changed):
            await self.toolbox.close()
        self.directing = Directing(self.bench, self.toolbox, self.models)
        self._record_settings()
        self._aligned = None

    async def _restart_box(self) -> None:
        await end_jobs(self.bench, "was killed when the sandbox was set up anew")
        await self.bench.close_box()

    async def obey(self, command: UserCommand | Set) -> None:
        from redea.engine import chores

        if isinstance(command, Set):
            self._log.take(command.id)
            try:
                await self._adopt(self._settings_with(Layer("The change", command.values)))
                await self.align()  # the next change may undo this one, and both must count
            except UsageError as error:
                self._log.record(Alert(str(error)))
        elif isinstance(command, Compact):
            await self.compactor.obey(command)
        elif isinstance(command, Shell):
            await chores.shell(self.bench, command)
        else:
            await chores.slash(self.bench, self.toolbox, command)

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for part in (self.models, self.bench, self.toolbox, self.toolbox.subagents):
                stack.push_async_callback(part.close)


def _require_program(log: Log, options: Options) -> None:
    state, session = log.state, log.session
    if state.parent_session and not options.lineage:
        raise UsageError(f"{session} is a subagent. Resume its parent, {state.parent_session}.")
    if log.ledger.task and not options.ceiling:
        raise UsageError(
            f"Session {session} runs on the fleet. Go on with `redea resume {session}`, "
            f"or here with `redea fork {session} -C DIR`."
        )
    if log.ledger.seq and state.workflow != (options.workflow.name if options.workflow else ""):
        what = f"the workflow `{state.workflow}`" if state.workflow else "no workflow"
        raise UsageError(
            f"Session {session} runs {what}. Resume it from the program that began it."
        )
    given = {tool.spec.name for tool in options.tools}
    if missing := [
        name for name in (state.epoch.functions if state.epoch else ()) if name not in given
    ]:
        raise UsageError(
            f"Session {session} uses these tools of the program that began it: "
            f"{', '.join(missing)}. Resume it from there, with those tools."
        )
