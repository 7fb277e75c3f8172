"""Finds and reads the Markdown files that define skills and slash commands, and parses agents'.

Their front matter is often not valid YAML: `description: Use when: asked` is common, and other
harnesses accept it. So each key is parsed by itself, and one flaw costs at most one value. Plain
values need no YAML parser, which keeps that library off the launch path.
"""

import os
import re
import shlex
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path

from msgspec import Struct

from redea.errors import UsageError
from redea.files import decode, read_regular
from redea.nested import yaml_events
from redea.project.root import project_folders
from redea.text import abridged, count, one_line

MAX_FILE_BYTES = 65_536
MAX_FILES = 5000  # files of one kind in one folder
_MAX_DESCRIPTION_CHARS = 1024
_SHORTER_DESCRIPTIONS = (512, 256, 128, 64, 32)  # characters
_NAME = r"\w[\w.:+-]{0,127}"
_PLACEHOLDER = r"\$ARGUMENTS(?:\[(?P<index>[0-8])\]|\b)|\$([1-9])(?!\d|[.,]\d)"
_FRONT_MATTER = (
    r"(?ms)(?:\s*+<!--.*?-->)*+\s*---[ \t]*\n"
    r"(?:---\n(?=[a-z-]+:))?"  # YAML that was pasted with its own marker
    r"(.*?)^(?:---|\.\.\.)[ \t]*$"
)
_KEY = r"(?m)^([A-Za-z][\w-]*)[ \t]*:(?!//)"
MAX_VALUE_CHARS = 8192
_REFERENCE = r"(?<![^\s(])!`([^`\n]+)`|(?m:^```!\n)((?s:.*?))\n```|(?<!\S)@([~\w./-]*\w|\$\w+)"


class LeftOut(Exception):
    """A file is not used. The message gives the reason."""


class Skill(Struct, frozen=True):
    """Instructions that the model reads on demand. Only the description is in its prompt."""

    name: str
    description: str
    path: str  # of its SKILL.md, with links resolved, so that a sandbox can be given its folder
    for_model: bool = True
    for_user: bool = True
    has_hooks: bool = False


class SlashCommand(Struct, frozen=True):
    """A prompt template that the user runs as `/name`."""

    name: str
    description: str
    template: str
    flaw: str = ""  # a sentence that says why it cannot be used
    path: str = ""
    is_skill: bool = False
    unused_limits: tuple[str, ...] = ()  # keys of its front matter


def find_skills(
    workspace: str, home: Path, *, foreign: bool = True
) -> tuple[list[Skill], list[str]]:
    """Return the skills, sorted by name, and warnings. A project's skill hides the user's."""
    skills: dict[str, Skill] = {}
    warnings = []
    for folder, within in _folders("skills", workspace, home, None, foreign):
        paths = [p for name in _listing(folder) for p in files_named(folder / name, "SKILL.md")[:1]]
        if len(paths) > MAX_FILES:
            warnings.append(f"Only the first {MAX_FILES:,} skills in {folder} are used.")
        for path in paths[:MAX_FILES]:
            try:
                skill = _skill(path, within)
                skills.setdefault(skill.name, skill)
            except LeftOut as reason:
                warnings.append(f"{path} was left out: {reason}.")
    return [skills[name] for name in sorted(skills)], list(dict.fromkeys(warnings))


def describe_skills(skills: Sequence[Skill], room: int) -> tuple[str, str]:
    """Return the list that the model is shown, in `room` bytes, and a warning if that cuts it."""
    skills = [skill for skill in skills if skill.for_model]
    for width in (_MAX_DESCRIPTION_CHARS, *_SHORTER_DESCRIPTIONS):
        lines = [f"\n- {s.name}: {one_line(s.description, width)} ({s.path})" for s in skills]
        sizes = list(accumulate(len(line.encode(errors="replace")) for line in lines))
        if (shown := bisect(sizes, room)) == len(skills):
            break
    text = f"Skills. When one fits the task, read its file first:{''.join(lines[:shown])}"
    if rest := skills[shown:]:
        folders = list(dict.fromkeys(str(Path(skill.path).parents[1]) for skill in rest))
        text += f"\nThere are {len(rest)} more, in {', '.join(abridged(folders, 4))}."
    elif width == _MAX_DESCRIPTION_CHARS:
        return text if skills else "", ""
    return text, (
        f"The list of {count(len(skills), 'skill')} is too long for the context window, so the "
        f"model is told of {shown}, in {width} characters each. Remove those that you do not use."
    )


def find_commands(
    workspace: str, home: Path, config: Path, *, foreign: bool = True
) -> dict[str, SlashCommand]:
    """Return commands and skills by name, without the slash. `git/sync.md` is `git:sync`."""
    commands: dict[str, SlashCommand] = {}
    for path, folder, within in markdown_files("commands", workspace, home, config, foreign):
        name = "-".join(":".join(path.relative_to(folder).with_suffix("").parts).split())
        try:
            document = parse_document(read_whole(path, within))
            if not document.body:
                raise LeftOut("it has no prompt after its front matter")
            limits = tuple(key for key in ("hooks", "disallowed-tools") if key in document.fields)
            command = SlashCommand(
                name, document.description, document.body, "", str(path), False, limits
            )
        except LeftOut as reason:
            flaw = f"The command in {path} cannot be used: {reason}."
            command = SlashCommand(name, f"Cannot be used: {reason}", "", flaw, str(path))
        if re.fullmatch(_NAME, name):
            commands.setdefault(name, command)
    for skill in find_skills(workspace, home, foreign=foreign)[0]:
        if skill.for_user and skill.name not in commands:
            with suppress(LeftOut):
                commands[skill.name] = _skill_as_command(skill)
    return commands


