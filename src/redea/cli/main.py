"""The entry point. It imports only the command that was asked for, to keep the launch short."""

import gc
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NoReturn

from redea import __version__
from redea.cli.table import COMMANDS, load_command
from redea.errors import RedeaError, UsageError
from redea.text import safe


def main() -> NoReturn:
    if sys.getfilesystemencoding() == "ascii":  # the C locale, whose names are UTF-8 in practice
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `2>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except RedeaError as error:
        print(f"redea: {safe(str(error))}", file=sys.stderr)
        status = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except OSError as error:
        cause = f"{error.filename or 'Output'}: {error.strerror or error}"
        print(f"redea: {safe(cause)}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status)


def _dispatch(words: list[str]) -> int:
    if words[:1] in (["--version"], ["-V"]):
        print(f"redea {__version__}")
        return 0
    if words[:1] in (["-h"], ["--help"], ["help"]) or not (words or os.isatty(0)):
        print(_overview(), file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    name, rest = _split(words)
    # Imports make many objects and no garbage, so collecting among them only costs time.
    gc.disable()
    command = load_command(name)
    gc.freeze()
    gc.enable()
    return int(command.invoke(rest))


def _split(words: Sequence[str]) -> tuple[str, list[str]]:
    """The command's name and its arguments. Words that name no command are for the terminal."""
    start = 0
    while words[start : start + 1] == ["--set"]:
        start += 2
    if start < len(words) and words[start] in COMMANDS:
        return words[start], [*words[:start], *words[start + 1 :]]
    if "-p" in words or "--print" in words:
        return "-p", [word for word in words if word not in ("-p", "--print")]
    if words[:1] == ["exec"]:
        raise UsageError('`exec` is Codex\'s command. Use redea run "PROMPT".')
    if not words or words[0].startswith("-") or " " in words[0].strip():
        return "terminal", list(words)
    # One bare word is a prompt too, unless it looks like a misspelt command.
    close = get_close_matches(words[0], COMMANDS, n=1, cutoff=0.75 if os.isatty(0) else 0.6)
    if os.isatty(0) and not close:
        return "terminal", list(words)
    advice = f"Did you mean `{close[0]}`?" if close else 'To do a task: redea run "PROMPT".'
    raise UsageError(f"`{words[0][:60]}` is not a command. {advice} `redea --help` lists them.")


def _overview() -> str:
    rows = "\n".join(f"  {name:<10} {summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: redea [PROMPT]     the interactive terminal; -c or -r [ID] goes on with a session\n"
        "       redea COMMAND [ARGUMENTS]\n\n"
        "A coding agent that runs in a sandbox, records all that it does, and survives crashes.\n\n"
        f"{rows}\n\n`redea COMMAND --help` describes each."
    )
