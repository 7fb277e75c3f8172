"""Matches rules against tools, commands and paths. `grammar` makes them from text.

A rule matches in two ways. `catches` is for deny and ask rules: it matches whatever could be meant,
and gives MAYBE where it cannot tell. `covers` is for allow rules: it matches only what certainly
fits.
"""

import posixpath
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from redea.policy.partial_words import ANY, GLOB, MANY, Match, fits, is_known, known_ends, with_home

_SAME_OPTION = {"--force": "-f", "--recursive": "-r", "-R": "-r"}
_SAME_TOOL = {"write": "edit", "apply_patch": "edit"}


class ToolRule(Struct, frozen=True):
    """A rule for the tools whose names fit a pattern."""

    text: str
    pattern: str

    def covers(self, tool: str) -> bool:
        names = [tool, _SAME_TOOL.get(tool, tool)]
        if tool.startswith("mcp__"):  # mcp__server__tool is also named by its server, and by `mcp`
            names += "mcp", "__".join(tool.split("__")[:2])
            names += [name.replace(".", "_") for name in names]  # as Claude Code spells them
        return any(fits(name, self.pattern) for name in names)

    def concerns_server(self, server: str) -> bool:
        """Tell whether it may fit a tool of this MCP server, which lists them only once it runs."""
        return bool(fits(f"mcp__{server}__{ANY}", self.pattern)) or self.covers(f"mcp__{server}")


class CommandRule(Struct, frozen=True):
    """A rule for the commands that begin with these words."""

    text: str
    words: tuple[str, ...]
    is_exact: bool = False  # the command has no more words than these

    def covers(self, words: Sequence[str]) -> bool:
        """Return whether the command begins with exactly the rule's words."""
        if self.is_exact and len(words) > len(self.words):
            return False
        return len(words) >= len(self.words) and all(
            fits(word, pattern) is Match.YES
            for word, pattern in zip(words, self.words, strict=False)
        )

    def catches(self, words: Sequence[str]) -> Match:
        """Match the program wherever it is installed, and the rule's options in any position."""
        program, *wanted = self.words
        if MANY in words[0]:
            return Match.MAYBE
        named = fits(posixpath.basename(words[0]), posixpath.basename(program))
        has_more = len([word for word in words if MANY not in word]) > len(self.words)
        if not named or (self.is_exact and has_more):
            return Match.NO
        options = [_has_option(words[1:], word) for word in wanted if _is_option(word)]
        operands = _starts_with_operands(words[1:], [w for w in wanted if not _is_option(w)])
        return min(named, operands, *options)


class ScriptRule(Struct, frozen=True):
    """A rule for shell text as it is written, in which `*` stands for any text."""

    text: str
    pattern: str

    def matches(self, script: str) -> bool:
        literal = re.sub(r"[\[?]", r"[\g<0>]", self.pattern)
        return any(fnmatchcase(script.strip(), x) for x in (literal, literal.removesuffix(" *")))


class VariableRule(Struct, frozen=True):
    """A rule for running commands with a variable that an earlier command exported."""

    text: str
    pattern: str  # NAME=VALUE, or NAME for any value and for none

    def covers(self, variable: str) -> bool:
        subject = variable if "=" in self.pattern else variable.partition("=")[0]
        return fits(subject, self.pattern) is Match.YES


class PathRule(Struct, frozen=True):
    """A rule for reading or for editing the paths that match a pattern, and all below them."""

    text: str
    access: str  # "read" or "edit"
    pattern: str

    @property
    def in_any_folder(self) -> bool:
        """Whether the pattern is a bare name, which applies in every folder."""
        name = self.pattern.rstrip("/")
        return "/" not in name and name not in ("", ".", "..", "~")

    def root(self, workspace: str) -> str:
        """Return the longest path without wildcards that the pattern begins with."""
        return re.sub(r"/[^/]*[*?].*", "", self.absolute(workspace), flags=re.S) or "/"

    def covers(self, path: str, workspace: str) -> bool:
        pattern = (
            f"{workspace}/**/{self.pattern}" if self.in_any_folder else self.absolute(workspace)
        )
        return is_known(path) and _within(path, pattern) is Match.YES

    def catches(self, path: str, workspace: str, resolved: Mapping[str, str]) -> Match:
        """Match a path. `resolved` says where the rule's own root leads, if that is a link."""
        pattern, root = self.absolute(workspace), self.root(workspace)
        if ANY in path or MANY in path:
            # The unknown part may hold slashes and dots, so only the last name tells anything.
            return min(Match.MAYBE, fits(posixpath.basename(path), self._last_name()))
        found = _within(path, pattern)
        if resolved.get(root, root) != root:
            found = max(found, _within(path, resolved[root] + pattern.removeprefix(root)))
        if self.in_any_folder:
            # The folders above the workspace are not what a rule such as `edit(src)` is about.
            found = max(found, _within(path.removeprefix(workspace + "/"), f"**/{self.pattern}"))
        return found

    def lies_in(self, folder: str, workspace: str) -> Match:
        """Tell whether everything that the rule matches is inside this folder."""
        names, root = folder.rstrip("/").split("/"), self.root(workspace).split("/")
        if len(names) > len(root):
            return Match.NO
        return min(map(_name_fits, names, root))

    def _last_name(self) -> str:
        return "*" if self.pattern.endswith("/") else posixpath.basename(self.pattern)

    def absolute(self, workspace: str) -> str:
        return posixpath.normpath(posixpath.join(workspace, with_home(self.pattern)))


