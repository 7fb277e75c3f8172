"""Writes the allow rule that a person is offered with a request, to stop such requests."""

import posixpath
import re
import shlex
from collections.abc import Sequence

from redea.policy.partial_words import is_known

_WITH_SUBCOMMANDS = """apt apt-get brew bun bundle cargo conda deno docker dotnet gh git go gradle
    helm just kubectl make mvn npm pip pip3 pnpm podman poetry ruff systemctl terraform uv yarn"""
# Subcommands that say little until the next word.
_GROUPS = "run exec x dlx pip tool compose pr issue repo release api stash remote config -m"
# Programs that are offered with any arguments.
_LOW_RISK = """cat cd cmp cut date diff du echo false file grep head jq ls mkdir mypy nl printf pwd
    pytest sleep stat tail test tr true tsc wc which"""
# Programs that could do anything at all, if they were allowed with any arguments.
_TOO_WIDE = """bash sh dash zsh env sudo xargs eval exec source . find rm git python python3 node
    perl ruby npx uvx task"""


def command_offer(words: Sequence[str], variables: Sequence[str], *, exact: bool) -> str | None:
    """Return a rule that would allow this command, or None if no safe one can be written.

    Unless `exact`, it is only the program and its subcommand where those say what is done.
    """
    if not exact and words:
        words = words[: _significant_words(words)]
    spelled = [*variables, *words]
    if not words or not words[0] or (len(words) == 1 and words[0] in _TOO_WIDE.split()):
        return None
    rule = shlex.join(spelled)
    is_plain = len(rule) <= 160 and rule.isprintable() and not re.search(r"[*?]", rule)
    return f"bash({rule})" if is_plain else None


def path_offer(access: str, path: str, workspace: str, *, exact: bool) -> str | None:
    """Return a rule that would allow this access, or None if no safe one can be written.

    Unless `exact`, it covers the file's folder if that is an ordinary one in the workspace.
    """
    if not is_known(path) or not path.isprintable() or re.search(r"[*?]|\{.*,|\s$", path):
        return None
    if f"{workspace}/".startswith(path.rstrip("/") + "/"):
        return None  # a rule for a folder covers all that is in it
    if not path.startswith(workspace + "/"):
        return f"{access}({path})"
    relative = path.removeprefix(workspace + "/")
    folder = posixpath.dirname(relative)
    if folder and not exact and re.match(r"\w", folder):
        return f"{access}({folder}/**)"
    return f"{access}(./{relative})"


def _significant_words(words: Sequence[str]) -> int:
    """Count the leading words that say what a command does, such as two for `git status -s`."""
    if words[0] in _LOW_RISK.split():
        return 1
    if words[0] not in _WITH_SUBCOMMANDS.split() and not words[0].startswith("python"):
        return len(words)
    count = 2
    while count <= len(words) and words[count - 1] in _GROUPS.split():
        count += 1
    plain = count <= len(words) and re.fullmatch(r"[A-Za-z][\w:./-]*", words[count - 1])
    return count if plain and words[count - 1] not in _TOO_WIDE.split() else len(words)
