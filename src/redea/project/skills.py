"""Finds skills, which are folders with a SKILL.md, and lists them for the system prompt."""

import os
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from msgspec import Struct

from redea.files import decode
from redea.project.markdown import (
    MAX_DESCRIPTION_CHARS,
    MAX_FILE_BYTES,
    MAX_FILES,
    LeftOut,
    files_named,
    parse_document,
    read_markdown,
    search_folders,
    visible_names,
)
from redea.text import abridged, count, one_line

_SHORTER_DESCRIPTIONS = (512, 256, 128, 64, 32)  # characters


class Skill(Struct, frozen=True):
    """Instructions that the model reads on demand. Only the description is in its prompt."""

    name: str
    description: str
    path: str  # of its SKILL.md, with links resolved, so that a sandbox can be given its folder
    for_model: bool = True
    for_user: bool = True
    has_hooks: bool = False


def find_skills(
    workspace: str, home: Path, *, foreign: bool = True
) -> tuple[list[Skill], list[str]]:
    """Return the skills, sorted by name, and warnings. A project's skill hides the user's."""
    skills: dict[str, Skill] = {}
    warnings = []
    for folder, within in search_folders("skills", workspace, home, None, foreign):
        paths = [
            p for name in visible_names(folder) for p in files_named(folder / name, "SKILL.md")[:1]
        ]
        if len(paths) > MAX_FILES:
            warnings.append(f"Only the first {MAX_FILES:,} skills in {folder} are used.")
        for path in paths[:MAX_FILES]:
            try:
                skill = _read_skill(path, within)
                skills.setdefault(skill.name, skill)
            except LeftOut as reason:
                warnings.append(f"{path} was left out: {reason}.")
    return [skills[name] for name in sorted(skills)], list(dict.fromkeys(warnings))


def describe_skills(skills: Sequence[Skill], room: int) -> tuple[str, str]:
    """Return the list that the model is shown, in `room` bytes, and a warning if that cuts it."""
    skills = [skill for skill in skills if skill.for_model]
    for width in (MAX_DESCRIPTION_CHARS, *_SHORTER_DESCRIPTIONS):
        lines = [f"\n- {s.name}: {one_line(s.description, width)} ({s.path})" for s in skills]
        sizes = list(accumulate(len(line.encode(errors="replace")) for line in lines))
        if (shown := bisect(sizes, room)) == len(skills):
            break
    text = f"Skills. When one fits the task, read its file first:{''.join(lines[:shown])}"
    if rest := skills[shown:]:
        folders = list(dict.fromkeys(str(Path(skill.path).parents[1]) for skill in rest))
        text += f"\nThere are {len(rest)} more, in {', '.join(abridged(folders, 4))}."
    elif width == MAX_DESCRIPTION_CHARS:
        return text if skills else "", ""
    return text, (
        f"The list of {count(len(skills), 'skill')} is too long for the context window, so the "
        f"model is told of {shown}, in {width} characters each. Remove those that you do not use."
    )


def _read_skill(path: Path, within: str | None) -> Skill:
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
