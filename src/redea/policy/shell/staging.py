"""Tells whether a script has git stage every changed file."""

import posixpath
import re

from redea.policy.shell.analysis import analyse

# By subcommand, the words that stand for all files.
_EVERYTHING = {
    "add": r"-[a-z]*[Au][a-z]*|--all|--update|\./?|:/|\*",
    "commit": r"-[b-ln-z]*a.*|--all|\.",
}


def stages_everything(script: str, cwd: str) -> bool:
    commands = (command.words for command in analyse(script, cwd).commands if command.words)
    return any(
        re.fullmatch(pattern, word)
        for words in commands
        if posixpath.basename(words[0]) == "git"
        for subcommand, pattern in _EVERYTHING.items()
        if subcommand in words
        for word in words[words.index(subcommand) + 1 :]
    )
