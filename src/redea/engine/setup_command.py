"""Runs `setup.command`, which installs what a fresh copy of the files lacks."""

from redea.config.declarations import SETUP
from redea.engine.inbox import run_script
from redea.engine.runtime import Runtime
from redea.errors import EnvironmentFault, RedeaError
from redea.session.events import Notice, SetupEnded, SetupStarted

_NOT_FOUND = 127  # the shell's status for a program that it cannot find
_TOPIC = "setup"


def needs_setup(runtime: Runtime) -> bool:
    """Whether the command has yet to run in these files, and can run now."""
    command, last = runtime.settings[SETUP], runtime.log.ledger.setup
    if (
        not command
        or runtime.parent
        or runtime.mode == "read-only"
        or not runtime.has_builtin_tools
    ):
        return False
    if last and last.command == command:
        return not (last.passed or last.is_left_to_model)
    # The user's own folder is set up already, and a settings file should not have that redone.
    return _has_own_files(runtime) or runtime.settings.origin(SETUP).kind == "caller"


def _has_own_files(runtime: Runtime) -> bool:
    return bool(runtime.files.is_isolated or runtime.files.scratch)


async def run_setup(runtime: Runtime) -> None:
    """Run the command. Raises if it fails, unless the model's own changes may be the cause."""
    log, now, command = runtime.log, runtime.services.now, runtime.settings[SETUP] or ""
    shown, began = runtime.redactor.text(command), now()
    log.record(SetupStarted(shown))
    ran = await run_script(
        runtime, command, runtime.files.path, is_recorded=not _has_own_files(runtime)
    )
    lacks_program = ran.status == _NOT_FOUND
    has_changes = log.ledger.has_been_set_up and bool(log.ledger.file_change_count)
    is_left_to_model = not (ran.passed or lacks_program) and has_changes
    log.record(SetupEnded(command, ran.passed, ran.output, now() - began, is_left_to_model))
    if ran.passed:
        log.record(Notice(f"The workspace has been set up with `{shown}`.", _TOPIC))
    elif is_left_to_model:
        log.record(Notice(f"The set-up `{shown}` fails with your changes:\n{ran.output}", _TOPIC))
    else:
        text = f"The set-up `{shown}` failed, so the model was not asked:\n{ran.output}"
        if lacks_program:
            raise EnvironmentFault("program", f"{text}\nInstall the program that it needs.")
        raise RedeaError(f"{text}\nMend that and resume, or resume with --set {SETUP.key}=…")
