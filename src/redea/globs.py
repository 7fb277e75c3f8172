"""Matches paths against ignore files, as git does, and against the globs that users write.

The recorder uses this module on the host, and the sandbox's stub is sent a copy for its searches.
So it uses only the standard library of Python 3.9.

Each ignore file becomes a few regular expressions, since trying its patterns one by one on every
path would be most of a scan's cost. No expression from this module can backtrack without bound.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_GLOB_CHARS = 4096
_TOO_LONG = f"it is over {MAX_GLOB_CHARS:,} characters long, or its braces give too many names"
_GLOB_TOKEN = r"(?s)(?:^|(?<=/))\*\*(?:/|$)|\*+|\[[!^]?\]?[^\]]*\]|\\.|."
# At each place in a bracket only one alternative can match, so an unclosed one fails quickly.
_BRACKET = r"\[(?:[!^]|(?![!^]))(?:\]|(?!\]))(?:\[:\w+:\]|\\.|(?!\[:\w+:\])[^\]\\])*\]"
_IGNORE_TOKEN = rf"(?s)\*+|{_BRACKET}|\\.|."
_BRACKET_MEMBER = r"(?s)\[:(\w+):\]|(\\.|.)(?:-(\\.|.))?"
_SUFFIX_PATTERN = r"\*[^*?\[\\/]*"
_NO_MATCH = "(?!)"
_CHARACTER_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


def compile_glob(glob: str) -> re.Pattern[str]:
    """Translate a glob of the `search` tool or of `sandbox.hide`. Raises `re.error` for a bad one.

    A glob without a slash matches a name at any depth. Unlike a line of an ignore file, it may have
    alternatives in braces, and a mistake in it is an error.
    """
    if len(glob) > MAX_GLOB_CHARS:
        raise re.error(_TOO_LONG)
    tokens = re.findall(_GLOB_TOKEN, glob.removeprefix("/"))
    numbers, start = itertools.count(), [] if "/" in glob else ["**/"]
    regexes = [_translate_glob([*start, *one], numbers) for one in _alternatives(tokens)]
    return re.compile(f"(?:{'|'.join(regexes)})", re.S)


def _alternatives(tokens: list[str]) -> list[list[str]]:
    """Expand the braces in a glob's tokens."""
    done, pending, room = [], [tokens], MAX_GLOB_CHARS * 16
    while pending:
        tokens = pending.pop()
        if (room := room - len(tokens) - 1) < 0:
            raise re.error(_TOO_LONG)
        if "{" not in tokens:
            done.append(tokens)
            continue
        start, depth = tokens.index("{"), 0
        edges = [start]
        for at in range(start, len(tokens)):
            depth += (tokens[at] == "{") - (tokens[at] == "}")
            if not depth or (depth == 1 and tokens[at] == ","):
                edges.append(at)
            if not depth:
                break
        else:
            raise re.error("a { is not closed")
        head, tail = tokens[:start], tokens[edges[-1] + 1 :]
        pending += (head + tokens[a + 1 : b] + tail for a, b in zip(edges, edges[1:]))  # noqa: B905, RUF007
    return done


def _translate_glob(tokens: list[str], numbers: Iterator[int]) -> str:
    """Return the regular expression of a glob that has no braces."""
    folders, name = [""], [""]  # the pieces between each `**/`, and between the stars of one name
    for at, token in enumerate(tokens):
        if token in ("/", "\\/"):
            folders[-1], name = f"{folders[-1]}{_join(name, '[^/]*', numbers)}/", [""]
        elif token == "**/":
            folders.append("")
        elif token == "**" and at == len(tokens) - 1 and name == [""]:
            name = [".*"]
        elif token[0] == "*":
            name.append("")
        elif token[0] == "[" and len(token) > 2:
            negated = token[1] in "!^"
            members = re.sub(r"([\\\[\]&~|^])", r"\\\1", token[1 + negated : -1])
            name[-1] += f"(?!/)[{'^' * negated}{members}]"
        else:
            name[-1] += "[^/]" if token == "?" else re.escape(token[-1])
    folders[-1] += _join(name, "[^/]*", numbers)
    return _join(folders, "(?:[^/]*/)*", numbers)


class IgnoreFile(NamedTuple):
    """A parsed ignore file, and how to make a path relative to the folder that holds it."""

    strip: int  # the number of leading bytes to take off a path
    prefix: str  # what to put in their place
    groups: tuple[_PatternGroup, ...]  # the last in the file first, since it wins


def parse_ignore_file(content: bytes, strip: str = "", prefix: str = "") -> IgnoreFile:
    """Parse a file in the format of .gitignore.

    Paths become relative to its folder by losing `strip` and gaining `prefix`. Each of those is
    empty or ends with a slash.
    """
    return IgnoreFile(len(_as_bytes(strip)), _as_bytes(prefix), _parse(content))


def is_ignored(files: Iterable[IgnoreFile], path: str, is_folder: bool) -> bool:
    """Return the verdict of the first file that has a pattern for the path.

    The folders above the path are not checked: callers do not enter one that is ignored.
    """
    path = _as_bytes(path)
    name = path.rpartition("/")[2]
    for strip, prefix, groups in files:
        for ignores, suffixes, names, paths in groups:
            named = name.endswith(suffixes) or names[is_folder].fullmatch(name)
            if named or paths[is_folder].fullmatch(prefix + path[strip:]):
                return ignores
    return False