Rule = ToolRule | CommandRule | ScriptRule | VariableRule | PathRule


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] in "-+"


def _starts_with_operands(words: Sequence[str], wanted: Sequence[str]) -> Match:
    """Tell whether `wanted` are the first arguments, apart from options and their values."""
    best = Match.NO
    states = {0: Match.YES}  # for each count of wanted words matched so far, how certainly
    for previous, word in zip(["", *words], words, strict=False):
        best = max(best, states.pop(len(wanted), Match.NO))
        if MANY in word and states:
            best = max(best, Match.MAYBE)
        if _is_option(word):
            continue
        skippable = Match.NO
        if _is_option(previous) and "=" not in previous and previous != "--":
            skippable = Match.YES
        elif GLOB in word or word.startswith(ANY) or previous.startswith(ANY):
            skippable = Match.MAYBE if not known_ends(word)[0] or is_known(word) else Match.NO
        after = {count: min(sure, skippable) for count, sure in states.items()}
        for count, sure in states.items():
            step = min(sure, fits(word, wanted[count]))
            after[count + 1] = max(step, after.get(count + 1, Match.NO))
        states = {count: sure for count, sure in after.items() if sure}
    return max(best, states.get(len(wanted), Match.NO))


def _has_option(words: Sequence[str], option: str) -> Match:
    """Tell whether an option is given: anywhere, bundled (`-fd`), abbreviated or with a value."""
    words = words[: words.index("--")] if "--" in words else words
    given = {same for word in words if is_known(word) for same in _option_forms(word)}
    abbreviated = any(len(w) > 3 and w[:2] == "--" and option.startswith(w) for w in words)
    needed = _option_forms(option)[-1:] if "=" in option else _option_forms(option)
    if abbreviated or all(any(fits(have, want) for have in given) for want in needed):
        return Match.YES
    unsure = (word for word in words if not is_known(word) and word[0] != GLOB)
    could_be = any(MANY in word or known_ends(word)[0][:1] in ("", "-") for word in unsure)
    return Match.MAYBE if could_be else Match.NO


def _option_forms(word: str) -> list[str]:
    """Return the options that a word gives, with bundles split and synonyms unified."""
    if re.fullmatch(r"-[A-Za-z0-9]+", word):
        return [_SAME_OPTION.get(f"-{letter}", f"-{letter}") for letter in word[1:]]
    name = word.partition("=")[0]
    return [_SAME_OPTION.get(name, name), *([word] if name != word else [])]


def _within(path: str, pattern: str) -> Match:
    """Tell whether the path, or a folder above it, fits the pattern."""
    wanted = [part for part in pattern.split("/") if part]
    # For each count of the pattern's names that is matched so far, how certainly.
    states, best = {0: Match.YES}, Match.NO
    for name in [*filter(None, path.split("/")), None]:
        for index, part in enumerate(wanted):
            if part == "**" and index in states:
                states[index + 1] = max(states[index], states.get(index + 1, Match.NO))
        best = max(best, states.pop(len(wanted), Match.NO))
        if name is None or not states:
            break
        after: dict[int, Match] = {}
        for index, sure in states.items():
            stays = wanted[index] == "**"
            step = sure if stays else min(sure, _name_fits(name, wanted[index]))
            if step:
                after[index + (not stays)] = max(step, after.get(index + (not stays), Match.NO))
        states = after
    return best


def _name_fits(name: str, pattern: str) -> Match:
    if name.startswith(GLOB) and pattern.startswith("."):
        return Match.NO  # the shell's wildcards skip hidden files
    return fits(name, pattern)
