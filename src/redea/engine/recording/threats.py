"""Works out which files a call may destroy, so that those which are not safe can be copied first.

Most files need no such guess, since the record brings them back. It cannot do that for a bulky file
that is held by a hard link or not at all, or for an ignored folder with too many names to record.
"""

import os
import re
from collections.abc import Iterator, Sequence

from redea.policy.partial_words import GLOB, is_known
from redea.policy.shell.analysis import analyse
from redea.policy.shell.effects import only_prints
from redea.policy.shell.programs import files_of
from redea.text import abridged
from redea.tools.contract import Action
from redea.workspace.contract import Threat, ThreatKind

# These write to the files that they are given, or refuse one that has several hard links.
_IN_PLACE = r"(g|gun|b|bun)zip2?|(un)?(xz|lzma|pigz|compress)|fallocate|shred"
_KEEP_CONTENT = ("chgrp", "chmod", "chown", "mkdir")


def threats_of(action: Action, cwd: str) -> list[Threat]:
    found = [Threat("overwrites", path) for path in action.edits]
    if action.command and not only_prints(action.command, cwd):
        found.append(Threat("runs", action.command))
        for kind, path in _of_command(action.command, cwd):
            if is_known(path := path.replace(GLOB, "*")):
                found.append(Threat(kind, os.path.normpath(path)))
    return found


def caution_about(paths: Sequence[str]) -> str:
    names = ", ".join(abridged(paths, 5))
    return f"It may destroy what is too bulky to record, so that no rewind brings it back: {names}."


def _of_command(command: str, cwd: str) -> Iterator[tuple[ThreatKind, str]]:
    analysis = analyse(command, cwd)
    in_place, unharmed = set[str](), set[str]()
    for words in (one.words for one in analysis.commands if one.words):
        program, operands = os.path.basename(words[0]), (word for _, word in files_of(words))
        if re.fullmatch(_IN_PLACE, program) and not _has_option(words, "ckt", "stdout|keep|test"):
            in_place.update(operands)
        elif program in _KEEP_CONTENT:
            unharmed.update(operands)
        elif program == "git" and "clean" in words and not _has_option(words, "n", "dry-run"):
            named = [x for x in words[words.index("clean") + 1 :] if not x.startswith("-")]
            for path in named if named and not _has_option(words, "e", "exclude") else ["."]:
                yield "removes" if _has_option(words, "xX") else "cleans", os.path.join(cwd, path)
    for use in analysis.uses:
        if _is_among(use.path, in_place):
            yield "overwrites", use.path
        elif use.access == "remove":
            yield "removes", use.path
        elif not _is_among(use.path, unharmed):
            yield "overwrites" if use.access == "edit" else "names", use.path


def _has_option(words: Sequence[str], letters: str, names: str = "(?!)") -> bool:
    """Whether a command has one of these short options, or a long one that `names` matches."""
    return any(re.match(rf"-\w*[{letters}]|--({names})", word) for word in words)


def _is_among(path: str, words: set[str]) -> bool:
    return any(path == word or path.endswith(f"/{word}") for word in words)
