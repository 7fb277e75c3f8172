"""`@redea.remote`, which runs a function in the session's sandbox.

The sandbox has neither the user's file nor redea, and may have another version of Python. So a call
is packed as a *program*: JSON with the arguments, and the source of the function and of all that it
refers to. The session pipes that to `guest.py` in the sandbox, which prints the result.
"""

import ast
import asyncio
import builtins
import contextlib
import dis
import functools
import inspect
import json
import marshal
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any, cast

from redea.errors import UsageError
from redea.extensions import guest
from redea.extensions.calling import CURRENT_CHANNEL
from redea.extensions.declare import F, underlying_function
from redea.extensions.identity import closure_of
from redea.extensions.messages import Answer, RunRemote
from redea.sandbox.contract import Command, FileError, SandboxError
from redea.tools.contract import Context
from redea.tools.processes import describe_exit

_MAX_RESULT_BYTES = 8 << 20
# Reads the guest's source and runs it. The workspace joins the path only later, so a `json.py`
# there cannot break the guest.
_BOOTSTRAP = (
    "import sys;sys.path=[p for p in sys.path if p];import json;"
    "exec(json.loads(sys.stdin.readline()));main(sys.argv[1])"
)


def remote(function: F, /) -> F:
    """Run this function in the session's sandbox whenever a tool calls it.

    Its arguments and result are JSON. It may use modules, constants and the plain functions of
    its own file.
    """
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise UsageError(f"redea.remote takes a function made with `def`, not {function!r}.")
    _source(function.__code__)  # cached now, before anyone can edit the file

    def call(*args: Any, **kwargs: Any) -> Any:
        if (channel := CURRENT_CHANNEL.get(None)) is None:
            raise UsageError(
                f"`{function.__name__}` runs in a session's sandbox, so a tool must call it, "
                "directly or with asyncio.to_thread. Its `__wrapped__` runs it in this process."
            )
        inspect.signature(function).bind(*args, **kwargs)
        return _result(function.__name__, channel.ask(RunRemote(_program(function, args, kwargs))))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await asyncio.to_thread(call, *args, **kwargs)

    proxy = functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
    vars(proxy)["__redea_remote__"] = True
    return cast(F, proxy)


def calls_sync_remote(function: Any) -> bool:
    """Whether a function refers to a remote function that is not async."""
    plain = underlying_function(function)
    values = _references(plain).values() if inspect.isfunction(plain) else ()
    return any(_is_remote(value) and not inspect.iscoroutinefunction(value) for value in values)


