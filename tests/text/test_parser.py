import pytest

from redea.inference.text.parser import ProseStream, parse
from tests.text.toolbox import SCHEMAS, calls, prose

XML = '<tool name="write"><path>a.txt</path><content>hello</content></tool>'
JSON = '{"name": "write", "arguments": {"path": "a.txt", "content": "hello"}}'
WRITE = ("write", {"path": "a.txt", "content": "hello"})


@pytest.mark.parametrize(
    "text",
    [
        XML,
        f"```xml\n{XML}\n```",
        f"```\n{XML}\n```",
        "<tool name='write'>\n  <path>a.txt</path>\n  <content>hello</content>\n</tool>",
        "<tool name=write><content>hello</content><path>\na.txt\n</path></tool>",
        '<tool name="write"><path>a.txt</path><content><![CDATA[hello]]></content></tool>',
        XML.removesuffix("</tool>"),
        "<tool_call>\n<function=write>\n<parameter=path>\na.txt\n</parameter>\n"
        "<parameter=content>hello</parameter>\n</function>\n</tool_call>",
        '<function_calls><invoke name="write"><parameter name="path">a.txt</parameter>'
        '<parameter name="content">hello</parameter></invoke></function_calls>',
        JSON,
        f"```json\n{JSON}\n```",
        f"```JSON\r\n{JSON}\r\n```",
        f"```json\n{JSON}",
        f"```json {JSON}```",
        f"<tool_call>\n{JSON}\n</tool_call>",
        f"[TOOL_CALLS][{JSON}]",
        f'{{"tool_calls": [{{"type": "function", "function": {JSON}}}]}}',
        '{"arguments": {"path": "a.txt", "content": "hello",}, "name": "write",}',
        '{"tool": "write", "parameters": {"path": "a.txt", "content": "hello"}}',
        '{"name": "write", "path": "a.txt", "content": "hello"}',
        r'{"name": "write", "arguments": "{\"path\": \"a.txt\", \"content\": \"hello\"}"}',
    ],
)
def test_spellings_of_one_call(text):
    assert calls(text) == [WRITE]
    assert prose(text).strip() == ""


@pytest.mark.parametrize(
    "code",
    [
        "if (a < b && c > d) { return '&amp;'; }\n",
        "<html><body><path>x</path></body></html>",
        "<entry><content>nested</content><id>1</id></entry>",
        "a stray </content> in the middle",
        "a stray </tool> and </path> too",
        "an open <content> that never closes",
        "```json\n" + JSON + "\n```\n",
        f"Call it like this: {XML} and wait.",
        f"Two calls:\n{XML}\n{XML}\n",
        "  indented, with trailing space \n\n",
        "",
    ],
)
def test_xml_values_are_raw(code):
    call = f'<tool name="write"><path>a</path><content>{code}</content></tool>'
    assert calls(f"{call}\n{XML}") == [("write", {"path": "a", "content": code}), WRITE]


def test_line_breaks_around_a_value_are_layout_but_a_file_keeps_its_last():
    text = '<tool name="write">\n<path>\na.py\n</path>\n<content>\n  x = 1\n</content>\n</tool>'
    assert calls(text) == [("write", {"path": "a.py", "content": "  x = 1\n"})]


def test_json_strings_may_hold_raw_lines_fences_and_undefined_escapes():
    text = (
        '```json\n{"name": "write", "arguments": {"path": "a", "content": "```\n\\d+,}\n```"}}\n```'
    )
    assert calls(text) == [("write", {"path": "a", "content": "```\n\\d+,}\n```"})]


@pytest.mark.parametrize(
    "text",
    [
        f"{XML}\n{XML}",
        f"```xml\n{XML}\n{XML}\n```",
        f"```json\n{JSON}\n```\n```json\n{JSON}\n```",
        f"```json\n{JSON}\n{JSON}\n```",
        f"```json\n[{JSON}, {JSON}]\n```",
        f"{XML}```json\n{JSON}\n```",
    ],
)
def test_several_calls(text):
    assert calls(text) == [WRITE, WRITE]
    assert prose(text).strip() == ""


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('<tool name="read"><path>12</path><limit> 5 </limit></tool>', {"path": "12", "limit": 5}),
        ('{"name": "read", "arguments": {"path": 12, "limit": "5"}}', {"path": "12", "limit": 5}),
        ('{"name": "read", "arguments": {"limit": "many"}}', {"limit": "many"}),
        ('<tool name="bash"><timeout>1.5</timeout></tool>', {"timeout": 1.5}),
        ('<tool name="edit"><all>True</all><new/></tool>', {"all": True, "new": ""}),
        ('{"name": "edit", "arguments": {"all": True}}', {"all": True}),
        ('<tool name="todo"><items>["a", "b"]</items></tool>', {"items": ["a", "b"]}),
        ('{"name": "write", "arguments": {"content": {"a": 1}}}', {"content": '{"a": 1}'}),
        ('<tool name="read"><path>a</path><lines>3</lines></tool>', {"path": "a", "lines": "3"}),
        ('<tool name="ping"/>', {}),
        ('{"name": "ping"}', {}),
        ('{"name": "nonesuch", "arguments": {"x": "1"}}', {"x": "1"}),
    ],
)
def test_values_take_the_type_that_the_schema_gives(text, arguments):
    assert [found for _, found in calls(text)] == [arguments]


