"""The table of commands. A command's module is imported only when the command is used."""

from importlib import import_module
from typing import Any

# Each command, the module in this package that has a function of its name, and what it does.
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
    "fork": ("forking", "Start a new session from any event of an old one"),
    "merge": (
        "merging",
        "Bring an isolated session's work into the real folder, or pick an attempt",
    ),
    "shell": ("merging", "Run a shell or a command in a session's own copy of the files"),
    "open": ("merging", "Print a folder in which an editor can open a session's own copy"),
    "diff": ("history", "Print a session's changes as a patch"),
    "sessions": ("history", "List sessions"),
    "show": ("history", "Print a session's transcript"),
    "log": ("history", "Print a session's events"),
    "stats": ("history", "Show tokens, cost, time and cache hits"),
    "request": ("history", "Print the request that the model was sent at a step"),
    "replay": ("history", "Rebuild each request from the log and check its hash"),
    "export": ("maintenance", "Write a session as an archive, or as Markdown, HTML or ATIF"),
    "import": ("maintenance", "Add a session from an archive"),
    "purge": ("maintenance", "Erase a session, or a secret"),
    "gc": ("maintenance", "Free disk space"),
    "serve": ("serving", "Host sessions for a browser, a phone or a program"),
    "token": ("serving", "Make, list or revoke tokens for the server"),
    "attach": ("serving", "Use the terminal on a server's sessions"),
    "submit": ("fleet", "Hand a task to the fleet"),
    "wait": ("running", "Follow a session until its run ends"),
    "worker": ("fleet", "Run the fleet's tasks on this machine"),
    "fleet": ("fleet", "Bring up a trial fleet on this machine"),
    "config": ("setup", "Show settings and where they come from, or save one"),
    "models": ("setup", "Show providers, or what is known about a model"),
    "login": ("login", "Sign in with ChatGPT, so that your plan pays"),
    "logout": ("login", "Sign out, and revoke the sign-in"),
    "trust": ("setup", "Let this project's settings widen access"),
    "mcp": ("mcp", "Add, list or remove MCP servers, or log in to one"),
    "acp": ("interactive", "Serve an editor over the Agent Client Protocol"),
    "completion": ("completion", "Print a script that completes redea's words in a shell"),
    "doctor": ("doctor", "Check the store, the settings, the model and the sandbox"),
}
TERMINAL = ("interactive", "The interactive terminal")  # what `redea` alone starts


def load_command(name: str) -> Any:
    """The `Command` of this name. The terminal's is "terminal"."""
    if name == "-p":
        return import_module("redea.cli.printing").PRINT
    module = import_module(f"redea.cli.{COMMANDS.get(name, TERMINAL)[0]}")
    # A function takes an underscore where Python has its name already.
    return getattr(module, f"{name}_", None) or getattr(module, name)
