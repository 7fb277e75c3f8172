"""Reads a `git push` command for the remote and the refs that it names."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from redea.policy.partial_words import is_known
from redea.policy.shell.inputs import git_use

_FORCE_OPTION = r"--force($|-with-lease)|--mirror$|-[a-np-z]*f"
_WITH_VALUE = ("-o", "--push-option", "--repo", "--receive-pack", "--exec")


class Push(NamedTuple):
    """What one `git push` says that it will do."""

    location: tuple[str, ...]  # git's options that say which repository it is
    remote: str  # a name or an address; empty for the branch's own
    refs: tuple[str, ...]  # patterns of the remote's refs, with HEAD for the current branch
    deletes: bool
    forces: bool


def push_of(words: Sequence[str]) -> Push | None:
    """Return the push that a command makes, or None if it is another command."""
    if not ((use := git_use(words)) and use.pushes):
        return None
    arguments = words[list(words).index("push") + 1 :]
    options = {word for word in arguments if word.startswith("-")}
    pairs = pairwise(["", *arguments])
    operands = [word for last, word in pairs if word not in options and last not in _WITH_VALUE]
    remote, *specs = operands or [""]
    refs = [pattern for spec in specs for pattern in _destinations(spec)]
    refs += ["refs/*"] * ("--mirror" in options)
    refs += ["refs/heads/*"] * bool(options & {"--all", "--branches"})
    refs += ["refs/tags/*"] * ("--tags" in options)
    refs = refs or ["HEAD"]
    refs += ["refs/tags/*"] * ("--follow-tags" in options)
    deletes = options & {"-d", "--delete", "--mirror", "--prune"}
    deletes |= {spec for spec in specs if re.match(r"\+?:.", spec)}
    forces = any(re.match(_FORCE_OPTION, x) for x in options) or any(x[:1] == "+" for x in specs)
    return Push(use.location, remote, tuple(refs), bool(deletes), forces)


def destructive_options(words: Sequence[str]) -> list[str]:
    """Return `--force` and `--delete` for a push that has their effect, however it is written."""
    push = push_of(words)
    return ["--force"] * push.forces + ["--delete"] * push.deletes if push else []


def _destinations(spec: str) -> list[str]:
    """Return the patterns of the remote's refs that a refspec may change."""
    name = spec.lstrip("+").rpartition(":")[2]
    if not (name and is_known(name)):  # such as "$BRANCH"
        return ["refs/heads/*", "refs/tags/*"]
    if name in ("HEAD", "@") or name.startswith("refs/"):
        return ["HEAD" if name == "@" else name]
    return [f"refs/heads/{name}", f"refs/tags/{name}"]
