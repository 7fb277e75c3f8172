"""Any reply is prose and sound calls, and what streams is the start of its prose."""

import json

from redea.inference.text.parser import ProseStream, parse, printed_calls
from redea.inference.text.syntax import misshapen_call
from redea.session.messages import Call, Text
from tests.fuzz.damage import chunks, damaged
from tests.text.test_fuzz import PIECES, some_reply
from tests.text.toolbox import SCHEMAS, TOOLS, prose


def generate(chance):
    parts = chunks(chance, damaged(chance, some_reply(chance), PIECES))
    return parts, chance.choice(["", "Answer:"]), chance.random() < 0.3


def check(given):
    parts, label, cut = given
    text = "".join(parts)
    blocks = parse(text, SCHEMAS, cut)
    made = [block for block in blocks if isinstance(block, Call)]
    for call in [*made, *printed_calls(text, TOOLS, cut)]:
        assert call.name and call.arguments.encode() is not None
        assert call.problem or isinstance(json.loads(call.arguments), dict)
    assert made or blocks == ([Text(text)] if text else [])
    misshapen = misshapen_call(text, SCHEMAS, "xml")
    assert misshapen is None or misshapen.problem
    stream = ProseStream(label)
    shown = "".join(map(stream.feed, parts))
    assert stream.shown == len(shown)
    assert prose(stream.unlabelled(text)).startswith(shown)
