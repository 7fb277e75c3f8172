"""Answers questions about a script's effects from its analysis, for callers besides the rules."""

import posixpath
import re
from collections.abc import Collection

from redea.policy.partial_words import ANY, GLOB, MANY, is_known
from redea.policy.shell.analysis import analyse, is_harmless_variable

# Programs that do nothing but print, whatever their options.
_ONLY_PRINT = "cat cd cmp cut diff du echo grep head jq ls nl printf pwd stat tail tr true wc"
# For each subcommand of git, the words that stand for all files.
_EVERYTHING = {
    "add": r"-[a-z]*[Au][a-z]*|--all|--update|\./?|:/|\*",
    "commit": r"-[b-ln-z]*a.*|--all|\.",
}


def named_paths(command: str, cwd: str) -> list[str]:
    """Return the paths that a command may name, each up to its first name with a wildcard.

    An approval lapses if one of them changes.
    """
    analysis, unknown, top = analyse(command, cwd), f"[{ANY}{MANY}]", cwd.rstrip("/") + "/"
    paths = [use.path for use in analysis.uses]
    if any(re.search(unknown, path) for path in paths):
        # It is handed names as it runs. They may be any that it mentions, as in a loop's list.
        paths += (path for path in analysis.mentions if path.startswith(top))
    # Of `dist/$name` it is known that it lies in `dist`, and of `$name` nothing.
    in_folder = rf"^({re.escape(top)}(?:\./)*+[^\x01-\x03]+/[^\x01-\x03/]*){unknown}.*"
    paths = [re.sub(in_folder, rf"\1{GLOB}", path) for path in paths]
    paths = [re.sub(f"({GLOB}[^/]*)/.*", r"\1", path).replace(GLOB, "*") for path in paths]
    return [*filter(is_known, dict.fromkeys(paths))]


def changed_paths(command: str, cwd: str) -> list[str]:
    """Return the paths that a command plainly writes to, with `*` for a wildcard."""
    uses = (use for use in analyse(command, cwd).uses if use.access == "edit" and use.sure)
    return [*filter(is_known, (use.path.replace(GLOB, "*") for use in uses))]


def only_prints(command: str, cwd: str, variables: Collection[str] = ()) -> bool:
    """Tell whether a command, run with these variables, certainly has no effect but its output."""
    if not all(map(is_harmless_variable, variables)):
        return False
    analysis = analyse(command, cwd)
    programs = {"".join([*one.variables, *one.words[:1]]) for one in analysis.commands}
    writes = any(use.access != "read" for use in analysis.uses)
    return programs <= set(_ONLY_PRINT.split()) and not (writes or analysis.doubt)


def stages_everything(script: str, cwd: str) -> bool:
    """Tell whether a script has git stage every changed file."""
    commands = (command.words for command in analyse(script, cwd).commands if command.words)
    return any(
        re.fullmatch(pattern, word)
        for words in commands
        if posixpath.basename(words[0]) == "git"
        for subcommand, pattern in _EVERYTHING.items()
        if subcommand in words
        for word in words[words.index(subcommand) + 1 :]
    )
