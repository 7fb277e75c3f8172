"""Finds the slash commands that Markdown files and skills define, and fills in their templates."""

import os
import re
import shlex
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from redea.errors import UsageError
from redea.files import decode
from redea.project.markdown import (
    NAME,
    LeftOut,
    markdown_files,
    parse_document,
    read_markdown,
    read_whole,
)
from redea.project.skills import Skill, find_skills

_PLACEHOLDER = r"\$ARGUMENTS(?:\[(?P<index>[0-8])\]|\b)|\$([1-9])(?!\d|[.,]\d)"
_REFERENCE = r"(?<![^\s(])!`([^`\n]+)`|(?m:^```!\n)((?s:.*?))\n```|(?<!\S)@([~\w./-]*\w|\$\w+)"


class SlashCommand(Struct, frozen=True):
    """A prompt template that the user runs as `/name`."""

    name: str
    description: str
    template: str
    flaw: str = ""  # a sentence that says why it cannot be used
    path: str = ""
    is_skill: bool = False
    unused_limits: tuple[str, ...] = ()  # restrictions in its front matter that are not applied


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
                name, document.description, document.body, path=str(path), unused_limits=limits
            )
        except LeftOut as reason:
            flaw = f"The command in {path} cannot be used: {reason}."
            command = SlashCommand(name, f"Cannot be used: {reason}", "", flaw, str(path))
        if re.fullmatch(NAME, name):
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
    """Return the template with `$ARGUMENTS`, `$1` and the like filled in, and how many it had."""
    words = _words(argument)

    def fill(found: re.Match[str]) -> str:
        if not (found["index"] or found[2]):
            return argument
        index = int(found["index"] or int(found[2]) - 1)
        return "".join(words[index : index + 1])

    return re.subn(_PLACEHOLDER, fill, template)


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
