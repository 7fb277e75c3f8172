"""What a person can have done between steps, other than by asking the model."""

from redea.context.truncation import clip
from redea.engine.bench import Bench
from redea.engine.call_context import CallContext
from redea.engine.toolbox import Toolbox
from redea.errors import RedeaError
from redea.inference.contract import Delta
from redea.project.markdown import expand, find_commands
from redea.sandbox.contract import Command, FileError
from redea.session.commands import Shell, Slash
from redea.session.events import Alert, Learned, Notice, UserMessage
from redea.session.facts import Moved
from redea.tools.processes import describe_exit
from redea.tools.settings import DEADLINE


async def run_command(bench: Bench, script: str, cwd: str) -> tuple[bool, str, str]:
    """A command that no model wrote, so no rule judges it.

    Returns whether it passed, its output, and the folder that it ended in.
    """
    bench.log.observer.delta(Delta("status", f"Running {script}"))
    bench.learn_secrets()
    await bench.look_before()
    await bench.log.commit()
    output = CallContext(bench, bench.services.new_id()).output()
    command = Command(script, cwd, deadline=bench.settings[DEADLINE])
    try:
        process = await bench.sandbox.spawn(command, output.write)
        try:
            end = await process.exited()
        finally:
            await process.kill()
            await bench.recording.look("call")
        output.finish()
    finally:
        output.discard()
    passed = not (end.status or end.ended_by)
    text = bench.redactor.text(output.take().rstrip("\n"))
    text += "" if passed else f"\n[The command {describe_exit(end)}.]"
    return passed, clip(text, bench.budget - 1000).strip(), end.cwd or cwd


async def shell(bench: Bench, command: Shell) -> None:
    log = bench.log
    log.take(command.id)  # committed before it runs, so a crash never repeats it
    if "\0" in command.command:
        log.record(Alert("A command cannot hold a NUL character, so it was not run."))
        return
    script = bench.redactor.text(command.command)
    log.record(Alert(f"{command.actor} runs: {script}", command=script))
    try:
        _, text, cwd = await run_command(bench, command.command, log.state.cwd)
        if cwd != log.state.cwd:
            log.record(Learned((Moved(cwd),)))
            text = f"{text}\n[The working directory is now {cwd}.]".lstrip()
    except FileError as error:  # the working directory is gone
        log.record(Learned((Moved(bench.workspace),)))
        text = f"{error} The working directory is {bench.workspace} again."
    said = f"The user ran `{script}`:\n{text or '(no output)'}"
    log.record(Notice(said, shown=True))


def slash_commands(bench: Bench, toolbox: Toolbox) -> dict[str, str]:
    """Each name, and what it does."""
    places = bench.services.paths
    files = find_commands(bench.root, places.home, places.config)
    described = {name: command.description for name, command in files.items()}
    return described | dict(toolbox.offer.commands if toolbox.offer else {})


async def slash(bench: Bench, toolbox: Toolbox, command: Slash) -> None:
    log, places = bench.log, bench.services.paths
    log.take(command.id)
    if bench.extensions and toolbox.offer and command.name in toolbox.offer.commands:
        await log.commit()
        try:
            ctx = CallContext(bench, command.id)
            outcome = await bench.extensions.command(ctx, command.name, command.argument)
        except RedeaError as error:
            log.record(Alert(bench.redactor.text(str(error))))
            return
        if outcome.facts:
            log.record(Learned(outcome.facts))
        failed = outcome.status != "ok"
        for alert in [*outcome.alerts, *([outcome.text] if failed else [])]:
            log.record(Alert(bench.redactor.text(alert)))
        prompt = "" if failed else outcome.text
    elif found := find_commands(bench.root, places.home, places.config).get(command.name):
        prompt = expand(found, command.argument)
    else:
        log.record(Alert(f"There is no command /{command.name}."))
        return
    if prompt.strip():
        log.record(UserMessage(bench.redactor.text(prompt), actor=command.actor))
