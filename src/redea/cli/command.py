"""What every command shares: its arguments, its settings and its store."""

import argparse
import asyncio
import contextlib
import functools
import io
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from redea.config.loading import REGISTRY
from redea.config.paths import find_paths
from redea.directors.builtin import SCHEMA
from redea.engine.opening import check_id
from redea.engine.world import Services, open_store
from redea.errors import UsageError
from redea.extensions.settings import EXTENSIONS
from redea.files import decode, read_settings_file
from redea.journal.contract import Store
from redea.sandbox.settings import ADD_DIRS
from redea.settings.declare import Setting
from redea.settings.layers import Layer, Typed, choices, is_list, merge
from redea.text import safe

Arguments = argparse.Namespace
Argument = tuple[tuple[str, ...], dict[str, Any]]

_BREAKS_LINES = "[\x7f-\x9f\u2028\u2029]"


class Command(Struct, frozen=True):
    work: Callable[[Arguments], Awaitable[int]]
    arguments: Sequence[Argument]


def argument(*names: str, **options: Any) -> Argument:
    return names, options


def command(*arguments: Argument) -> Callable[[Callable[[Arguments], Awaitable[int]]], Command]:
    return lambda work: Command(work, arguments)


def _flag(setting: Setting[Any], flag: str) -> Argument:
    shared = {"dest": setting.key, "help": setting.description.replace("%", "%%")}
    if setting.type is bool:
        return argument(flag, action="append_const", const="true", **shared)
    metavar = setting.metavar or "|".join(choices(setting))
    return argument(flag, action="append", metavar=metavar, **shared)


SESSION = argument("id", metavar="ID", help="the session, or the start of its id")
SESSION_OR_LAST = (
    argument("id", nargs="?", metavar="ID", help="the session, or the start of its id"),
    argument("--last", action="store_true", help="the latest session in this workspace"),
)
JSON = argument("--json", action="store_true", help="print JSON")
WORKSPACE = argument("-C", "--workspace", metavar="DIR", help="the folder to work in")
SETTING_FLAGS = [_flag(setting, setting.flag) for setting in REGISTRY.values() if setting.flag]
_SET = argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting")


def parser_for(name: str, summary: str, chosen: Command) -> argparse.ArgumentParser:
    # Without a width, argparse imports three compression libraries to ask the terminal for one.
    layout = functools.partial(argparse.HelpFormatter, width=80)
    parser = argparse.ArgumentParser(
        f"redea {name}".strip(), description=summary, allow_abbrev=False, formatter_class=layout
    )
    for names, options in (*chosen.arguments, _SET):
        parser.add_argument(*names, **options)
    return parser


def invoke(name: str, summary: str, chosen: Command, words: list[str]) -> int:
    parser = parser_for(name, summary, chosen)
    args, rest = parser.parse_known_args(words)
    if rest:  # the slower parser lets a prompt follow flags, but loses the meaning of `--`
        args = parser.parse_args(words) if "--" in words else parser.parse_intermixed_args(words)
    args.layers = _layers(args)
    merge(REGISTRY, args.layers)  # a mistake is reported even by a command that needs no setting
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    async def work() -> int:
        return await chosen.work(args)

    return asyncio.run(work())


def _layers(args: Arguments) -> list[Layer]:
    layers = []
    for pair in args.set:
        key, equals, text = pair.partition("=")
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, such as context.window=20000, not `{pair}`.")
        layers.append(Layer("--set", {key.strip(): Typed(text_of(text))}))
    for setting in REGISTRY.values():
        if setting.flag and (given := vars(args).get(setting.key)):
            if setting in (ADD_DIRS, EXTENSIONS):
                given = [os.path.abspath(os.path.expanduser(path)) for path in given]
            chosen = given if is_list(setting) else Typed(text_of(given[-1]))
            value = _schema(given[-1]) if setting is SCHEMA else chosen
            layers.append(Layer(setting.flag, {setting.key: value}))
    return layers


def _schema(path: str) -> object:
    if (data := read_settings_file(Path(path).expanduser())) is None:
        raise UsageError(f"--schema takes a file that holds a JSON Schema, and {path} is no file.")
    try:
        return msgspec.json.decode(decode(data))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"--schema: {path} is not valid JSON: {error}.") from None


def text_of(word: str) -> str:
    """An argument as text, even if the shell's encoding is not ours."""
    return word if word.isprintable() else decode(os.fsencode(word))


@contextlib.asynccontextmanager
async def opened() -> AsyncIterator[Services]:
    paths = find_paths(os.environ)
    store = await open_store(paths, os.environ)
    try:
        yield Services(store, paths, dict(os.environ))
    finally:
        await store.close()


async def find_session(store: Store, given: str) -> str:
    if await store.head(check_id(given)):
        return given
    matches = [found.id for found in await store.sessions() if found.id.startswith(given)]
    if len(matches) == 1 and len(given) >= 4 and re.fullmatch("[0-9a-f]{12}", matches[0]):
        return matches[0]
    advice = (
        f"Did you mean {' or '.join(matches[:3])}?" if matches else "`redea sessions` lists them."
    )
    raise UsageError(f"There is no session {given}. {advice}")


async def chosen_session(store: Store, given: str | None, last: bool, folder: str = ".") -> str:
    if last == (given is not None):
        raise UsageError("Give either a session's ID or --last. `redea sessions` lists them.")
    if given is not None:
        return await find_session(store, given)
    from redea.engine.listing import latest

    workspace = os.path.realpath(folder)
    if not (here := await latest(store, workspace)):
        raise UsageError(f"No session has worked in {workspace}. `redea sessions` lists them all.")
    return here[0].id


def as_json(value: object) -> str:
    """One line, whatever a reader takes for a line break, and harmless on a terminal."""
    text = msgspec.json.encode(value).decode()
    return re.sub(_BREAKS_LINES, lambda found: f"\\u{ord(found[0]):04x}", text)


def say(text: str) -> None:
    print(safe(text))


def warn(*lines: str) -> None:
    for line in lines:
        print(safe(line), file=sys.stderr)


def remark(line: str) -> None:
    """For a process that lasts, and so must outlive whoever reads its standard error."""
    with contextlib.suppress(OSError):
        print(safe(line), file=sys.stderr, flush=True)
