"""Reads tool calls out of the text of a model's replies."""

import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from redea.inference.contract import Delta, Model, Reply, Request
from redea.inference.text.grammar import ANSWER
from redea.inference.text.parser import ProseStream, parse
from redea.inference.text.schemas import schemas_of
from redea.session.messages import Call, Reasoning, Text, ToolSpec

_QUOTING = (
    r"(?i)\b(?:examples?|e\.g|for instance|such as|like (?:this|so)|looks? like|written as|"
    r"(?:you|it|one|model|call) (?:would|could|can|might))\b|"
    r"\b(?:syntax|format|form|shape)(?: is\b|:| for\b| of\b)"
)
_INTENDING = r"(?i)\b(?:I(?:['\u2019]ll| will| need to|['\u2019]m going to)|let me)\b"
_ASK_AGAIN = (
    "You printed this call as text, so nothing ran. To run it, make a real tool call. "
    "If it is only an example, answer again and say that it is."
)


class TextModel:
    """Wraps a model without native tools. Its prose is streamed, and its markup becomes calls."""

    def __init__(self, inner: Model, tools: Sequence[ToolSpec], *, labelled: bool) -> None:
        """A `labelled` model begins its answers with a label, which the user should not see."""
        self._inner = inner
        self._schemas = schemas_of(tools)
        self._label = ANSWER if labelled else ""

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        stream = ProseStream(self._label)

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


def printed_calls(text: str, tools: Sequence[ToolSpec], cut: bool) -> list[Call]:
    """Return the calls that a model with native tools printed as text instead of making.

    A reply that is nothing but calls runs them. A call among prose is returned with a problem that
    asks for it again, unless the prose seems only to quote it.
    """
    schemas = schemas_of(tools)
    blocks = parse(text, schemas, cut)
    calls = [block for block in blocks if isinstance(block, Call)]
    prose = [block.text for block in blocks if isinstance(block, Text) and block.text.strip()]
    if not prose:
        return calls
    known = [call for call in calls if call.name in schemas]
    if not known:
        return []
    lead = blocks[0].text if isinstance(blocks[0], Text) else ""
    ends_with_call = isinstance(blocks[-1], Call) or not blocks[-1].text.strip()
    meant = ends_with_call or not lead.strip() or re.search(_INTENDING, lead)
    if not meant or re.search(_QUOTING, " ".join(prose)):
        return []
    return [replace(known[0], problem=known[0].problem or _ASK_AGAIN)]
