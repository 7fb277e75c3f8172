"""The Markdown files that users keep for agents: skills, commands and agents."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from redea.files import decode
from redea.project.front_matter import Document, parse
from redea.project.instructions import LIMIT, LeftOut, read_markdown

MOST = 200  # files of one kind in one folder
_DESCRIPTION = 1024
_NAME = r"\w[\w.:+-]{0,127}"
_PLACEHOLDER = r"\$ARGUMENTS\b|\$([1-9])(?!\d|[.,]\d)"
_CLAUDE_TOOLS = {
    "glob": "search",
    "grep": "search",
    "ls": "search",
    "multiedit": "edit",
    "notebookedit": "edit",
    "notebookread": "read",
    "bashoutput": "job",
    "killbash": "job",
    "killshell": "job",
    "todoread": "todo",
    "todowrite": "todo",
    "agent": "task",
}


class Skill(Struct, frozen=True):
    name: str
    description: str
    path: str  # of its SKILL.md, with links resolved, so that a sandbox can be given its folder


class SlashCommand(Struct, frozen=True):
    name: str
    description: str
    template: str


class AgentFile(Struct, frozen=True):
    name: str
    description: str
    instructions: str
    tools: tuple[str, ...] | None  # None: whatever its parent has
    barred: tuple[str, ...]  # both by redea's names, if it has such a tool
    model: str | None


def find_skills(workspace: str, home: Path) -> tuple[list[Skill], list[str]]:
    """The skills by name, a project's hiding the user's, and warnings about those left out."""
    skills: dict[str, Skill] = {}
    warnings = []
    for folder, within in _folders("skills", workspace, home):
        paths = [p for name in _listing(folder) if os.path.isfile(p := folder / name / "SKILL.md")]
        if len(paths) > MOST:
            warnings.append(f"Only the first {MOST} skills in {folder} are used.")
        for path in paths[:MOST]:
            try:
                skill = _skill(path, within)
                skills.setdefault(skill.name, skill)
            except LeftOut as reason:
                warnings.append(f"{path} was left out: {reason}.")
    return [skills[name] for name in sorted(skills)], list(dict.fromkeys(warnings))


def _skill(path: Path, within: str | None) -> Skill:
    document = parse(decode(read_markdown(path, within)[:LIMIT]))
    name = _name(document, path.parent.name)
    if not (description := _description(document)):
        raise LeftOut("it has no description")
    return Skill(name, description, os.path.realpath(path))


def find_commands(workspace: str, home: Path, config: Path) -> dict[str, SlashCommand]:
    """By name, without the slash. `git/sync.md` is `git:sync`."""
    commands: dict[str, SlashCommand] = {}
    for path, document in _documents("commands", workspace, home, config):
        name = "-".join(":".join(path.with_suffix("").parts).split())
        if re.fullmatch(_NAME, name) and document.body:
            commands.setdefault(name, SlashCommand(name, _description(document), document.body))
    return commands


def expand(command: SlashCommand, argument: str) -> str:
    """The prompt. What was typed is appended if the template has no place for it."""
    argument = argument.strip()
    words = _words(argument)

    def fill(found: re.Match[str]) -> str:
        return "".join(words[int(found[1]) - 1 : int(found[1])]) if found[1] else argument

    text, filled = re.subn(_PLACEHOLDER, fill, command.template)
    return text if filled or not argument else f"{text}\n\n{argument}"


def _words(argument: str) -> list[str]:
    import shlex

    lexer = shlex.shlex(argument, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    if re.search(r"\w'\w", argument):  # an apostrophe, not a quotation
        lexer.quotes = '"'
    try:
        return list(islice(lexer, 9))
    except ValueError:
        return argument.split()


def find_agents(workspace: str, home: Path, config: Path) -> dict[str, AgentFile]:
    agents: dict[str, AgentFile] = {}
    for path, document in _documents("agents", workspace, home, config):
        if not document.fields and path.stem.lower() == "readme":
            continue
        try:
            name = _name(document, path.stem)
        except LeftOut:
            continue
        # `inherit`, `sonnet` and the like name no provider, so the parent's model is used.
        model = model if "/" in (model := document.text("model")) else None
        given, barred = document.items("tools"), _tools(document.items("disallowedTools") or ())
        tools = None if given is None or "*" in given else _tools(given)
        agent = AgentFile(name, _description(document), document.body, tools, barred, model)
        agents.setdefault(name, agent)
    return agents


def _tools(given: Iterable[str]) -> tuple[str, ...]:
    names = (item.partition("(")[0].strip().lower() for item in given)
    ours = ("mcp" if name.startswith("mcp__") else _CLAUDE_TOOLS.get(name, name) for name in names)
    return tuple(dict.fromkeys(ours))


def _folders(
    kind: str, workspace: str, home: Path, config: Path | None = None
) -> Iterator[tuple[Path, str | None]]:
    """Strongest first, each with the folder that its links must stay in."""
    if config:
        yield Path(workspace, ".redea", kind), workspace
    yield from ((Path(workspace, owner, kind), workspace) for owner in (".agents", ".claude"))
    if config:
        yield config / kind, None
    yield from ((home / owner / kind, None) for owner in (".agents", ".claude"))


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def _walk(folder: Path, depth: int = 3) -> Iterator[Path]:
    for name in _listing(folder)[:MOST]:
        if name.endswith(".md"):
            yield folder / name
        elif depth > 1 and (depth == 3 or not os.path.islink(folder / name)):
            yield from _walk(folder / name, depth - 1)


def _documents(
    kind: str, workspace: str, home: Path, config: Path
) -> Iterator[tuple[Path, Document]]:
    for folder, within in _folders(kind, workspace, home, config):
        for path in islice(_walk(folder), MOST):
            try:
                data = read_markdown(path, within)
            except LeftOut:
                continue
            if 0 < len(data) <= LIMIT:  # half a prompt could mean something else than the whole
                yield path.relative_to(folder), parse(decode(data))


def _name(document: Document, fallback: str) -> str:
    for given in (document.text("name"), fallback):
        if re.fullmatch(_NAME, name := "-".join(given.split())):
            return name
    raise LeftOut("its name must be letters, digits and hyphens")


def _description(document: Document) -> str:
    first_line = document.body.partition("\n")[0].lstrip("# ")
    return " ".join((document.text("description") or first_line).split())[:_DESCRIPTION]
