"""Binds a push with the user's login to the remote and the refs that were approved.

A command that plainly pushes is asked about before it runs, so that an unattended run can wait for
the answer. When the push reaches the host, its real address and refs must fit that approval. Any
other push, such as a script's, needs a rule or an answer at that moment.
"""

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from redea.engine.access.command_inputs import SAFE_GIT
from redea.policy.partial_words import is_known
from redea.policy.shell.analysis import SimpleCommand, analyse
from redea.policy.shell.pushes import Push, push_of
from redea.sandbox.capture import output_of
from redea.sandbox.contract import FileError, RefUpdate, Sandbox
from redea.sandbox.git.config import place_of
from redea.text import abridged

_ADDRESS = r"(?:https?|ssh)://[^\s'\";&|]+|[\w.-]+@[\w.-]+:[^\s'\";&|]+"
# Prints the current branch, its upstream, and then the addresses of the remote "$1".
_DESCRIBE = """\
git() {{ {git} "$@"; }}
branch=$(git symbolic-ref -q --short HEAD); echo "refs/heads/$branch"
echo "$(git config "branch.$branch.merge")"
remote=$1
for key in "branch.$branch.pushRemote" remote.pushDefault "branch.$branch.remote"; do
    remote=${{remote:-$(git config "$key")}}
done
git remote get-url --push --all -- "${{remote:=origin}}" || git ls-remote --get-url -- "$remote"
"""


class PlannedPush(Struct, frozen=True):
    """A push to another machine that a command is about to make."""

    words: tuple[str, ...]
    urls: tuple[str, ...]
    refs: tuple[str, ...]  # patterns
    deletes: bool
    forces: bool

    @property
    def grants(self) -> list[str]:
        """The grants that let later pushes reach the same remotes, though no host is allowed."""
        return [grant_to_push(url) for url in self.urls]

    def goes_to(self, url: str) -> bool:
        return place_of(url) in map(place_of, self.urls)

    def covers(self, url: str, update: RefUpdate) -> bool:
        fits = any(fnmatchcase(update.ref, pattern) for pattern in self.refs)
        return fits and self.goes_to(url) and (self.deletes or not update.deletes)

    def __str__(self) -> str:
        names = dict.fromkeys(re.sub(r"^refs/(heads|tags)/(?!\*)", "", ref) for ref in self.refs)
        verb = "pushes or deletes" if self.deletes else "pushes"
        text = f"It {verb} {', '.join(names)} to {' and '.join(self.urls)}, with your login."
        return f"{text} It is forced, so it can discard commits there." if self.forces else text


def grant_to_push(url: str) -> str:
    return f"network(push to {place_of(url)})"


async def planned_pushes(sandbox: Sandbox, script: str, cwd: str) -> list[PlannedPush]:
    """Find the pushes to other machines that a script plainly makes."""
    if "push" not in script:
        return []
    found = [
        await _plan(sandbox, script, command, push, cwd)
        for command in analyse(script, cwd).commands[:200]
        if (push := push_of(command.words))
    ]
    return [push for push in found if push.urls]


async def _plan(
    sandbox: Sandbox, script: str, command: SimpleCommand, push: Push, cwd: str
) -> PlannedPush:
    location = push.location if all(map(is_known, push.location)) else ()
    git = f"{SAFE_GIT} {shlex.join(location)}"
    remote = push.remote if is_known(push.remote) else ""
    describing = f"set -- {shlex.quote(remote)}\n{_DESCRIBE.format(git=git)}"
    try:
        output = await output_of(
            sandbox, describing, command.folder if is_known(command.folder) else cwd
        )
    except FileError:  # the script itself makes the folder
        output = None
    branch, upstream, *urls = (output or b"\n\n").decode(errors="replace").split("\n")
    urls = [url for url in urls if place_of(url)]
    if not urls and re.search(r"\b(clone|remote)\b", script):  # the script itself makes the remote
        urls = re.findall(_ADDRESS, script)
    # The script may be on another branch by the time that it pushes.
    is_sure = output and not re.search(r"\b(checkout|switch|branch|clone|init)\b", script)
    current = [branch, upstream] if is_sure else ["refs/heads/*"]
    refs = (one for ref in push.refs for one in (current if ref == "HEAD" else [ref]) if one)
    patterns = tuple(dict.fromkeys(refs))
    return PlannedPush(command.words, tuple(urls), patterns, push.deletes, push.forces)


def describe_updates(updates: Sequence[RefUpdate]) -> str:
    names = [("the deletion of " if one.deletes else "") + short_name(one) for one in updates]
    return ", ".join(abridged(names, 8))


def short_name(update: RefUpdate) -> str:
    return re.sub(r"^refs/(heads|tags)/", "", update.ref)
