import pytest

from redea.errors import UsageError
from redea.inference import answers
from redea.inference.profile import Profile

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def profile(**quirks):
    return Profile(provider="test", model="m", api="chat", **quirks)


@pytest.mark.parametrize(
    ("quirks", "forced"),
    [
        ({"force_tool": "yes"}, True),
        ({"force_tool": "no"}, False),
        ({}, False),
        ({"tool_protocol": "xml", "grammar": "yes"}, True),
        ({"tool_protocol": "xml", "force_tool": "yes"}, False),
    ],
)
def test_a_call_is_forced_where_it_can_be_and_asked_for_elsewhere(quirks, forced):
    order = answers.instruction_to_call("todo", profile(**quirks))
    assert order == (None if forced else "Call the tool `todo` now.")


@pytest.mark.parametrize(
    "text", ['{"n": 1}', '```json\n{"n": 1}\n```', 'Here:\n```\n{"n": 1}\n```\n']
)
async def test_a_fitting_answer_stands(text):
    assert await answers.schema_mismatch(text, SCHEMA) is None
    assert answers.answer_json(text) == '{"n": 1}'


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("One.", "not JSON"),
        ("", "not JSON"),
        ('{"n": NaN}', "NaN is not a JSON value"),
        ("[" * 100_000, "not JSON"),
        ("{}", '$: "n" is a required property'),
        ('{"n": "1"}', '$.n: "1" is not of type "integer"'),
        ('{"n": "' + "x" * 10_000 + '"}', 'is not of type "integer"'),
    ],
    ids=lambda value: value[:20],
)
async def test_a_misfit_earns_brief_and_precise_feedback(text, told):
    feedback = await answers.schema_mismatch(text, SCHEMA)
    assert told in feedback and len(feedback) < 500


def test_a_bad_schema_is_the_users_error():
    answers.check_schema(SCHEMA)
    with pytest.raises(UsageError, match=r"invalid at \$\.type"):
        answers.check_schema({"type": "thing"})


async def test_a_reference_to_another_document_is_not_followed(tmp_path):
    other = tmp_path / "other.json"
    other.write_text("{}")
    with pytest.raises(UsageError, match="does not hold"):
        await answers.schema_mismatch("1", {"$ref": other.as_uri()})
