"""Runs `setup.command`, which installs what a fresh copy of the files lacks."""

import os
import re
import shlex

from redea.config.declarations import SETUP
from redea.engine.history.changes import EVERYTHING, since
from redea.engine.runtime import Runtime
from redea.engine.scripts import run_script
from redea.errors import EnvironmentFault, RedeaError
from redea.policy.partial_words import is_known
from redea.policy.shell.analysis import analyse
from redea.session.events import Notice, SetupEnded, SetupStarted
from redea.text import abridged
from redea.workspace.paths import decode_path

_NOT_FOUND = 127  # the shell's status for a program that it cannot find
_TOPIC = "setup"
_UNTRACKED = "git ls-files -z --others --exclude-standard --directory --no-empty-directory"
_MODIFIED = "git ls-files -z --modified"
_IGNORE = "cat >> .git/info/exclude"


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
    has_changes = log.ledger.has_been_set_up and bool(log.ledger.file_change_count)
    # npm and make pass this status on, as when the model has removed a package that they run.
    lacks_program = ran.status == _NOT_FOUND and not (
        has_changes and await _has_programs(runtime, command)
    )
    is_left_to_model = not (ran.passed or lacks_program) and has_changes
    made = await _keep_out_of_commits(runtime) if log.ledger.task else ""
    log.record(SetupEnded(command, ran.passed, ran.output, now() - began, is_left_to_model))
    if ran.passed:
        log.record(Notice(f"The workspace has been set up with `{shown}`.{made}", _TOPIC))
    elif is_left_to_model:
        log.record(Notice(f"The set-up `{shown}` fails with your changes:\n{ran.output}", _TOPIC))
    else:
        text = f"The set-up `{shown}` failed, so the model was not asked:\n{ran.output}"
        if lacks_program:
            raise EnvironmentFault("program", f"{text}\nInstall the program that it needs.")
        raise RedeaError(f"{text}\nMend that and resume, or set another {SETUP.key}.")


async def _has_programs(runtime: Runtime, command: str) -> bool:
    """Whether the sandbox has each program that the command itself names."""
    words = (x.words[0] for x in analyse(command, runtime.files.path).commands if x.words)
    names = [word for word in words if is_known(word) and "/" not in word]
    return await runtime.place.succeeds(f"type -- {shlex.join(['type', *names])}")


async def _keep_out_of_commits(runtime: Runtime) -> str:
    """Have git ignore the new files that are not the model's, which `git add -A` would take.

    Returns what the model should know of those, and of tracked files that the set-up changed.
    """
    log, place = runtime.log, runtime.place
    await log.commit()
    changes = (await since(runtime.services.store, log.session, 0, EVERYTHING)).own.values()
    own = [f"{decode_path(x.path)}/" for x in changes if x.is_of_a_file and not x.ignored]

    def is_not_own(path: str) -> bool:
        return not any(one.startswith(f"{path.rstrip('/')}/") for one in own)

    new = [path for path in await place.paths(_UNTRACKED) if is_not_own(path) and "\n" not in path]
    patterns = "".join("/" + re.sub(r"[*?\[\\ ]", r"\\\g<0>", path) + "\n" for path in new)
    text = ""
    if new and await place.run(_IGNORE, os.fsencode(patterns)) is not None:
        text += f" Git now ignores what that made: {', '.join(abridged(new, 10))}."
    if changed := list(filter(is_not_own, await place.paths(_MODIFIED))):
        text += (
            f" Leave its changes to these out of your commits: {', '.join(abridged(changed, 10))}."
        )
    return text
