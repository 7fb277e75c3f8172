"""The session's half of `@redea.remote`: running the program in its sandbox."""

import contextlib
import functools
import json
import os
import shlex
import sys
from pathlib import Path

from redea.extensions.messages import Answer
from redea.sandbox.contract import Command, FileError, SandboxError
from redea.tools.contract import Context
from redea.tools.processes import describe_exit

_RESULT = 8 << 20
# The workspace joins the path only later, so a `json.py` in it cannot break the guest.
_BOOT = (
    "import sys;sys.path=[p for p in sys.path if p];import json;"
    "exec(json.loads(sys.stdin.readline()));main(sys.argv[1])"
)


@functools.cache
def _guest() -> bytes:
    return json.dumps(Path(__file__).with_name("guest.py").read_text()).encode()


async def run_in_box(ctx: Context, program: str) -> Answer:
    mark, kept = os.urandom(16).hex(), bytearray()

    async def keep(data: bytes) -> None:
        kept.extend(data)
        del kept[:-_RESULT]

    ours = shlex.quote(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
    script = f'"$(command -v python3 || echo {ours})" -B -c {shlex.quote(_BOOT)} {mark}'
    command = Command(script, ctx.workspace, {"REDEA_IDEMPOTENCY_KEY": ctx.key}, input="pipe")
    try:
        process = await ctx.sandbox.spawn(command, keep)
        try:
            with contextlib.suppress(FileError):  # it ended early, and its output says why
                await process.write(b"%s\n%s\n" % (_guest(), program.encode()), close=True)
            end = await process.exited()
        finally:
            with contextlib.suppress(SandboxError):
                await process.kill()
    except SandboxError as error:
        return Answer(lost=str(error))
    _, found, reply = kept.partition(mark.encode())
    if found:
        return Answer(reply.partition(b"\n")[0].decode(errors="replace"))
    if len(kept) == _RESULT and not end.status:
        return Answer(lost=f"it was larger than {_RESULT >> 20} MiB. Write it to a file instead.")
    last = kept[-1000:].decode(errors="replace").strip()
    return Answer(lost=f"its Python {describe_exit(end)}. {last}".strip())
