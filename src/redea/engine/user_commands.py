"""Carries out what a person asks for between two steps.

That is a message, a `!` or `/` command, a compaction, or a change of settings.
"""

import re

from msgspec.structs import replace

from redea.config.declarations import FOREIGN_FILES, STANDALONE
from redea.engine.call_context import CallContext
from redea.engine.compaction import Compactor
from redea.engine.runtime import Runtime
from redea.engine.scripts import run_script
from redea.errors import RedeaError
from redea.hooks.settings import HOOKS
from redea.project.commands import SlashCommand, expand, find_commands, references
from redea.project.root import project_folders
from redea.redaction.marks import ANY_ORIGIN
from redea.sandbox.contract import FileError
from redea.session.changes import Moved
from redea.session.commands import Compact, Resume, Set, Shell, Slash, UserCommand
from redea.session.events import Alert, Learned, Notice, UserMessage
from redea.session.schedule import resume_id
from redea.tools.contract import Refused


def expand_command(
    runtime: Runtime, found: SlashCommand, argument: str
) -> tuple[str, tuple[str, ...]]:
    """A command's prompt and its references."""
    text = expand(found, argument)
    if found.unused_limits:
        keys = " and ".join(found.unused_limits)
        runtime.log.record(Alert(f"Not in force from {found.path}: its {keys}."))
    return text, references(found, argument)


def record_message(runtime: Runtime, message: UserMessage) -> None:
    redact, hooks = runtime.secrets.redactor_for(ANY_ORIGIN).text, runtime.settings[HOOKS]
    has_hooks = not runtime.parent and any(hook.event == "UserPromptSubmit" for hook in hooks)
    referred = tuple(map(redact, message.references)) if runtime.has_builtin_tools else ()
    needs_check = has_hooks or bool(referred)
    runtime.log.record(
        replace(message, text=redact(message.text), references=referred, needs_check=needs_check)
    )


async def run_user_command(runtime: Runtime, command: UserCommand | Set) -> None:
    """Take the command from the inbox and carry it out."""
    log = runtime.log
    if isinstance(command, Compact):
        await Compactor(runtime.services, log, runtime.settings, runtime.models).run(command)
        return
    log.take(command.id)  # committed before it runs, so a crash never repeats it
    if isinstance(command, Shell):
        await _run_shell(runtime, command)
    elif isinstance(command, Slash):
        await _run_slash(runtime, command)
    else:
        try:
            runtime.change_settings(command.values)
        except RedeaError as error:
            log.record(Alert(str(error)))


async def _run_shell(runtime: Runtime, command: Shell) -> None:
    log, workspace = runtime.log, runtime.files.path
    if "\0" in command.command:
        log.record(Alert("A command cannot hold a NUL character, so it was not run."))
        return
    script = runtime.redactor.text(command.command)
    where = " outside the sandbox" * command.outside
    log.record(Alert(f"{command.actor} runs{where}: {script}", command=script))
    try:
        intended = runtime.permissions.intended_by(command.actor, command.command)
        pushes = await runtime.pushes_in(script, log.state.cwd)
        with runtime.access.approved(command.id, pushes, by_person=True):  # by typing them
            _, text, cwd, _ = await run_script(
                runtime, command.command, log.state.cwd, intended, outside=command.outside
            )
        if cwd != log.state.cwd and not command.outside:
            log.record(Learned((Moved(cwd),)))
            text = f"{text}\n[The working directory is now {cwd}.]".lstrip()
    except FileError as error:  # the working directory is gone
        log.record(Learned((Moved(workspace),)))
        text = f"{error} The working directory is {workspace} again."
    text = text or "(no output)"
    log.record(Notice(f"The user ran `{script}`{where}:\n{text}", shown=True, command_output=text))


def command_files(runtime: Runtime) -> dict[str, SlashCommand]:
    """The slash commands that Markdown files define, by name."""
    if runtime.settings[STANDALONE]:
        return {}
    paths = runtime.services.paths
    files = runtime.files
    where = files.project if project_folders(files.project, paths.home)[1:] else files.root
    return find_commands(where, paths.home, paths.config, foreign=runtime.settings[FOREIGN_FILES])


async def _run_slash(runtime: Runtime, command: Slash) -> None:
    """Run an extension's command or expand a file's. Either can make the user's next message."""
    if command.name == "publish":
        try:
            if not re.fullmatch(r"\s*[0-9]{1,5}\s*", command.argument):
                raise FileError("Give one port, as in /publish 3000.")
            await runtime.sandbox.publish(int(command.argument))
        except FileError as error:
            runtime.log.record(Alert(str(error)))
        return
    referred: tuple[str, ...] = ()
    if command.name.startswith("mcp__") and runtime.plugins.mcp:
        referred = (prompt := f"/{command.name} {command.argument}".strip(),)
    elif command.name in runtime.plugins.provided.commands:
        prompt = await _run_extension_command(runtime, command)
    elif (found := command_files(runtime).get(command.name)) and not found.flaw:
        prompt, referred = expand_command(runtime, found, command.argument)
    else:
        runtime.log.record(Alert(found.flaw if found else f"There is no command /{command.name}."))
        return
    if not prompt.strip():
        return
    if not runtime.log.state.running:
        resume = Resume({}, id=resume_id(command.id), actor=command.actor)
        await runtime.services.store.send(runtime.log.session, resume, {})
    record_message(runtime, UserMessage(prompt, (), command.actor, referred))


async def _run_extension_command(runtime: Runtime, command: Slash) -> str:
    """Returns the prompt that the command makes, which is empty if it makes none or fails."""
    log, extensions = runtime.log, runtime.plugins.extensions
    assert extensions is not None
    await log.commit()
    try:
        ctx = CallContext(runtime, command.id)
        outcome = await extensions.command(ctx, command.name, ctx.restore(command.argument))
    except (RedeaError, Refused) as error:
        log.record(Alert(runtime.redactor.text(str(error))))
        return ""
    if outcome.facts:
        log.record(Learned(outcome.facts))
    failed = outcome.status != "ok"
    for alert in [*outcome.alerts, *([outcome.text] if failed else [])]:
        log.record(Alert(runtime.redactor.text(alert)))
    return "" if failed else outcome.text