@pytest.mark.parametrize(
    ("text", "name", "feedback"),
    [
        ('<tool name="write"><path>a</content></tool>', "write", "<path> is not closed by </path>"),
        ('<tool name="bash">ls -l</tool>', "bash", "<command>...</command>, or </tool>, but found"),
        ('<tool name="read"><path>a</path><path>b</path></tool>', "read", "<path> is given twice"),
        ("<tool><path>a</path></tool>", "unknown", 'must begin with <tool name="NAME">'),
        ('<tool name="read" path="a"></tool>', "unknown", 'must begin with <tool name="NAME">'),
        ('<tool name="write"><path>a</path><content>half', "write", "<content> is not closed"),
        (f"```json\n{JSON[:-1]}\n```", "write", "ends before every { and [ is closed"),
        ('{"name": "bash", "arguments": {"command": "echo "hi""}}', "bash", "near `"),
        ("{'name': 'bash', 'arguments': {'command': 'ls'}}", "bash", "Use double quotes"),
        ('{"name": "bash", "arguments": ["ls"]}', "bash", '"arguments" must be an object'),
        ('{"arguments": {"command": "ls"}}', "unknown", "No tool is named"),
        pytest.param(
            '{"name": "bash", "arguments": ' + "[" * 50_000 + "]" * 50_000 + "}",
            "bash",
            "too deeply",
            id="deep",
        ),
        ("<tool_call>bash ls</tool_call>", "unknown", "holds no call"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_gets_precise_feedback(text, name, feedback):
    [(found, problem)] = calls(text)
    assert found == name
    assert feedback in problem
    assert prose(text).strip() == ""


@pytest.mark.parametrize(
    "broken",
    [
        '<tool name="bash">ls</tool>',
        XML.replace("</content>", ""),
        XML.replace("</content>", "</content> oops"),
        f"```json\n{JSON[:-1]}\n```",
    ],
)
def test_a_malformed_call_does_not_swallow_the_next(broken):
    (_, problem), second = calls(f"{broken}\nAnd then:\n{XML}")
    assert isinstance(problem, str) and second == WRITE


@pytest.mark.parametrize("text", [XML[:-7], XML[:-20], f"```json\n{JSON[:-5]}"])
def test_a_call_cut_off_by_the_output_limit_is_never_completed_by_guessing(text):
    [(_, problem)] = calls(text, cut=True)
    assert "output limit" in problem


@pytest.mark.parametrize(
    "text",
    [
        f"Write `{XML}` to make a file.",
        f"Write ``{JSON}`` to make a file.",
        f"```python\nexample = '{XML}'\n```",
        '```json\n{"name": "my-package", "version": "1.0"}\n```',
        '{"name": "search", "stars": 5}',
        '{"name": "search"}',
        '{"name": "main", "arguments": ["argc", "argv"]}',
        '{"name": "read", "description": "Reads.", "parameters": {"type": "object"}}',
        f'{{"example": {JSON}}}',
        "<toolbar> and <tools> are elements; so is <function>, and a < b.",
    ],
)
def test_what_only_resembles_a_call_is_prose(text):
    assert calls(text) == []
    assert prose(text) == text


def test_a_call_follows_quoted_code_even_if_its_fence_is_left_open():
    assert calls(f"```python\nx = 1\n```\n{XML}") == [WRITE]
    assert calls(f"```python\nx = 1\n{XML}") == [WRITE]
    assert calls(f'It began {{"a": 1, so:\n{XML}') == [WRITE]
    assert calls(f'It began {{"a": 1, so:\n```json\n{JSON}\n```') == [WRITE]


def test_whatever_follows_an_imagined_result_is_dropped():
    text = f'First.\n{XML}\n<result name="write">\nCreated.\n</result>\nNext.\n{XML}'
    assert calls(text) == [WRITE]
    assert prose(text).strip() == "First."


def test_a_malformed_call_keeps_the_models_own_text():
    [call] = parse('<tool name="bash">ls</tool>', SCHEMAS)
    assert call.arguments == '<tool name="bash">ls</tool>'


@pytest.mark.parametrize("call", [XML, f"```json\n{JSON}\n```", f"<tool_call>{JSON}</tool_call>"])
def test_prose_streams_at_once_and_markup_never(call):
    stream = ProseStream()
    assert [stream.feed(character) for character in "Hi.\n"] == list("Hi.\n")
    assert "".join(stream.feed(character) for character in call) == ""


def test_code_in_an_answer_streams_too():
    text = "Use `x[i] < y`:\n```python\n" + "total = total + 1\n" * 10
    stream = ProseStream()
    assert "".join(map(stream.feed, text)) == text
