"""Carries out what a person asks for between steps: `!` and `/` commands, compaction, settings."""

from redea.context.truncation import clip
from redea.engine.calls import CallContext
from redea.engine.compaction import Compactor
from redea.engine.runtime import Runtime
from redea.errors import RedeaError
from redea.inference.contract import Delta
from redea.project.markdown import SlashCommand, expand, find_commands
from redea.sandbox.contract import Command as ShellCommand
from redea.sandbox.contract import FileError
from redea.session.commands import Compact, Resume, Set, Shell, Slash, UserCommand
from redea.session.events import Alert, Learned, Notice, UserMessage
from redea.session.facts import Moved
from redea.tools.processes import describe_exit
from redea.tools.settings import DEADLINE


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


async def run_script(runtime: Runtime, script: str, cwd: str) -> tuple[bool, str, str]:
    """Run shell text in the sandbox. No model wrote it, so no rule judges it.

    Returns whether it passed, its output, and the folder that it ended in.
    """
    runtime.log.observer.delta(Delta("status", f"Running {script}"))
    runtime.learn_secrets()
    await runtime.recording.look_before()
    await runtime.log.commit()
    output = CallContext(runtime, runtime.services.new_id()).output()
    command = ShellCommand(script, cwd, deadline=runtime.settings[DEADLINE])
    try:
        process = await runtime.sandbox.spawn(command, output.write)
        try:
            end = await process.exited()
        finally:
            await process.kill()
            await runtime.recording.look("call")
        output.finish()
    finally:
        output.discard()
    passed = not (end.status or end.ended_by)
    text = runtime.redactor.text(output.take().rstrip("\n"))
    text += "" if passed else f"\n[The command {describe_exit(end)}.]"
    return passed, clip(text, runtime.output_budget - 1000).strip(), end.cwd or cwd


async def _run_shell(runtime: Runtime, command: Shell) -> None:
    log, workspace = runtime.log, runtime.files.path
    if "\0" in command.command:
        log.record(Alert("A command cannot hold a NUL character, so it was not run."))
        return
    script = runtime.redactor.text(command.command)
    log.record(Alert(f"{command.actor} runs: {script}", command=script))
    try:
        _, text, cwd = await run_script(runtime, command.command, log.state.cwd)
        if cwd != log.state.cwd:
            log.record(Learned((Moved(cwd),)))
            text = f"{text}\n[The working directory is now {cwd}.]".lstrip()
    except FileError as error:  # the working directory is gone
        log.record(Learned((Moved(workspace),)))
        text = f"{error} The working directory is {workspace} again."
    text = text or "(no output)"
    log.record(Notice(f"The user ran `{script}`:\n{text}", shown=True, command_output=text))


def command_files(runtime: Runtime) -> dict[str, SlashCommand]:
    """The slash commands that Markdown files define, by name."""
    paths = runtime.services.paths
    return find_commands(runtime.files.root, paths.home, paths.config)


async def _run_slash(runtime: Runtime, command: Slash) -> None:
    """Run an extension's command or expand a file's. Either can make the user's next message."""
    if command.name in runtime.plugins.offer.commands:
        prompt = await _run_extension_command(runtime, command)
    elif found := command_files(runtime).get(command.name):
        prompt = expand(found, command.argument)
    else:
        runtime.log.record(Alert(f"There is no command /{command.name}."))
        return
    if not prompt.strip():
        return
    if not runtime.log.state.running:
        resume = Resume({}, id=f"{command.id} resume", actor=command.actor)
        await runtime.services.store.send(runtime.log.session, resume, {})
    runtime.log.record(UserMessage(runtime.redactor.text(prompt), actor=command.actor))


async def _run_extension_command(runtime: Runtime, command: Slash) -> str:
    """Returns the prompt that the command makes, which is empty if it makes none or fails."""
    log, extensions = runtime.log, runtime.plugins.extensions
    assert extensions is not None
    await log.commit()
    try:
        ctx = CallContext(runtime, command.id)
        outcome = await extensions.command(ctx, command.name, command.argument)
    except RedeaError as error:
        log.record(Alert(runtime.redactor.text(str(error))))
        return ""
    if outcome.facts:
        log.record(Learned(outcome.facts))
    failed = outcome.status != "ok"
    for alert in [*outcome.alerts, *([outcome.text] if failed else [])]:
        log.record(Alert(runtime.redactor.text(alert)))
    return "" if failed else outcome.text