async def run_in_sandbox(ctx: Context, program: str) -> Answer:
    """Run a program for the session, and return the guest's reply or why there is none."""
    marker, output = os.urandom(16).hex(), bytearray()

    async def keep(data: bytes) -> None:
        output.extend(data)
        del output[:-_MAX_RESULT_BYTES]

    ours = shlex.quote(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
    script = f'"$(command -v python3 || echo {ours})" -B -c {shlex.quote(_BOOTSTRAP)} {marker}'
    command = Command(script, ctx.workspace, {"REDEA_IDEMPOTENCY_KEY": ctx.key}, input="pipe")
    try:
        process = await ctx.sandbox.spawn(command, keep)
        try:
            with contextlib.suppress(FileError):  # it ended early, and its output says why
                await process.write(f"{_guest_source()}\n{program}\n".encode(), close=True)
            end = await process.exited()
        finally:
            with contextlib.suppress(SandboxError):
                await process.kill()
    except SandboxError as error:
        return Answer(error=str(error))
    _, found, reply = output.partition(marker.encode())
    if found:
        return Answer(reply.partition(b"\n")[0].decode(errors="replace"))
    if len(output) == _MAX_RESULT_BYTES and not end.status:
        limit = f"{_MAX_RESULT_BYTES >> 20} MiB"
        return Answer(error=f"it was larger than {limit}. Write it to a file instead.")
    last = output[-1000:].decode(errors="replace").strip()
    return Answer(error=f"its Python {describe_exit(end)}. {last}".strip())


@functools.cache
def _guest_source() -> str:
    return json.dumps(inspect.getsource(guest))


def _result(name: str, answer: Answer) -> Any:
    """Return the value in the guest's reply, or raise the exception that it reports."""
    if answer.error is not None:
        raise SandboxError(f"`{name}` gave no result: {answer.error}")
    try:
        reply = json.loads(answer.value, object_hook=guest.decode_path)
        if "value" in reply:
            return reply["value"]
        kind, message = str(reply["kind"]), f"{reply['message']} (from `{name}`, in the sandbox)"
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SandboxError(f"`{name}` gave a result that cannot be read.") from None
    raise _exception(kind, message)


def _exception(kind: str, message: str) -> Exception:
    """Rebuild an exception. A built-in one keeps its type, so that the tool can catch it."""
    known = getattr(builtins, kind, None)
    if isinstance(known, type) and issubclass(known, Exception):
        with contextlib.suppress(TypeError):  # some take more than a message
            return known(message)
    return RuntimeError(f"{kind}: {message}")


def _program(function: Any, args: Any, kwargs: Any) -> str:
    call = {"name": function.__name__, "args": args, "kwargs": kwargs}
    try:
        json.dumps(call, default=guest.encode_path)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The arguments of `{function.__name__}` must be JSON: {error}.") from None
    names: dict[str, Any] = {}
    _pack(function.__name__, function, function, names)
    words = {word for packed in names.values() for word in packed.pop("words", ())}
    for packed in names.values():
        if list(packed) == ["module"]:
            packed["submodules"] = list(_submodules(packed["module"], words))
    program = {**call, "names": names, "python": sys.version_info[:2]}
    return json.dumps(program, default=guest.encode_path)


def _pack(name: str, value: Any, root: Any, names: dict[str, Any]) -> None:
    """Add a value, and all that it refers to, to `names`. `root` is the remote function."""
    if name in names:
        return
    value = inspect.unwrap(value) if _is_remote(value) else value
    module = getattr(value, "__module__", None)
    if isinstance(value, ModuleType):
        names[name] = {"module": value.__name__}
    elif inspect.isfunction(value) and value.__globals__ is root.__globals__:
        code = value.__code__
        source = _source(code)
        names[name] = {
            "function": code.co_name,
            "source": source,
            "words": re.findall(r"\w+", source) if source else code.co_names,
            "bytecode": None if source else marshal.dumps(code).hex(),
            "defaults": _literal(f"a default of {name}", value.__defaults__, root),
            "kwdefaults": _literal(f"a default of {name}", value.__kwdefaults__, root),
        }
        for inner, member in _references(value).items():
            _pack(inner, member, root, names)
    elif module != root.__module__ and _is_importable(module, value):
        names[name] = {"module": module, "attribute": value.__name__}
    else:
        names[name] = {"literal": _literal(name, value, root)}


def _literal(name: str, value: Any, root: Any) -> Any:
    """Pack a constant. Raises UsageError for any other value."""
    if isinstance(value, re.Pattern):
        return {"pattern": repr((value.pattern, value.flags))}
    if isinstance(value, PurePath):
        return value
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    raise UsageError(
        f"`{root.__name__}` runs in the sandbox, and cannot take `{name}` along. It may use "
        "modules, what is imported from them, constants, and the plain functions of its file."
    )


@functools.cache
def _source(code: CodeType) -> str | None:
    """Return a function's source without decorators and defaults, which the guest cannot run."""
    try:
        source = inspect.getsource(code)
        indented = source[0] in " \t"  # dedenting would change the strings in it
        node: Any = ast.parse(f"if 1:\n{source}" if indented else source).body[0]
    except (OSError, SyntaxError):
        return None
    node = node.body[0] if indented else node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    node.decorator_list, node.args.defaults = [], []
    node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    return ast.unparse(node)


def _references(function: Any) -> dict[str, Any]:
    """Return the globals and closure variables that a function uses, by name."""
    module = function.__globals__
    used = {name: module[name] for name in _global_names(function.__code__) if name in module}
    return used | closure_of(function)


@functools.cache
def _global_names(code: CodeType) -> tuple[str, ...]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = [step.argval for step in dis.get_instructions(code) if step.opname in loads]
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return (*names, *(name for constant in inner for name in _global_names(constant)))


def _submodules(module: str, words: set[str]) -> Iterator[str]:
    """Yield the loaded submodules that the code mentions. `import a.b` binds only `a`."""
    for name in list(sys.modules):
        inner = name.removeprefix(f"{module}.")
        if inner != name and words.issuperset(inner.split(".")):
            yield name


def _is_importable(module: object, value: Any) -> bool:
    name = getattr(value, "__name__", None)
    loaded = sys.modules.get(module) if isinstance(module, str) else None
    return isinstance(name, str) and getattr(loaded, name, None) is value


def _is_remote(value: Any) -> bool:
    return inspect.isfunction(value) and hasattr(value, "__redea_remote__")
