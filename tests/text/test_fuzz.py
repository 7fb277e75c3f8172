"""Seeded fuzzing of both syntaxes."""

import json
import random

import pytest

from redea.inference.text.encoder import render_call
from redea.inference.text.parser import ProseStream, parse, printed_calls
from redea.session.messages import Call, Text
from tests.text.toolbox import SCHEMAS, TOOLS, calls, prose

PIECES = [
    *(
        '<tool name="write">',
        '<tool name="nonesuch">',
        "<tool ",
        "<tool>",
        "</tool>",
        "<tool_call>",
    ),
    *("</tool_call>", "<function=read>", "<parameter=path>", "</parameter>", "</function>"),
    *("<path>", "</path>", "<content>", "</content>", "<old>", "</old>", "<new>", "</new>"),
    *("<limit>", "</limit>", "<![CDATA[", "]]>", "<result>", "<", ">", "/", "&amp;", "Answer:"),
    *("```json\n", "```xml\n", "```python\n", "\n```", "```", "`", "`" * 20, " " * 500),
    *('{"name": "write"', '{"name": ', ', "arguments": ', '{"path": ', '"a"', '"function"'),
    *("{", "}", "[", "]", '"', "'", ",", ":", "\\", "\\ud800", "null", "True", "1e999", "7"),
    *("\n", "\r\n", " ", "\x00", "word", "é", "😀", "Some ordinary words that go on for a while. "),
]
SEEDS = range(10)


def noise(chance, most=25):
    return "".join(chance.choices(PIECES, k=chance.randrange(most)))


def some_call(chance):
    return chance.choice(
        [
            ("write", {"path": "a.txt", "content": noise(chance, 8)}),
            ("edit", {"path": "a", "old": noise(chance, 8), "new": noise(chance, 8), "all": True}),
            ("read", {"path": noise(chance, 3), "limit": chance.randrange(1000)}),
            ("todo", {"items": [noise(chance, 4), noise(chance, 4)]}),
        ]
    )


def some_reply(chance):
    if chance.random() < 0.5:
        return noise(chance)
    text = render_call(chance.choice(["xml", "json"]), *some_call(chance))
    start = chance.randrange(len(text))
    damaged = text[:start] + noise(chance, 3) + text[start + chance.randrange(10) :]
    return noise(chance, 4) + damaged + noise(chance, 4)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("protocol", ["xml", "json"])
def test_any_calls_survive_being_written_and_read(protocol, seed):
    chance = random.Random(seed)
    for _ in range(200):
        made = [some_call(chance) for _ in range(chance.randint(1, 3))]
        text = "\n".join(render_call(protocol, *call) for call in made)
        assert calls(text) == made, text


@pytest.mark.parametrize("seed", SEEDS)
def test_any_reply_gives_sound_blocks(seed):
    chance = random.Random(seed)
    for _ in range(500):
        text, cut = some_reply(chance), chance.random() < 0.3
        blocks = parse(text, SCHEMAS, cut)
        made = [block for block in blocks if isinstance(block, Call)]
        for call in [*made, *printed_calls(text, TOOLS, cut)]:
            assert call.name and call.arguments.encode() is not None
            assert call.problem or isinstance(json.loads(call.arguments), dict), text
        assert made or blocks == ([Text(text)] if text else []), text


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("label", ["", "Answer:"])
def test_what_streams_is_the_start_of_the_prose_however_the_reply_is_cut_up(label, seed):
    chance = random.Random(seed)
    for _ in range(200):
        text, stream, shown, at = some_reply(chance), ProseStream(label), "", 0
        while at < len(text):
            size = chance.choice([1, 2, 5, 40])
            shown, at = shown + stream.feed(text[at : at + size]), at + size
        assert stream.shown == len(shown)
        assert prose(stream.unlabelled(text)).startswith(shown), text
