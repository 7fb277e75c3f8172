"""Any Markdown file is a skill, a command and an agent, or is left out with a reason."""

import tempfile
from pathlib import Path

import msgspec

from redea.project.agent_files import find_agents
from redea.project.commands import expand, find_commands
from redea.project.instructions import MAX_FILE_BYTES
from redea.project.skills import find_skills
from tests.fuzz.damage import damaged

FIELDS = [
    *("name: critic", "description: Use when: asked", "description: >\n  Two\n  lines"),
    *("tools: Read, Grep", "tools: [Read, 'Bash(git diff:*)']", "tools:\n  - Read\n  - Edit(a/**)"),
    *("tools:\n  bash: false", "permission: {edit: deny}", "disallowedTools: Bash", "# a comment"),
    *("permissionMode: plan", "model: a/b", 'other: "\\u00e9"', "other: [&a [x, y], *a, *a]"),
]
PIECES = [
    *"\n \t:\"'[]{}()-|>&*!#?,a\0é",
    *("\\ud800", "\\UFFFFFFFF", "---\n", "```\n", "<!--", "-->", "- ", "$1", "$ARGUMENTS"),
    *(f"{field}\n" for field in FIELDS),
]
PLACES = ("agents/a.md", "commands/a.md", "skills/a/SKILL.md")


def generate(chance):
    head = "\n".join(chance.sample(FIELDS, chance.randrange(5)))
    return damaged(chance, f"---\n{head}\n---\nReview $1.\n", PIECES).encode()[:MAX_FILE_BYTES]


def check(data):
    with tempfile.TemporaryDirectory() as workspace:
        for place in PLACES:
            path = Path(workspace, ".claude", place)
            path.parent.mkdir(parents=True)
            path.write_bytes(data)
        home = Path(workspace, "home")
        skills, warnings = find_skills(workspace, home)
        agents, commands = find_agents(workspace, home, home), find_commands(workspace, home, home)
    assert len(skills) + len(warnings) == len(agents) == 1
    msgspec.json.encode([skills, warnings, agents, commands])
    for command in commands.values():
        if not command.flaw:
            expand(command, "one 'two three'")
