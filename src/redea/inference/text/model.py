"""A model whose calls are read out of its text."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from redea.inference.contract import Delta, Model, Reply, Request
from redea.inference.text.grammar import ANSWER
from redea.inference.text.parser import Stream, parse
from redea.inference.text.schemas import schemas_of
from redea.session.messages import Call, Reasoning, Text, ToolSpec


class TextModel:
    def __init__(self, inner: Model, tools: Sequence[ToolSpec], *, labelled: bool) -> None:
        """A `labelled` model begins its answers with a label, which the user should not see."""
        self._inner = inner
        self._schemas = schemas_of(tools)
        self._label = ANSWER if labelled else ""

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        stream = Stream(self._label)

        def forward(delta: Delta) -> None:
            if delta.kind != "text":
                on_delta(delta)
            elif prose := stream.feed(delta.text):
                on_delta(Delta("text", prose))

        reply = await self._inner.complete(request, forward)
        text = reply.text
        found = parse(stream.unlabelled(text), self._schemas, cut=reply.stop == "length")
        prose = [block.text for block in found if isinstance(block, Text)]
        if (rest := "".join(prose)[stream.shown :]).strip():
            on_delta(Delta("text", rest))
        if prose == [text]:
            return reply
        thoughts = [block for block in reply.blocks if isinstance(block, Reasoning)]
        natives = [block for block in reply.blocks if isinstance(block, Call)]
        said = [b if isinstance(b, Call) else Text(b.text.strip()) for b in found]
        kept = [block for block in said if block != Text("")]
        return replace(reply, blocks=(*thoughts, *kept, *natives))

    async def close(self) -> None:
        await self._inner.close()
