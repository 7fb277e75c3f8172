"""The entry point. It imports only the command that was asked for."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn

from redea import __version__
from redea.errors import RedeaError, UsageError

# Each command, its module in this package, and what it does.
COMMANDS = {
    "run": ("running", "Do a task, to the end and without asking"),
    "resume": ("running", "Recover a session and go on with it"),
    "send": ("control", "Send a message to a running session"),
    "interrupt": ("control", "Stop a run that another process owns"),
    "approve": ("control", "Allow a request that is waiting"),
    "deny": ("control", "Refuse a request that is waiting"),
    "settle": ("control", "Say whether a call with an unknown outcome took effect"),
    "compact": ("control", "Replace older messages with a summary, or undo that"),
    "rewind": ("history", "Go back to an earlier event, files included"),
    "fork": ("history", "Start a new session from any event of an old one"),
    "diff": ("history", "Print a session's changes as a patch"),
    "sessions": ("records", "List sessions"),
    "show": ("records", "Print a session's transcript"),
    "log": ("records", "Print a session's events"),
    "stats": ("records", "Show tokens, cost, time and cache hits"),
    "replay": ("records", "Rebuild each request from the log and check its hash"),
    "export": ("housekeeping", "Write a session as an archive, or as Markdown, HTML or ATIF"),
    "import": ("housekeeping", "Add a session from an archive"),
    "purge": ("housekeeping", "Erase a session, or a secret"),
    "gc": ("housekeeping", "Free disk space"),
    "serve": ("serving", "Host sessions for a browser, a phone or a program"),
    "token": ("serving", "Make, list or revoke tokens for the server"),
    "attach": ("serving", "Use the terminal on a server's sessions"),
    "submit": ("fleet", "Hand a task to the fleet"),
    "wait": ("waiting", "Follow a session until its run ends"),
    "worker": ("fleet", "Run the fleet's tasks on this machine"),
    "fleet": ("fleet", "Bring up a trial fleet on this machine"),
    "config": ("setup", "Show settings and where they come from"),
    "models": ("setup", "Show providers, or what is known about a model"),
    "trust": ("setup", "Let this project's settings widen access"),
    "mcp": ("mcp", "Add, list or remove MCP servers, or log in to one"),
    "acp": ("interactive", "Serve an editor over the Agent Client Protocol"),
    "completion": ("completion", "Print a script that completes redea's words in a shell"),
    "doctor": ("doctor", "Check the store, the settings, the model and the sandbox"),
}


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
        from redea.text import safe

        print(f"redea: {safe(str(error))}", file=sys.stderr)
        status = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except OSError as error:
        print(f"redea: {error.filename or 'Output'}: {error.strerror or error}.", file=sys.stderr)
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
    module, summary = COMMANDS.get(name, ("interactive", "The interactive terminal"))
    # Imports make many objects and no garbage, so collecting among them only costs time.
    gc.disable()
    command = getattr(import_module(f"redea.cli.{module}"), name + "_" * iskeyword(name))
    gc.freeze()
    gc.enable()
    from redea.cli.command import invoke

    return invoke(name if name in COMMANDS else "", summary, command, rest)


def _split(words: Sequence[str]) -> tuple[str, list[str]]:
    start = 0
    while words[start : start + 1] == ["--set"]:
        start += 2
    if start < len(words) and words[start] in COMMANDS:
        return words[start], [*words[:start], *words[start + 1 :]]
    if "-p" in words:
        return "run", [word for word in words if word != "-p"]
    if not words or words[0].startswith("-") or " " in words[0].strip():
        return "terminal", list(words)
    from difflib import get_close_matches

    # One bare word is a prompt too, unless it looks like a slip of the fingers.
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
