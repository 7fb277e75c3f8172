"""Finds, reads and parses the Markdown files of instructions, skills, commands and agents.

Their front matter is often not valid YAML: `description: Use when: asked` is common, and other
harnesses accept it. So each key is parsed by itself, and one flaw costs at most one value. Plain
values need no YAML parser, which keeps that library off the launch path.
"""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from redea.errors import UsageError
from redea.files import decode, read_regular
from redea.nested import yaml_events
from redea.project.root import project_folders

MAX_FILE_BYTES = 65_536
MAX_FILES = 5000  # files of one kind in one folder
MAX_DESCRIPTION_CHARS = 1024
NAME = r"\w[\w.:+-]{0,127}"
_FRONT_MATTER = (
    r"(?ms)(?:\s*+<!--.*?-->)*+\s*---[ \t]*\n"
    r"(?:---\n(?=[a-z-]+:))?"  # YAML that was pasted with its own marker
    r"(.*?)^(?:---|\.\.\.)[ \t]*$"
)
_KEY = r"(?m)^([A-Za-z][\w-]*)[ \t]*:(?!//)"
MAX_VALUE_CHARS = 8192


class LeftOut(Exception):
    """A file is not used. The message gives the reason."""


class MarkdownDocument(Struct, frozen=True):
    """A Markdown file, split into its front matter and its body."""

    fields: dict[str, str]  # the source of each value, by its key in lower case
    body: str
    head: str = ""  # the front matter's own text

    def text(self, key: str) -> str:
        source = self.fields.get(key.lower(), "")
        return value.strip() if isinstance(value := _parse_value(source), str) else source.strip()

    def word(self, key: str) -> str:
        """Return a short value, such as a name, without any `# comment` that follows it."""
        return re.split(r"(?:^|\s)#", self.text(key), maxsplit=1)[0].strip()

    def value(self, key: str) -> object:
        """Return a text, a list or a dict. What is not valid YAML stays text."""
        return _parse_value(self.fields.get(key.lower(), ""))

    def name(self, fallback: str) -> str:
        for given in (self.word("name"), fallback):
            if re.fullmatch(NAME, name := "-".join(given.split())):
                return name
        raise LeftOut("its name must be letters, digits and hyphens")

    @property
    def description(self) -> str:
        first_line = self.body.partition("\n")[0].lstrip("# ")
        return " ".join((self.text("description") or first_line).split())[:MAX_DESCRIPTION_CHARS]


def parse_document(text: str) -> MarkdownDocument:
    if not (block := re.match(_FRONT_MATTER, text)):
        return MarkdownDocument({}, text.strip())
    head = re.sub(r"(?m)^#.*\n", "", block[1])
    indent = len(head.lstrip("\n")) - len(head.lstrip())
    head = re.sub(rf"(?m)^[ \t]{{0,{indent}}}", "", head) if indent else head
    _, *parts = re.split(_KEY, head)
    fields = {
        key.lower(): value[:MAX_VALUE_CHARS]
        for key, value in zip(parts[::2], parts[1::2], strict=True)
    }
    if not fields and head.strip():  # the two `---` were only horizontal rules
        return MarkdownDocument({}, text.strip())
    return MarkdownDocument(fields, text[block.end() :].strip(), head)


def _parse_value(source: str) -> object:
    """Parse one value as YAML if it looks like YAML. Otherwise, or on an error, keep its text."""
    plain = source.strip()
    if not plain or (plain[0] not in "\"'|>[{-" and not source.lstrip(" \t").startswith("\n")):
        return plain
    import yaml  # slow to import, and most values are plain

    try:
        # A few aliases of aliases can stand for a value of any size.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml_events(f"key: {source}")):
            return plain
        value = yaml.load(f"key: {source}", yaml.BaseLoader)["key"]
        if isinstance(value, str):
            value.encode()  # an escape may have made half a surrogate pair
    except (yaml.YAMLError, ValueError, OverflowError):
        return plain
    return value


def search_folders(
    kind: str, workspace: str, home: Path, config: Path | None, foreign: bool
) -> Iterator[tuple[Path, str | None]]:
    """Yield the folders to search, strongest first, each with where its links must stay.

    Without `config`, redea's own folders are left out, as skills are only in the shared ones.
    """
    owners = [".agents", ".claude"] if foreign else [".agents"]
    in_project = [".redea", *owners] if config else owners
    folders = project_folders(workspace, home)
    for folder in folders:
        yield from ((Path(folder, owner, kind), folders[-1]) for owner in in_project)
    if config:
        yield config / kind, None
    yield from ((home / owner / kind, None) for owner in owners)


def files_named(folder: Path, name: str) -> list[Path]:
    """Return a folder's file of this name, and then those that spell it in another case.

    Such a file works on the system of a colleague that ignores case. The usual spellings are tried,
    since a folder can be too large to list at each call.
    """
    spellings = dict.fromkeys([name, name.lower(), name.capitalize(), name.upper()])
    return [folder / one for one in spellings if os.path.isfile(f"{folder}/{one}")]


def is_markdown(path: Path) -> bool:
    return path.suffix.lower() == ".md"


def read_markdown(path: Path, within: str | None) -> bytes:
    """Read up to one byte over the limit. With `within`, links must stay in that folder."""
    # These are read outside the sandbox and sent to the provider, so a link must not reach a key.
    target = Path(os.path.realpath(path))
    if within and not (target.is_relative_to(os.path.realpath(within)) and is_markdown(target)):
        raise LeftOut("it is a link to something other than a Markdown file in the project")
    try:
        return read_regular(target, MAX_FILE_BYTES + 1) or b""
    except OSError as error:
        raise LeftOut(error.strerror) from None


def visible_names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def markdown_below(folder: Path, level: int = 1) -> Iterator[Path]:
    """Yield the Markdown files down to the third level. Only the first may have linked folders."""
    for name in visible_names(folder):
        if is_markdown(path := folder / name):
            yield path
        elif level < 3 and (level == 1 or not os.path.islink(path)):
            yield from markdown_below(path, level + 1)


def markdown_files(
    kind: str, workspace: str, home: Path, config: Path, foreign: bool
) -> Iterator[tuple[Path, Path, str | None]]:
    """Yield each file of a kind, strongest first, with its folder and where its links must stay."""
    for folder, within in search_folders(kind, workspace, home, config, foreign):
        if len(paths := list(islice(markdown_below(folder), MAX_FILES + 1))) > MAX_FILES:
            raise UsageError(
                f"{folder} has over {MAX_FILES:,} {kind}. Remove those you do not use."
            )
        yield from ((path, folder, within) for path in paths)


def read_whole(path: Path, within: str | None) -> str:
    """Return a file's text. A long one is not cut, since half a prompt may mean something else."""
    data = read_markdown(path, within)
    if not data:
        raise LeftOut("it is empty")
    if len(data) > MAX_FILE_BYTES:
        raise LeftOut(f"it is over the limit of {MAX_FILE_BYTES // 1024} KB. Shorten it")
    return decode(data)
