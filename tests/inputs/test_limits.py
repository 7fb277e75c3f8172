"""Nested input has a limit, and no pattern or script takes unbounded work.

Without its bound, most of these would outlast the suite's time-out or use up the memory.
"""

import json

import pytest

from redea.globs import is_ignored, parse_ignore_file
from redea.nested import MAX_DEPTH, parse_json, parse_toml
from redea.policy.grammar import check_rule
from redea.project.agent_files import find_agents
from redea.tools.diagnostics import check_syntax
from tests.policy.test_rules import policy, shell
from tests.support.cli import bash, call, say

TOO_DEEP = "over 100 levels deep"


def wrapped(value, depth, wrap=lambda value: [value]):
    for _ in range(depth):
        value = wrap(value)
    return value


def with_schema(redea, schema, *answers, status=0):
    path = redea.write("schema.json", json.dumps(schema))
    return redea.run([say(json.dumps(x)) for x in answers], "--schema", path, status=status)


def test_the_limit_counts_levels_and_not_text():
    assert parse_json(json.dumps(wrapped("[" * 500, MAX_DEPTH)))
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(ValueError, match=TOO_DEEP):
            parse_json(f"{'[' * depth}1{']' * depth}")
    dots = "a." * 100
    text = f'a = \'{dots}\' # {dots}\nb = """\n{dots}\\"""""\n"{dots}" = [{"1.5, " * 100}]'
    assert len(parse_toml(text)) == 3


def test_a_deep_schema_is_refused(redea):
    schema = wrapped({"type": "string"}, 100, lambda inner: {"properties": {"a": inner}})
    assert TOO_DEEP in with_schema(redea, schema, status=2).stderr


def test_a_long_chain_of_references_is_checked(redea):
    links = {f"n{i}": {"properties": {"a": {"$ref": f"#/$defs/n{i + 1}"}}} for i in range(190)}
    schema = {"$defs": links | {"n190": {}}, "$ref": "#/$defs/n0", "type": "object"}
    path = redea.write("schema.json", json.dumps(schema))
    able = 'model.rules=[{model="*", json_schema="yes", answer_schemas="closed"}]'
    assert redea.run([say("1"), say("{}")], "--schema", path, "--set", able).stdout == "{}\n"


def test_a_pattern_that_backtracks_is_checked(redea):
    words = "one two three four five six seven eight nine ten eleven twelve thirteen"
    with_schema(redea, {"pattern": r"^(\w+\s?)+$"}, f"{words}.", words)
    assert "does not match" in redea.sent()


def test_a_pattern_is_in_json_schemas_dialect(redea):
    schema = {"items": {"pattern": r"^(?<name>\p{L}{1,255})$"}}
    assert json.loads(with_schema(redea, schema, ["a1"], ["ação"]).stdout) == ["ação"]
    assert "$[0]: " in redea.sent()


@pytest.mark.parametrize("schema", [{"pattern": "("}, {"$ref": "#/$defs/none"}, {"$ref": "b.json"}])
def test_a_bad_pattern_or_reference_costs_no_request(redea, schema):
    redea.write("b.json", "{}")
    assert "The schema is invalid" in with_schema(redea, schema, status=1).stderr
    assert not redea.model.requests


def test_a_check_that_would_never_end_is_given_up(redea):
    either = [{"items": {"$ref": "#"}, "type": "array"}, {"items": {"$ref": "#"}, "maxItems": 3}]
    with_schema(redea, {"type": "array", "anyOf": either}, wrapped(1, 60), [])
    assert "could not be checked against the schema in 5 s" in redea.sent()


def test_deep_arguments_run_nothing_and_can_be_exported(redea):
    redea.run([call("bash", command="touch ran", more=wrapped(1, 600)), say("Done.")])
    assert TOO_DEEP in redea.texts()[0] and not (redea.workspace / "ran").exists()
    redea("export", "s", "--format", "atif", "-o", "out.json")
    assert "malformed_arguments" in redea.read("out.json")
    redea("log", "s")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"agents{'.a' * 30_000} = 1", "over 32 parts"),
        ("[agents" + " . 'a'" * 9000 + "]", "over 32 parts"),
        (f'"agents{".a" * 30_000}" = 1', "over 32 parts"),
        (f"answer.schema = {'{a = ' * 150}1{'}' * 150}", TOO_DEEP),
        (f"network.allow = {'[' * 30_000}", TOO_DEEP),
    ],
    ids=range(5),
)
def test_a_deep_setting_is_refused(redea, text, cause):
    redea.write(".redea/config.toml", text)
    error = redea("config", status=2).stderr
    assert cause in error and len(error) < 500


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.toml", "a." * 100_000 + "a = 1"), ("a.yaml", "- " * 100_000)],
    ids=range(2),
)
def test_a_deep_file_that_the_model_writes_is_not_checked(name, text):
    assert check_syntax(name, text) is None


def test_aliases_in_front_matter_are_not_expanded(tmp_path):
    lists = ", ".join(f"&a{i + 1} [*a{i}, *a{i}]" for i in range(60))
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/a.md").write_text(f"---\nother: [&a0 x, {lists}]\n---\nReview.")
    assert find_agents(str(tmp_path), tmp_path, tmp_path)["a"].instructions == "Review."


def test_a_glob_with_many_stars_hides_what_it_matches(redea):
    redea.write(".redea/config.toml", f'sandbox.hide = ["**/{"*a" * 20}*.{{key,pem}}"]')
    redea.write("a" * 100 + ".txt", "public\n")
    redea.write("a" * 100 + ".pem", "private\n")
    redea.run([bash("cat a*"), say("Done.")])
    assert "public" in redea.texts()[0] and "private\n" not in redea.texts()[0]


def test_a_glob_with_too_many_alternatives_is_refused(redea):
    redea.run([call("search", glob="{a,b}" * 40), say("Done.")])
    assert "too many names" in redea.texts()[0]


def test_a_long_line_of_an_ignore_file():
    assert is_ignored([parse_ignore_file(b"[" * 500_000 + b"\nout\n")], "out", False)


def test_a_long_rule_is_refused():
    with pytest.raises(ValueError, match="over 4,096 characters"):
        check_rule("/" * 500_000)


@pytest.mark.parametrize(
    ("script", "decision"),
    [
        (")" * 500_000, "ask"),
        ("a|" * 100_000, "ask"),
        ("<<E\n" * 100_000, "ask"),
        ("cat > table.md <<'E'\n" + "| a | b | c |\n" * 10_000 + "E", "allow"),
        ("a | b\n" * 500, "allow"),
    ],
    ids=range(5),
)
def test_a_script_that_is_costly_to_parse(script, decision):
    assert policy(deny=["git push"]).judge(shell(script)).decision == decision
