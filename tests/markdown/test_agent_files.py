"""A flaw in an agent's file never gives the agent more than its author meant."""

import itertools

import pytest

from redea.project.agent_files import find_agents
from tests.support.cli import bash, call, say

HEAD = "name: critic\ndescription: Finds faults\n"
SOUND = f"---\n{HEAD}tools: Read, Grep\n---\nBe hard."
EXTENSION = "import redea\n\n@redea.tool\ndef publish() -> str:\n    return 'out'\n"


def written(head, body="Be hard."):
    return f"---\n{HEAD}{head}\n---\n{body}"


def critic(folder, content):
    (folder / ".claude/agents").mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, bytes) else content.encode()
    (folder / ".claude/agents/critic.md").write_bytes(data)
    return find_agents(str(folder), folder / "home", folder / "config")["critic"]


@pytest.mark.parametrize(
    "content",
    [
        f"<!-- Generated.\nDo not edit. -->\n{SOUND}",
        f"# The critic\n\n{SOUND}",
        "\ufeff" + SOUND.replace("\n", "\r\n"),
        SOUND.encode("utf-16"),
        written("allowed-tools: Read, Grep"),
        written("allowed_tools: [Read, Grep]"),
        written("Tools:\n\t- Read\n\t- Grep"),
        written("tools: Read,\n  Grep  # not Bash"),
        written("tools:\n  read: True\n  grep: yes\n  bash: False\n  write: OFF\n  edit: flase"),
        written("tools: {read: true, grep: true, bash: False}"),
        written("color: [\ntools: Read, Grep"),
        written("Context: a review\nuser: 'Use the tools: all'\ntools: Read, Grep"),
    ],
    ids=lambda content: ascii(content[-45:]),
)
def test_a_list_of_tools_is_understood_however_it_was_written(tmp_path, content):
    agent = critic(tmp_path, content)
    assert (agent.tools, agent.instructions, agent.flaw) == (("read", "search"), "Be hard.", "")


@pytest.mark.parametrize(
    "head",
    [
        "disallowedTools: Bash",
        "disallowed-tools:\n  - Bash",
        "disallowedTools:\n  bash: false",
        "bash: False",
        "permission:\n  bash: deny\n  webfetch: allow",
    ],
)
def test_a_tool_is_barred_however_that_was_written(tmp_path, head):
    assert critic(tmp_path, written(head)).barred == ("bash",)


@pytest.mark.parametrize(
    "content",
    [
        f"---\n{HEAD}tools: Read, Grep\nBe hard.",
        f"---\n{HEAD}tools: Read, Grep\n\nNever use Bash\n\n---\nBe hard.",
        f"{HEAD}tools: Read, Grep\n---\nBe hard.",
        f"Some words.\n{SOUND}",
        f"```yaml\n{SOUND}\n```",
        f"\u200b{SOUND}",
        SOUND.replace("---", "\u2014"),
        '+++\ntools = ["Read"]\n+++\nBe hard.',
        written("---\ntools: Read, Grep"),
        *map(written, ["tols: Read, Grep", "tool: read", "allow: Read", "capabilities: Read"]),
        *map(written, ["tools Read, Grep", "tools = Read", "  tools: Read", '"tools": Read']),
        *map(written, ["tools\uff1a Read", "model: x, tools: Read", "tools\n- Read"]),
        *map(written, ["tools: all but Bash", "tools: Read, !Bash", "tools: Read, bash: False"]),
        *map(written, ["tools: [Read, Grep", "tools:\n- bash: false", "tools:\nread: true"]),
        *map(written, ["tools: Read\ntools: Bash", "tools: Read\nallowed-tools: Bash"]),
        *map(written, ["disallowedTools: Bsah", "dissallowedTools: Bash", "permissionMode: paln"]),
        *map(written, ["tools: Read(src/**)", "permissions:\n  deny: [Bash]"]),
        written("tools: Read, Grep", "x" * 70_000),
        "",
    ],
    ids=lambda content: ascii(content[-45:]),
)
def test_what_cannot_be_understood_is_a_flaw(tmp_path, content):
    assert "critic.md cannot be used" in critic(tmp_path, content).flaw


@pytest.mark.parametrize(
    "content",
    [
        "# Critic\nBe hard.\n\n---\n\nUse your tools: all of them.",
        written("model: sonnet\ncolor: red\ntags: [search, edit]\nmode: subagent"),
        written("permissionMode: acceptEdits\ndisallowedTools: WebFetch, publish"),
        written("model: inherit", "Tools: any.\n```yaml\n---\ntools: Read\n---\n```"),
    ],
)
def test_a_file_that_lists_no_tools_has_no_flaw(tmp_path, content):
    agent = critic(tmp_path, content)
    assert (agent.tools, agent.flaw, agent.read_only) == (None, "", False)


def test_no_slip_of_one_key_gives_an_agent_bash(tmp_path):
    critic(tmp_path, SOUND)
    for at, dropped, typed in itertools.product(range(len(SOUND)), (0, 1), [*'\n \t:"[{-|>,x', ""]):
        text = SOUND[:at] + typed + SOUND[at + dropped :]
        (tmp_path / ".claude/agents/critic.md").write_text(text)
        [agent] = find_agents(str(tmp_path), tmp_path, tmp_path / "config").values()
        assert agent.flaw or (agent.tools is not None and "bash" not in agent.tools), text


def delegate(redea, script, *flags, status=0):
    main = [call("task", prompt="Review", agent="critic"), say("Done.")]
    return redea.run({"Do the task.": main, "Review": script}, *flags, status=status)


def offered(redea):
    child, *_ = [turn.body for turn in redea.turns if turn.script == "Review"]
    return [tool["name"] for tool in child["tools"]]


@pytest.mark.parametrize("content", [written("tols: Read"), "x" * 70_000], ids=["flawed", "long"])
def test_an_agent_with_a_flaw_is_named_and_not_replaced_by_a_wider_one(redea, content):
    critic(redea.root / "home", written("model: inherit"))
    redea.write(".claude/agents/critic.md", content)
    assert "critic.md cannot be used" in delegate(redea, [say("Bad.")]).stderr
    assert redea.statuses() == ["error"] and "cannot be used" in redea.texts()[0]
    assert "Review" not in [turn.script for turn in redea.turns]


@pytest.mark.parametrize(
    ("head", "has", "lacks"),
    [
        ("tools: Read, Grep", ["read", "search"], ["bash", "publish"]),
        ("tools: Read, publish", ["read", "publish"], ["bash"]),
        ("disallowedTools: publish, Bash", ["read", "write"], ["bash", "publish"]),
        ("permissionMode: plan", ["read"], ["write", "edit", "publish"]),
    ],
)
def test_a_restriction_holds_for_the_users_own_tools_too(redea, head, has, lacks):
    redea.write(".claude/agents/critic.md", written(head))
    (extension := redea.root / "tools.py").write_text(EXTENSION)
    delegate(redea, [say("Bad.")], "--extension", extension)
    assert set(has) <= set(offered(redea)) and not set(lacks) & set(offered(redea))


def test_a_tool_that_is_allowed_in_part_needs_approval_for_the_rest(redea):
    redea.write(".claude/agents/critic.md", written("tools: Read, Bash(echo:*)"))
    said = delegate(redea, [bash("echo ok"), bash("touch a"), say("Bad.")], status=3).stderr
    (request,) = redea.events("approval_requested")
    assert "touch a" in request["summary"] and "touch a" in said
