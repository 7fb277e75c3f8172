"""What all commands share: how one is declared, its common arguments, and how it prints."""

import argparse
import asyncio
import contextlib
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from redea.cli.foreign_flags import refuse_foreign_flags
from redea.cli.table import COMMANDS, TERMINAL
from redea.config.loading import REGISTRY, configure, from_layers
from redea.config.options import check_session_id, check_workspace
from redea.config.paths import find_paths
from redea.directors.builtin import SCHEMA
from redea.errors import UsageError
from redea.extensions.settings import EXTENSIONS
from redea.files import decode, read_settings_file
from redea.inference.answers import enforces_nothing
from redea.nested import parse_json, without_comments
from redea.sandbox.settings import ADD_DIRS
from redea.service.local import LocalClient
from redea.settings.declare import Setting, Settings
from redea.settings.layers import Layer, Typed, choices, is_list
from redea.text import safe

Arguments = argparse.Namespace
Argument = tuple[tuple[str, ...], dict[str, Any]]

_CONTROLS_AND_SEPARATORS = "[\x7f-\x9f\u2028\u2029]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(safe(message))  # it quotes the arguments


class Command(Struct, frozen=True):
    """A function, and the arguments that it takes on the command line."""

    work: Callable[[Arguments], Coroutine[None, None, int]]
    arguments: Sequence[Argument]

    def parser(self) -> argparse.ArgumentParser:
        name = self.work.__name__.rstrip("_")
        prog = f"redea {name}" if name in COMMANDS else "redea"
        if name == "print":  # which is `run` with more flags
            name, prog = "run", "redea -p"
        parser = _Parser(
            prog,
            description=COMMANDS.get(name, TERMINAL)[1],
            allow_abbrev=False,
            formatter_class=functools.partial(argparse.HelpFormatter, width=80),
        )
        for names, options in (*self.arguments, _SET):
            parser.add_argument(*names, **options)
        return parser

    def invoke(self, words: list[str]) -> int:
        """Parse the arguments, run the command, and return its exit status."""
        parser = self.parser()
        program: list[str] = []
        if PROGRAM in self.arguments and "--" in words:  # argparse loses it after a flag
            words, program = words[: words.index("--")], words[words.index("--") + 1 :]
        args, rest = parser.parse_known_args(words)
        refuse_foreign_flags(rest)
        if rest:  # intermixed parsing lets a prompt follow flags, but loses the meaning of `--`
            args = (
                parser.parse_args(words) if "--" in words else parser.parse_intermixed_args(words)
            )
        if program:
            args.program += program
        args.layers = _layers(args)
        from_layers(*args.layers)  # a mistake is reported even by a command that needs no setting
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        return asyncio.run(self.work(args))


def argument(*names: str, **options: Any) -> Argument:
    """The arguments for `ArgumentParser.add_argument`."""
    return names, options


def command(
    *arguments: Argument,
) -> Callable[[Callable[[Arguments], Coroutine[None, None, int]]], Command]:
    """A decorator that makes a function a command with these arguments."""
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
PROGRAM = argument("program", nargs="*", metavar="COMMAND", help="what to run, after --")
SETTING_FLAGS = [_flag(setting, setting.flag) for setting in REGISTRY.values() if setting.flag]
_SET = argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting")


def _layers(args: Arguments) -> list[Layer]:
    """The settings that `--set` and the other flags give."""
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
        schema = parse_json(without_comments(decode(data)))
    except ValueError as error:
        raise UsageError(f"--schema: {path} is not valid JSON: {error}.") from None
    if isinstance(schema, dict) and enforces_nothing(schema):
        raise UsageError(
            f"--schema: {path} has no keyword of JSON Schema, so any answer would fit it. "
            'A schema looks like {"type": "object", "properties": {…}}.'
        )
    return schema


def text_of(word: str) -> str:
    """A command-line argument as text, even if the shell's encoding is not UTF-8."""
    return word if word.isprintable() else decode(os.fsencode(word))


async def find_session(client: LocalClient, given: str) -> str:
    """The session with this id, or the one generated id that starts with it."""
    if await client.head(check_session_id(given)):
        return given
    matches = [name for name in await client.session_ids() if name.startswith(given)]
    if len(matches) == 1 and len(given) >= 4 and re.fullmatch("[0-9a-f]{12}", matches[0]):
        return matches[0]
    advice = (
        f"Did you mean {' or '.join(matches[:3])}?" if matches else "`redea sessions` lists them."
    )
    raise UsageError(f"There is no session {given}. {advice}")


async def chosen_session(
    client: LocalClient, given: str | None, last: bool, folder: str = "."
) -> str:
    """The session that ID names, or with --last the latest one in this folder."""
    if last == (given is not None):
        raise UsageError("Give either a session's ID or --last. `redea sessions` lists them.")
    if given is not None:
        return await find_session(client, given)
    workspace = os.path.realpath(folder)
    for row in await client.sessions(workspace):
        if row.workspace == workspace:
            return row.id
    raise UsageError(f"No session has worked in {workspace}. `redea sessions` lists them all.")


def as_json(value: object) -> str:
    """JSON that is one line for any reader, and harmless on a terminal."""
    text = msgspec.json.encode(value).decode()
    return re.sub(_CONTROLS_AND_SEPARATORS, lambda found: f"\\u{ord(found[0]):04x}", text)


def say(text: str) -> None:
    """Print a result on standard output, with any control characters escaped."""
    print(safe(text))


def warn(*lines: str) -> None:
    """As `say`, on standard error, for anything that is not a result."""
    for line in lines:
        print(safe(line), file=sys.stderr)


def remark(line: str) -> None:
    """As `warn`, for a long-lived process that must outlive whoever reads its standard error."""
    with contextlib.suppress(OSError):
        print(safe(line), file=sys.stderr, flush=True)


def settings_given(args: Arguments) -> Settings:
    """The settings that a run with these arguments would have. Their warnings are printed."""
    found = configure(
        find_paths(os.environ), os.environ, check_workspace(args.workspace), {}, args.layers
    )
    warn(*found.warnings)
    return found.settings


def workspace_paths(root: str, paths: list[str]) -> list[str]:
    """Paths that are absolute or start from the workspace, all relative to the workspace."""
    return [os.path.relpath(os.path.join(root, path), root) for path in paths]
