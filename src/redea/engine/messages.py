"""Completes a user's message before the model gets it: with hooks, and a command's references."""

import os

from redea.context.truncation import clip
from redea.engine.hooks import Hooks
from redea.engine.runtime import Runtime
from redea.engine.scripts import run_script
from redea.errors import RedeaError
from redea.files import decode
from redea.project.commands import name_and_argument
from redea.sandbox.contract import FileError
from redea.session.events import MessageChecked, Notice, UserMessage
from redea.tools.contract import Refused

_MAX_FILE_BYTES = 1 << 20


async def check_message(runtime: Runtime, message: UserMessage) -> None:
    """Record whether the message may be sent, and what it refers to."""
    refusal = await Hooks(runtime).prompt(message.seq, message.text)
    from_server = ""
    if not refusal and message.references == (message.text,) and (mcp := runtime.plugins.mcp):
        try:
            from_server = await mcp.prompt(*name_and_argument(message.text))
        except (RedeaError, Refused) as error:
            refusal = runtime.redactor.text(str(error))
    # It is committed before a command runs, so a crash never repeats one.
    runtime.log.record(MessageChecked(message.seq, refusal))
    if from_server:
        text = runtime.redactor.text(from_server)
        runtime.log.record(Notice(f"The user's command stands for this prompt:\n{text}"))
    for reference in (x for x in message.references if x[0] in "!@" and not refusal):
        look_up = _output if reference.startswith("!") else _content
        if text := await look_up(runtime, reference[1:]):
            runtime.log.record(Notice(text))


async def _output(runtime: Runtime, script: str) -> str:
    if reason := runtime.permissions.objection_to(script):
        return f"`{script}` in the user's message was not run. {reason}"
    output = (await run_script(runtime, script, runtime.files.path)).output
    return f"`{script}` in the user's message printed:\n{output or '(nothing)'}"


async def _content(runtime: Runtime, name: str) -> str:
    """A word such as @team names no file, and so adds nothing."""
    path = os.path.join(runtime.files.path, os.path.expanduser(name))
    try:
        found = await runtime.sandbox.look(path, limit=_MAX_FILE_BYTES)
    except FileError as error:
        return f"@{name} in the user's message was not read. {error}"
    if found.kind != "file":
        return ""
    verdict = runtime.permissions.judge_files("read", reads=(found.path,))
    if verdict.decision != "allow" or not found.data or b"\0" in found.data:
        return f"@{name} in the user's message was not read. {verdict.reason}"
    await runtime.secrets.learn([found.path])
    text = clip(runtime.redactor.text(decode(found.data)), runtime.output_budget)
    return f"@{name} in the user's message holds:\n{text}"
