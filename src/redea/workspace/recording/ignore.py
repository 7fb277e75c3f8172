"""Ignore files, as git reads them.

Each file becomes a few regular expressions, since trying its patterns one by one on every path
would be most of a baseline's cost. None of them can backtrack without bound.
"""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from redea.workspace.disk import MB, content, opened_folder

NAME = ".gitignore"

_TOKEN = re.compile(r"\*+|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+\]|\\.|.", re.S)
_ENDING = re.compile(r"\*[^*?\[\\/]*")
_MEMBER = re.compile(r"\[:(\w+):\]|(\\.|.)(?:-(\\.|.))?", re.S)
_CLASSES = {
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


class _Run(NamedTuple):
    """Neighbouring patterns with one verdict. The pairs are for a file, and for a folder."""

    ignores: bool
    endings: tuple[str, ...]  # for the likes of `*.o`, the commonest and the slowest to match
    names: tuple[re.Pattern[str], ...]
    paths: tuple[re.Pattern[str], ...]


class _Layer(NamedTuple):
    cut: int  # how much of a path leads to the ignore file's folder
    lead: str  # for a file above the root, the way from there to the root
    runs: tuple[_Run, ...]


class Rules(NamedTuple):
    """What holds in one folder."""

    layers: tuple[_Layer, ...] = ()  # strongest first
    everything: bool = False  # the folder itself is ignored

    def ignores(self, path: str, folder: bool) -> bool:
        if self.everything:
            return True
        name = path.rpartition("/")[2]
        for cut, lead, runs in self.layers:
            for ignores, endings, names, paths in runs:
                named = name.endswith(endings) or names[folder].fullmatch(name)
                if named or paths[folder].fullmatch(lead + path[cut:]):
                    return ignores
        return False

    def adding(self, folder: str, text: bytes, lead: str = "") -> "Rules":
        if self.everything or not text:
            return self
        return Rules((_Layer(len(folder) + bool(folder), lead, _parse(text)), *self.layers))


EVERYTHING = Rules(everything=True)


def entering(outer: Rules, folder: str, descriptor: int, text: bytes | None = None) -> Rules:
    """The rules in an open folder, given those around it. `text` stands for its ignore file."""
    if outer.everything:
        return outer
    if os.access(".git", os.F_OK, dir_fd=descriptor):  # another repository's rules end here
        outer = Rules().adding(folder, _excluded(descriptor))
    return outer.adding(folder, _text(descriptor, NAME) if text is None else text)


def around(root: str) -> Rules:
    """The rules of a repository that holds the root, unless it disowns the root."""
    above = list(Path(root).parents)
    top = next((n for n, folder in enumerate(above) if os.path.lexists(folder / ".git")), -1)
    rules = Rules()
    for folder in reversed(above[: top + 1]):
        lead = f"{Path(root).relative_to(folder)}/"
        with contextlib.suppress(OSError), opened_folder(str(folder), "") as descriptor:
            for text in (_excluded(descriptor), _text(descriptor, NAME)):
                way = [str(step) for step in Path(lead, "x").parents][:-1]
                if not any(Rules().adding("", text).ignores(step, True) for step in way):
                    rules = rules.adding("", text, lead)
    return rules


def _text(folder: int, name: str) -> bytes:
    try:
        return content(folder, name, MB) or b""
    except OSError:
        return b""


def _excluded(folder: int) -> bytes:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        for name in (".git", "info"):
            folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, folder)
        return _text(folder, "exclude")
    return b""


@functools.lru_cache(maxsize=64)
def _parse(text: bytes) -> tuple[_Run, ...]:
    runs: list[tuple[bool, list[str], list[tuple[bool, bool, str]]]] = []
    for line in os.fsdecode(text.removeprefix(b"\xef\xbb\xbf")).split("\n"):
        line = line.removesuffix("\r")
        bare = line.rstrip(" ")
        escaped = (len(bare) - len(bare.rstrip("\\"))) % 2
        line = line[: len(bare) + escaped]
        glob = line.removeprefix("!").removesuffix("/")
        if not glob or line.startswith("#"):
            continue
        if not runs or runs[-1][0] == line.startswith("!"):
            runs.append((not line.startswith("!"), [], []))
        if _ENDING.fullmatch(line.removeprefix("!")):
            runs[-1][1].append(glob[1:])
        else:
            runs[-1][2].append(("/" in glob, line.endswith("/"), _translate(glob)))
    return tuple(
        _Run(ignores, tuple(endings), _either(rest, anchored=False), _either(rest, anchored=True))
        for ignores, endings, rest in reversed(runs)
    )


def _either(patterns: list[tuple[bool, bool, str]], anchored: bool) -> tuple[re.Pattern[str], ...]:
    chosen = [(only_folders, text) for kind, only_folders, text in patterns if kind == anchored]
    files = [text for only_folders, text in chosen if not only_folders]
    return tuple(
        re.compile("|".join(texts) or "(?!)", re.S) for texts in (files, [t for _, t in chosen])
    )


def _translate(glob: str) -> str:
    if "/" not in glob:
        return _segment(glob)
    *folders, last = glob.removeprefix("/").split("/")
    stretches = [""]
    for segment in folders:
        if _is_any_depth(segment):
            stretches.append("")
        else:
            stretches[-1] += _segment(segment) + "/"
    stretches[-1] += ".+" if _is_any_depth(last) else _segment(last)
    return _joined(stretches, "(?:[^/]*+/)*")


def _is_any_depth(segment: str) -> bool:
    return len(segment) > 1 and not segment.strip("*")


def _segment(glob: str) -> str:
    stretches = [""]
    for token in _TOKEN.findall(glob):
        if token[0] == "*":
            stretches.append("")
        elif token in ("[", "\\"):  # unfinished, and git then matches nothing
            return "(?!)"
        elif token[0] == "[":
            stretches[-1] += _bracket(token[1:-1])
        else:
            stretches[-1] += "[^/]" if token == "?" else re.escape(token[-1])
    return _joined(stretches, "[^/]*")


def _joined(stretches: list[str], gap: str) -> str:
    """Between two gaps, the earliest match is as good as any, so no later one is tried."""
    first, *rest = stretches
    middle = "".join(f"(?>{gap}?{stretch})" for stretch in rest[:-1])
    return first + middle + (gap + rest[-1] if rest else "")


def _bracket(body: str) -> str:
    negated = body.startswith(("!", "^"))
    members = ""
    for named, low, high in _MEMBER.findall(body[negated:]):
        if named and named not in _CLASSES:
            return "(?!)"
        members += _CLASSES[named] if named else re.escape(low[-1])
        if high and high[-1] > low[-1]:
            members += f"-{re.escape(high[-1])}"
    return f"(?!/)[{'^' * negated}{members}]"