class _PatternGroup(NamedTuple):
    """Neighbouring lines that all ignore, or that all start with `!`.

    `names` and `paths` each hold one expression for files, then one for folders.
    """

    ignores: bool
    suffixes: tuple[str, ...]  # for patterns like `*.o`, the commonest and the slowest to match
    names: tuple[re.Pattern[str], ...]  # the patterns without a slash, which match at any depth
    paths: tuple[re.Pattern[str], ...]


def _as_bytes(path: str) -> str:
    """Return a path with one character for each byte. Git's `?` and `[a-z]` match one byte."""
    return path if path.isascii() else os.fsencode(path).decode("latin-1")


@functools.lru_cache(maxsize=64)
def _parse(content: bytes) -> tuple[_PatternGroup, ...]:
    groups = []
    for negated, lines in itertools.groupby(_patterns(content), lambda line: line[0] == "!"):
        patterns = [line[negated:] for line in lines]
        simple = {pattern for pattern in patterns if re.fullmatch(_SUFFIX_PATTERN, pattern)}
        others = [pattern for pattern in patterns if pattern not in simple]
        names = _compile([pattern for pattern in others if "/" not in pattern[:-1]])
        paths = _compile([pattern for pattern in others if "/" in pattern[:-1]])
        suffixes = tuple(sorted(pattern[1:] for pattern in simple))
        groups.append(_PatternGroup(not negated, suffixes, names, paths))
    return tuple(reversed(groups))


def _patterns(content: bytes) -> Iterator[str]:
    """Yield the lines that are patterns, without the trailing spaces that are not escaped."""
    for line in content.removeprefix(b"\xef\xbb\xbf").decode("latin-1").split("\n"):
        line = line.removesuffix("\r")
        bare = line.rstrip(" ")
        escaped = (len(bare) - len(bare.rstrip("\\"))) % 2
        line = line[: len(bare) + escaped]
        if line.removeprefix("!").removesuffix("/") and not line.startswith("#"):
            yield line


def _compile(patterns: list[str]) -> tuple[re.Pattern[str], ...]:
    """Return one expression for files and one for folders. A final slash matches only folders."""
    numbers = itertools.count()
    regexes = {pattern: _translate(pattern.removesuffix("/"), numbers) for pattern in patterns}
    for_files = [regex for pattern, regex in regexes.items() if not pattern.endswith("/")]
    return tuple(
        re.compile("|".join(chosen) or _NO_MATCH, re.S) for chosen in (for_files, regexes.values())
    )


def _translate(pattern: str, numbers: Iterator[int]) -> str:
    """Return a pattern's regular expression. `numbers` gives its groups their unique names."""
    if "/" not in pattern:
        return _translate_name(pattern, numbers)
    *folders, last = pattern.removeprefix("/").split("/")
    pieces = [""]
    for name in folders:
        if _is_any_depth(name):
            pieces.append("")
        else:
            pieces[-1] += _translate_name(name, numbers) + "/"
    pieces[-1] += ".+" if _is_any_depth(last) else _translate_name(last, numbers)
    return _join(pieces, "(?:[^/]*/)*", numbers)


def _is_any_depth(name: str) -> bool:
    return len(name) > 1 and not name.strip("*")


def _translate_name(name: str, numbers: Iterator[int]) -> str:
    pieces = [""]
    for token in (found[0] for found in re.finditer(_IGNORE_TOKEN, name)):
        if token[0] == "*":
            pieces.append("")
        elif token in ("[", "\\"):  # unfinished, and git then matches nothing
            return _NO_MATCH
        elif token[0] == "[":
            pieces[-1] += _translate_bracket(token[1:-1])
        else:
            pieces[-1] += "[^/]" if token == "?" else re.escape(token[-1])
    return _join(pieces, "[^/]*", numbers)


def _join(pieces: list[str], wildcard: str, numbers: Iterator[int]) -> str:
    """Join fixed pieces with a wildcard, in a way that cannot backtrack exponentially.

    Between two wildcards the earliest match is as good as any, so no later one is tried. Python
    3.9 has no atomic groups, but a lookahead and a back-reference do the same.
    """
    regex, *rest = pieces
    for piece in rest[:-1]:
        group = f"g{next(numbers)}"
        regex += f"(?=(?P<{group}>{wildcard}?{piece}))(?P={group})"
    return regex + wildcard + rest[-1] if rest else regex


def _translate_bracket(body: str) -> str:
    negated = body.startswith(("!", "^"))
    members = ""
    for named, low, high in re.findall(_BRACKET_MEMBER, body[negated:]):
        if named and named not in _CHARACTER_CLASSES:
            return _NO_MATCH
        members += _CHARACTER_CLASSES[named] if named else re.escape(low[-1])
        if high and high[-1] > low[-1]:
            members += f"-{re.escape(high[-1])}"
    return f"(?!/)[{'^' * negated}{members}]"
