"""Reads tool calls out of the text of a model's reply, while it streams or all at once.

Markup in backticks, or in a code fence that holds anything else first, is a quotation and not a
call.
"""

import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from redea.inference.contract import Delta, Model, Reply, Request
from redea.inference.text.grammar import ANSWER
from redea.inference.text.schemas import Schemas, coerce, dumps, schemas_of
from redea.inference.text.syntax import (
    UNNAMED,
    ParsedCall,
    json_end,
    json_reach,
    malformed_call,
    misshapen_call,
    read_json_calls,
    read_xml_call,
)
from redea.session.messages import Call, Reasoning, Text, ToolSpec

# Prose that shows a call as an example, and prose that announces one.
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

    def __init__(
        self, inner: Model, tools: Sequence[ToolSpec], protocol: str, *, labelled: bool
    ) -> None:
        """A `labelled` model begins its answers with a label, which the user should not see."""
        self._inner = inner
        self._schemas, self._protocol = schemas_of(tools), protocol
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
        if not any(isinstance(block, Call) for block in (*found, *reply.blocks)) and (
            misshapen := misshapen_call(re.sub(_QUOTED, "", text), self._schemas, self._protocol)
        ):
            found.append(misshapen)
        elif prose == [text]:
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


# How a call can open: a tag or JSON, perhaps after a code fence and the wrapper of a chat template.
_TAG = r"<(?:tool(?=\s+name\b|\s*=|>)|function(?=\s*=|\s+name\b)|invoke(?=\s+name\b))"
_JSON = r"""(?:\[\s*)?\{\s*["']"""
_WRAPPER = r"<tool_call>|<function_calls>|\[TOOL_CALLS\]"
_FENCE = r"`{3,8}(?:json|xml|html|text|tool\w{0,8})?"
_OPENING = (
    rf"(?P<before>(?:{_FENCE}\s*+)?(?:(?:{_WRAPPER})\s*+)?)(?:(?P<xml>{_TAG})|(?P<json>{_JSON}))"
    rf"|(?P<wrapper>(?:{_FENCE}\s*+)?<tool_call>)"
)
_QUOTATION = r"`{3,}|(?P<ticks>`{1,2})(?!`)[^\n]{1,2000}?(?<!`)(?P=ticks)(?!`)"

# Code in backticks, or in a fence of any language but XML.
_QUOTED = r"(?s)```(?!xml)\w+\s.*?```|(?<!`)`[^`\n]+`(?!`)"

# `parse` stops at each `_CANDIDATE`. `ProseStream` pauses at each `_SUSPECT`, until it can tell
# whether a call `_OPENS` there.
_OPENS = f"(?i){_OPENING}"
_CANDIDATE = rf"(?i)(?=[<`{{\[])(?:{_OPENING}|{_QUOTATION})"
_SUSPECT = r"[<`{\[]"
_LONGEST_OPENING = 48  # characters, not counting white space
_AFTER_CALL = r"(?:\s*</(?:tool_call|function_calls)>)?"
_FENCE_END = r"\s*`{3,}(?![`\w])"
_INVENTED_RESULT = r"<(?:result|tool_response|tool_result)\b"