def _skill_as_command(skill: Skill) -> SlashCommand:
    folder = os.path.dirname(skill.path)
    body = parse_document(decode(read_markdown(Path(skill.path), None))).body
    template = f"Follow this skill, whose files are in {folder}.\n\n{body}"
    template = template.replace("${CLAUDE_SKILL_DIR}", folder)
    return SlashCommand(skill.name, skill.description, template, path=skill.path, is_skill=True)


def name_and_argument(prompt: str) -> tuple[str, str]:
    """Split a prompt such as `/review the parser`. A line break ends the name too."""
    name, *rest = re.split(r"\s", prompt[1:], maxsplit=1)
    return name, "".join(rest)


def expand(command: SlashCommand, argument: str) -> str:
    """Return a command's prompt, or raise UsageError if its file has a flaw.

    The argument is appended if the template has no place for it.
    """
    if command.flaw:
        raise UsageError(command.flaw)
    text, filled = _filled(command.template, argument := argument.strip())
    return text if filled or not argument else f"{text}\n\n{argument}"


def references(command: SlashCommand, argument: str) -> tuple[str, ...]:
    """Return the template's commands to run, each after a `!`, and its files, each after an `@`."""
    found = (
        f"@{path}" if path else f"!{inline or block}"
        for inline, block, path in re.findall(_REFERENCE, command.template)
    )
    return tuple(dict.fromkeys(_filled(one, argument.strip())[0] for one in found))


def _filled(template: str, argument: str) -> tuple[str, int]:
    words = _words(argument)

    def fill(found: re.Match[str]) -> str:
        if not (found["index"] or found[2]):
            return argument
        index = int(found["index"] or int(found[2]) - 1)
        return "".join(words[index : index + 1])

    return re.subn(_PLACEHOLDER, fill, template)


class MarkdownDocument(Struct, frozen=True):
    """A Markdown file, split into its front matter and its body."""

    fields: dict[str, str]  # the source of each value, by its key in lower case
    body: str
    head: str = ""  # the front matter's own text

    def text(self, key: str) -> str:
        source = self.fields.get(key.lower(), "")
        return value.strip() if isinstance(value := _parse_value(source), str) else source.strip()

    def word(self, key: str) -> str:
        """Return a value that is no prose, so that a `#` after it can only begin a comment."""
        return re.split(r"(?:^|\s)#", self.text(key), maxsplit=1)[0].strip()

    def value(self, key: str) -> object:
        """Return a text, a list or a dict. What is not valid YAML stays text."""
        return _parse_value(self.fields.get(key.lower(), ""))

    def name(self, fallback: str) -> str:
        for given in (self.word("name"), fallback):
            if re.fullmatch(_NAME, name := "-".join(given.split())):
                return name
        raise LeftOut("its name must be letters, digits and hyphens")

    @property
    def description(self) -> str:
        first_line = self.body.partition("\n")[0].lstrip("# ")
        return " ".join((self.text("description") or first_line).split())[:_MAX_DESCRIPTION_CHARS]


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
    if not fields and head.strip():  # two horizontal rules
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


def _skill(path: Path, within: str | None) -> Skill:
    document = parse_document(decode(read_markdown(path, within)[:MAX_FILE_BYTES]))
    if not document.fields and document.body.startswith("---"):
        raise LeftOut("its front matter must be `key: value` lines between two that are `---`")
    name = document.name(path.parent.name)
    if not (description := document.description):
        raise LeftOut("it has no description")
    return Skill(
        name,
        description,
        os.path.realpath(path),
        document.word("disable-model-invocation").lower() not in ("true", "yes"),
        document.word("user-invocable").lower() not in ("false", "no"),
        "hooks" in document.fields,
    )


def _words(argument: str) -> list[str]:
    """Split an argument into the words for `$1` to `$9`, honouring quotes."""
    lexer = shlex.shlex(argument, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    if re.search(r"\w'\w", argument):  # an apostrophe, not a quotation
        lexer.quotes = '"'
    try:
        return list(islice(lexer, 9))
    except ValueError:
        return argument.split()


def _folders(
    kind: str, workspace: str, home: Path, config: Path | None, foreign: bool
) -> Iterator[tuple[Path, str | None]]:
    """Yield the folders to search, strongest first, each with where its links must stay."""
    owners, folders = [".agents", *[".claude"] * foreign], project_folders(workspace, home)
    for folder in folders:
        yield from (
            (Path(folder, x, kind), folders[-1]) for x in [".redea"] * bool(config) + owners
        )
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


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def markdown_below(folder: Path, depth: int = 3) -> Iterator[Path]:
    for name in _listing(folder):
        if is_markdown(folder / name):
            yield folder / name
        elif depth > 1 and (depth == 3 or not os.path.islink(folder / name)):
            yield from markdown_below(folder / name, depth - 1)


def markdown_files(
    kind: str, workspace: str, home: Path, config: Path, foreign: bool
) -> Iterator[tuple[Path, Path, str | None]]:
    """Yield each file of a kind, strongest first, with its folder and where its links must stay."""
    for folder, within in _folders(kind, workspace, home, config, foreign):
        if len(paths := list(islice(markdown_below(folder), MAX_FILES + 1))) > MAX_FILES:
            raise UsageError(
                f"{folder} has over {MAX_FILES:,} {kind}. Remove those you do not use."
            )
        yield from ((path, folder, within) for path in paths)


def read_whole(path: Path, within: str | None) -> str:
    """Return a file's text. A long one is not cut, since half a prompt may mean something else."""
    data = read_markdown(path, within)
    if not 0 < len(data) <= MAX_FILE_BYTES:
        raise LeftOut(
            f"it is over the limit of {MAX_FILE_BYTES // 1024} KB. Shorten it"
            if data
            else "it is empty"
        )
    return decode(data)
