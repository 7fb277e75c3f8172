from pathlib import Path

import msgspec
import pytest

from redea.session.messages import Call
from redea.tools.catalog import BY_NAME, describe, kind_of
from redea.tools.files.change import intended_digests
from redea.views import items


def test_the_derived_schemas_are_the_bytes_that_recorded_requests_hold():
    recorded = (Path(__file__).parents[1] / "fixtures/tool_specs.jsonl").read_bytes().splitlines()
    assert [msgspec.json.encode(tool.spec) for tool in BY_NAME.values()] == recorded


@pytest.mark.parametrize(
    ("name", "arguments", "title", "kind"),
    [
        ("bash", '{"command": "ls\\npwd", "timeout": 3}', "bash ls ⏎ pwd", "execute"),
        ("search", '{"glob": "*.py", "pattern": "x"}', "search x *.py", "search"),
        ("write", '{"path": "a", "content": "b"}', "write a", "edit"),
        ("job", '{"action": "wait", "id": 2}', "job wait 2", "execute"),
        ("task", '{"prompt": "Look", "agent": "explore"}', "task Look", "other"),
        ("read", '{"path": ', 'read {"path":', "read"),
        ("mine", '{"path": "a", "force": true}', 'mine {"path": "a", "force": true}', "other"),
    ],
)
def test_a_call_is_shown_as_its_tool_declares(name, arguments, title, kind):
    assert (describe(Call("1", name, arguments)), kind_of(name)) == (title, kind)


def test_several_edits_are_shown_as_hunks():
    edits = '[{"old": "a", "new": "b"}, {"old": "c", "new": "d", "all": true}]'
    item = items._call(1, Call("1", "edit", f'{{"path": "f", "edits": {edits}}}'))
    assert (item.text, item.detail, item.diff) == ("f", "-a\n+b\n@@\n-c\n+d", True)


def test_only_the_contents_to_be_written_are_intended():
    intent = {"files": [["/a", "old", "new"], ["/gone", "was", None]]}
    assert intended_digests(intent) == {"new"}
    assert intended_digests({"key": "k", "arguments": {"files": ["x"]}}) == set()