def parse(text: str, schemas: Schemas, cut: bool = False) -> list[Text | Call]:
    """Split a whole reply, keeping prose exactly as written.

    `cut` says that the text stops at the output limit.
    """
    blocks: list[Text | Call] = []
    prose_from = at = 0
    data_end = 0  # the end of the latest JSON that was no call
    fenced = False  # a call has opened a code fence, which is not closed yet
    while found := re.compile(_CANDIDATE).search(text, at):
        if blocks and re.compile(_INVENTED_RESULT).search(text, at, found.start()):
            break
        if found["json"] and found.start() < data_end:  # only a tag can start a call in there
            at = found.end()
            continue
        if not (reads := _read(text, found, schemas, cut)):
            at = _skip(text, found)
            data_end = json_reach(text, found.start("json")) if found["json"] else data_end
            continue
        if found.start() > prose_from:
            blocks.append(Text(text[prose_from : found.start()]))
        source = text[found.start() + len(found["before"] or "") : reads[-1].end]
        blocks += [_call(read, source, schemas) for read in reads]
        fenced = fenced or found[0].startswith("`")
        at = _past(_AFTER_CALL, text, reads[-1].end)
        if fenced and re.compile(_FENCE_END).match(text, at):
            fenced, at = False, _past(_FENCE_END, text, at)
        prose_from = at
    # If the model went on to invent its call's result, all that follows rests on that, so drop it.
    invented = re.compile(_INVENTED_RESULT).search(text, prose_from) if blocks else None
    rest = text[prose_from : invented.start() if invented else None]
    return [*blocks, Text(rest)] if rest else blocks


def _read(text: str, found: re.Match[str], schemas: Schemas, cut: bool) -> list[ParsedCall]:
    reads = []
    if found["xml"]:
        reads = [read_xml_call(text, found.start("xml"), schemas, cut)]
    elif found["json"]:
        reads = read_json_calls(text, found.start("json"), schemas, cut)
    if not reads and "<tool_call>" in (found["wrapper"] or found["before"] or ""):
        end = text.find("</tool_call>", found.start())
        problem = "This <tool_call> holds no call that can be read. Use the format you were given."
        return [ParsedCall(UNNAMED, end if end >= 0 else len(text), problem=problem)]
    return reads


def _skip(text: str, found: re.Match[str]) -> int:
    """Return the end of something that is not a call. An unclosed fence is not skipped."""
    if ticks := re.match("`{3,}", found[0]):
        closing = text.find(ticks[0], found.end())
        return closing + len(ticks[0]) if closing >= 0 else found.end()
    if found["json"]:
        start = found.start("json")
        if end := json_end(text, start):
            return end
        stop = json_reach(text, start)
        tag = re.compile(_TAG).search(text, start, stop)
        return tag.start() if tag else stop
    return found.end()


def _past(pattern: str, text: str, at: int) -> int:
    found = re.compile(pattern).match(text, at)
    return found.end() if found else at


def _call(read: ParsedCall, source: str, schemas: Schemas) -> Call:
    if read.arguments is None:
        return malformed_call(read.name, source.strip(), read.problem or "")
    arguments = coerce(read.arguments, schemas.get(read.name, {}))
    return Call(id="", name=read.name, arguments=dumps(arguments))


class ProseStream:
    """Passes prose on as it arrives, and holds back whatever is or may become a call."""

    def __init__(self, label: str = "") -> None:
        """A reply may begin with `label`, which is left out."""
        self._label = label
        self._begun = not label
        self._held = ""
        self._holding_rest = False
        self.shown = 0  # how much has been let through

    def unlabelled(self, text: str) -> str:
        return text.lstrip().removeprefix(self._label).lstrip() if self._label else text

    def feed(self, chunk: str) -> str:
        """Return the prose that can be shown now."""
        if self._holding_rest:
            return ""
        self._held += chunk
        if not self._begun:
            if self._label.startswith(self._held.strip()):
                return ""
            self._held, self._begun = self.unlabelled(self._held), True
        safe = self._showable_length()
        prose, self._held = self._held[:safe], self._held[safe:]
        self.shown += safe
        return prose

    def _showable_length(self) -> int:
        for suspect in re.finditer(_SUSPECT, self._held):
            ahead = self._held[suspect.start() : suspect.start() + 400]
            undecided = len("".join(ahead.split())) < _LONGEST_OPENING
            # From here on, prose and calls are told apart when the reply is whole.
            self._holding_rest = bool(re.match(_OPENS, ahead)) or (undecided and len(ahead) == 400)
            if undecided or self._holding_rest:
                return suspect.start()
        return len(self._held)
