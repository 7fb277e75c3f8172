"""Runs shell text that no model wrote: a person's own command, a check or the set-up."""

from collections.abc import Sequence
from typing import NamedTuple

from redea.context.truncation import clip
from redea.engine.call_context import HOST, CallContext
from redea.engine.runtime import Runtime
from redea.inference.contract import Delta
from redea.redaction.marks import ANY_ORIGIN
from redea.sandbox.contract import Command as ShellCommand
from redea.tools.bash import quote_for_shell
from redea.tools.contract import Refused
from redea.tools.processes import describe_exit
from redea.tools.settings import DEADLINE

_ROOM_FOR_NOTICE = 1000  # bytes, for the words around a command's output


class ScriptResult(NamedTuple):
    passed: bool
    output: str
    cwd: str  # in which it ended
    status: int | None = None  # none if it did not run


async def run_script(
    runtime: Runtime,
    script: str,
    cwd: str,
    intended: Sequence[str] = (),
    *,
    outside: bool = False,
    is_recorded: bool = True,
) -> ScriptResult:
    """Run shell text in the sandbox, or `outside`. No model wrote it, so no rule judges it.

    Its changes to the `intended` paths are the user's own, and need no approval. Unless it
    `is_recorded`, its changes are not the session's.
    """
    runtime.log.observer.delta(Delta("status", f"Running {script}"))
    ctx = CallContext(runtime, runtime.services.new_id(), origin=HOST if outside else ANY_ORIGIN)
    if is_recorded:
        await runtime.recording.scan_before_write()
    await runtime.secrets.learn(runtime.secrets.named_files([script], cwd))
    try:
        script = ctx.restore(script, quote_for_shell)  # the client has redacted what the user typed
        place = runtime.host if outside else runtime.sandbox
    except Refused as refusal:
        return ScriptResult(False, str(refusal), cwd)
    await runtime.log.commit()
    output = ctx.output()
    command = ShellCommand(script, cwd, deadline=runtime.settings[DEADLINE])
    try:
        process = await place.spawn(command, output.write, intended=intended)
        try:
            end = await process.exited()
        finally:
            await process.kill()
            if is_recorded:
                await runtime.recording.scan("call", untouched=place.untouched)
        output.finish()
    finally:
        output.discard()
    passed = not (end.status or end.ended_by)
    await runtime.secrets.learn()
    text = ctx.redactor.text(output.take().rstrip("\n"))
    text += "" if passed else f"\n[The command {describe_exit(end)}.]"
    text = clip(text, runtime.output_budget - _ROOM_FOR_NOTICE).strip()
    return ScriptResult(passed, text, end.cwd or cwd, end.status)
