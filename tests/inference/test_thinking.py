"""A leading think block streams as reasoning, wherever the chunks are cut."""

import pytest

from redea.inference.contract import Delta, Reply
from redea.inference.thinking import ThinkingModel
from redea.session.messages import Reasoning, Text, Usage


class Chunked:
    def __init__(self, text, size):
        self.text, self.size = text, size

    async def complete(self, request, on_delta):
        for at in range(0, len(self.text), self.size):
            on_delta(Delta("text", self.text[at : at + self.size]))
        return Reply((Text(self.text),), "end", Usage(), "m")


@pytest.mark.parametrize(
    ("text", "thought", "said"),
    [
        (" <think>a </ b<</think>\n\nYes </think>", "a </ b<", "Yes </think>"),
        ("<think>cut </thi", "cut </thi", ""),
        ("<think></think>Hi", "", "Hi"),
        ("Use <think>x</think>.", "", "Use <think>x</think>."),
        (" <thinker>", "", " <thinker>"),
        ("<thi", "", "<thi"),
    ],
)
async def test_the_stream_and_the_reply_agree(text, thought, said):
    for size in range(1, len(text) + 1):
        deltas = []
        reply = await ThinkingModel(Chunked(text, size)).complete(None, deltas.append)
        for kind, block, expected in (("reasoning", Reasoning, thought), ("text", Text, said)):
            assert "".join(d.text for d in deltas if d.kind == kind) == expected
            assert "".join(b.text for b in reply.blocks if isinstance(b, block)) == expected
