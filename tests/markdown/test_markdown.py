import os
import subprocess
import sys
from unittest.mock import ANY

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redea.project.agent_files import find_agents
from redea.project.commands import SlashCommand, expand, find_commands
from redea.project.instructions import FoundInstructions
from redea.project.markdown import parse_document
from redea.project.skills import find_skills


@pytest.fixture
def put(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def places(tmp_path):
    (tmp_path / "project").mkdir()
    return str(tmp_path / "project"), tmp_path / "home", tmp_path / "config"


@pytest.mark.parametrize(
    ("content", "description"),
    [
        ("---\nname: pdf\ndescription: Fill forms\n---\nBody", "Fill forms"),
        ("\ufeff---\r\nname: pdf\r\ndescription: Fill forms\r\n---\r\nBody", "Fill forms"),
        ("---\r\ndescription: Café\r\n---\r\n".encode("utf-16"), "Café"),
        ("---\ndescription: Café\n---".encode("cp1252"), "Café"),
        ("\n--- \nDescription: Use when: C# or bug #1\n---\n", "Use when: C# or bug #1"),
        ("---\ndescription: >\n  Fill\n  forms\nlicense: [\n---\n", "Fill forms"),
        ("---\ndescription:\n  Fill\n  forms\n---\n", "Fill forms"),
        ("---\ndescription: Fill\nforms\n# a remark\n---\n", "Fill forms"),
        ("---\n  name: pdf\n  description: Fill forms\n---\n", "Fill forms"),
        ('---\ndescription: "Fill \\"forms\\""\n---\n', 'Fill "forms"'),
        ('---\ndescription: "Fill" forms\n---\n', '"Fill" forms'),
        ("---\ndescription: [beta]\n---\n", "[beta]"),
        ("# Fill forms\nBody", "Fill forms"),
        (f"---\ndescription: {'[' * 5000}\n---\n", "[" * 1024),
        ("<!-- Licence -->\n---\nname: pdf\ndescription: Fill forms\n---\n", "Fill forms"),
        ("---\n---\nname: pdf\ndescription: Fill forms\n---\n", "Fill forms"),
    ],
    ids=range(16),
)
def test_a_skill_is_read_however_it_was_written(put, places, content, description):
    path = put("project/.agents/skills/pdf/SKILL.md", content)
    [skill], warnings = find_skills(*places[:2])
    assert (skill.name, skill.description, skill.path) == ("pdf", description, str(path))
    assert not warnings


def test_a_comment_may_follow_a_name_a_model_or_a_mode(put, places):
    put(
        "config/agents/a.md", "---\nname: critic # ours\nmodel: a/b  # fast\nmode: plan # safe\n---"
    )
    [agent] = find_agents(*places).values()
    assert (agent.name, agent.model, agent.read_only) == ("critic", "a/b", True)


@pytest.mark.parametrize("text", ["---\nname: a\nBody", "---\xa0\nname: a\n---\nBody"])
def test_a_skill_whose_front_matter_cannot_be_read_is_named(put, places, text):
    put("project/.agents/skills/a/SKILL.md", text)
    skills, [warning] = find_skills(*places[:2])
    assert not skills and "front matter" in warning


def test_a_projects_skill_hides_the_users(put, places):
    put("project/.claude/skills/a/SKILL.md", "project")
    put("home/.agents/skills/a/SKILL.md", "home")
    put("home/.claude/skills/b/SKILL.md", "home")
    put("home/.claude/skills/empty/SKILL.md", "")
    skills, [warning] = find_skills(*places[:2])
    assert [(s.name, s.description) for s in skills] == [("a", "project"), ("b", "home")]
    assert "empty/SKILL.md was left out: it has no description" in warning


def test_a_projects_links_reach_only_its_own_markdown(put, places, tmp_path):
    project = tmp_path / "project"
    outside = put("outside/private/SKILL.md", "private")
    env = put("project/.env", "KEY=private")
    put("project/.agents/skills/own/SKILL.md", "own")
    (project / ".agents/skills/out").symlink_to(outside.parent)
    (project / ".claude/commands").mkdir(parents=True)
    (project / ".claude/skills").symlink_to("../.agents/skills")
    (project / ".claude/agents").symlink_to(outside.parent)
    (project / ".claude/commands/env.md").symlink_to(env)
    (project / ".claude/commands/loop.md").symlink_to("loop.md")
    (project / ".claude/commands/again").symlink_to(".")
    os.mkfifo(project / ".claude/commands/pipe.md")
    (project / "src").mkdir()
    (project / "src/AGENTS.md").symlink_to(outside)
    skills, warnings = find_skills(*places[:2])
    assert [skill.name for skill in skills] == ["own"]
    assert "out/SKILL.md was left out: it is a link" in warnings[0]
    commands = [found for found in find_commands(*places).values() if not found.is_skill]
    assert all(found.flaw and not found.template for found in commands)
    [agent] = find_agents(*places).values()
    assert "it is a link" in agent.flaw and not agent.instructions
    assert (
        FoundInstructions(places[0], places[2], places[1]).for_path(f"{places[0]}/src/a.py") == []
    )


def test_the_users_links_are_followed(put, places, tmp_path):
    real = put("dotfiles/pdf/SKILL.md", "Fill forms")
    (tmp_path / "home/.claude").mkdir(parents=True)
    (tmp_path / "home/.claude/skills").symlink_to(tmp_path / "dotfiles")
    assert [skill.path for skill in find_skills(*places[:2])[0]] == [str(real)]


def test_commands_come_from_every_folder(put, places):
    put("project/.redea/commands/fix.md", "---\ndescription: Fix it\n---\nFix $1")
    put("project/.claude/commands/fix.md", "hidden")
    put("project/.claude/commands/git/sync.md", "Pull, then push")
    put("project/.agents/commands/huge.md", "x" * 70_000)
    put("config/commands/mine.md", "---\nRules, not front matter\n---\nMore")
    put("home/.claude/commands/old.md", "Old")
    found = find_commands(*places)
    assert sorted(found) == ["fix", "git:sync", "huge", "mine", "old"]
    assert "over the limit of 64 KB" in found["huge"].flaw
    assert found["fix"] == SlashCommand("fix", "Fix it", "Fix $1", path=ANY)
    assert "not front matter" in found["mine"].template


@pytest.mark.parametrize(
    ("template", "argument", "prompt"),
    [
        ("Fix $ARGUMENTS now", " a  b ", "Fix a  b now"),
        ("$2|$1|$3.", 'a "b c"', "b c|a|."),
        ("$1 $2", r"$2 C:\1", r"$2 C:\1"),
        ("$1|$3", "don't, it's fine", "don't,|fine"),
        ("$1", '"open quote', '"open'),
        ("Spend $100 or $1.50", "on tea", "Spend $100 or $1.50\n\non tea"),
        ("Review", "", "Review"),
    ],
)
def test_expansion(template, argument, prompt):
    assert expand(SlashCommand("c", "", template), argument) == prompt


@pytest.mark.parametrize(
    ("head", "tools", "model"),
    [
        ("tools: Read, Grep, Glob\nmodel: sonnet", ("read", "search"), "sonnet"),
        ("tools:\n- Bash(git diff:*)\n- mcp__a__b\nmodel: openai/x", ("bash", "mcp"), "openai/x"),
        ("tools: [MultiEdit, publish]  # few", ("edit", "publish"), None),
        ("tools:\n  read: true\n  write: false", ("read",), None),
        ("tools: Read Write\ndisallowedTools: Write", ("read", "write"), None),
        ("tools: []", (), None),
        ("tools: '*'\nmodel: inherit", None, "inherit"),
        ("tools:", None, None),
    ],
)
def test_an_agents_tools_and_model(put, places, head, tools, model):
    put("project/.claude/agents/a.md", f"---\nname: critic\ndescription: D\n{head}\n---\nBe hard.")
    put("project/.claude/agents/README.md", "About these agents")
    [agent] = find_agents(*places).values()
    assert (agent.name, agent.description, agent.instructions) == ("critic", "D", "Be hard.")
    assert (agent.tools, agent.model) == (tools, model)
    assert agent.barred == (("write",) if "disallowed" in head else ())


def test_nested_instructions_run_from_below_the_root_to_the_file(put, places):
    put("project/AGENTS.md", "root")
    put("project/a/AGENTS.md", "a")
    put("project/a/CLAUDE.md", "a")
    put("project/a/b/c/CLAUDE.md", "\ufeffc\r\n")
    put("project/z/AGENTS.md", "aside")
    put("other/AGENTS.md", "outside")
    workspace, home, config = places
    nested = FoundInstructions(workspace, config, home).for_path
    assert [i.text for i in nested(f"{workspace}/a/b/c/f.py")] == ["a", "c"]
    assert nested(f"{workspace}/f.py") == nested(f"{workspace}/../other/f.py") == []


def test_plain_front_matter_does_not_load_yaml(put, places):
    put("project/.agents/skills/a/SKILL.md", "---\nname: a\ndescription: Plain\n---\n")
    code = (
        "import sys, pathlib; from redea.project.skills import find_skills;"
        "print(len(find_skills(sys.argv[1], pathlib.Path(sys.argv[1]))[0]), 'yaml' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, places[0]]) == b"1 False\n"


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"\n \t:\"'[]{}-|>&*!#?a\0", "\\ud800", "\\UFFFFFFFF", "---"])))
def test_any_front_matter_gives_text(pieces):
    document = parse_document(f"---\nkey:{''.join(pieces)}\n---\nbody")
    assert document.text("key").encode().decode() == document.text("key")
    assert isinstance(document.value("key"), str | list | dict)
    assert document.body.endswith("body")
