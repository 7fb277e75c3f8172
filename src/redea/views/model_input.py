"""What the model was given, for people to read: a request, or a summary and what it replaced."""

import re
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from redea.session.history import without_reasoning
from redea.session.messages import Assistant, Call, Message, Results, User

_ENCODED_FILE = r"[A-Za-z0-9+/]{1000,}={0,2}"
INEXACT = "This is not exactly what was sent: text was erased, or redea encodes it otherwise now."


class ModelRequest(Struct, frozen=True):
    seq: int  # of the reply or the failure
    model: str
    body: str  # JSON, in the provider's own format
    exact: bool  # its digest is the one that was recorded


class CompactionView(Struct, frozen=True):
    seq: int
    summary: str  # what the model got instead
    replaced: str


def compaction_view(
    seq: int, before: Sequence[Message], after: Sequence[Message]
) -> CompactionView:
    old, new = dict(_parts(before)), dict(_parts(after))
    added, removed = (
        "\n\n".join(text for key, text in one.items() if other.get(key) != text)
        for one, other in ((new, old), (old, new))
    )
    return CompactionView(seq, added, removed)


def _parts(messages: Sequence[Message]) -> Iterator[tuple[tuple[int, str], str]]:
    """Yield each text, call and result, with a key that a compaction leaves as it is."""
    for message in filter(None, map(without_reasoning, messages)):
        match message:
            case User():
                who = "Harness" if message.by_harness else "User"
                yield (message.seq, message.text), f"{who}: {message.text}"
            case Assistant():
                for block in message.blocks:
                    if isinstance(block, Call):
                        yield (message.seq, block.id), f"Call: {block.name} {block.arguments}"
                    else:
                        yield (message.seq, block.text), f"Model: {block.text}"
            case Results():
                yield from (((x.seq, x.call), f"Result: {x.text}") for x in message.results)


def readable(request: ModelRequest) -> str:
    """The body as an outline, with real line breaks and without the bytes of images."""
    text = "\n".join(_outline(msgspec.json.decode(request.body), ""))
    return re.sub(_ENCODED_FILE, lambda found: f"[{len(found[0]):,} characters of base64]", text)


def _outline(value: object, indent: str) -> Iterator[str]:
    if isinstance(value, dict):
        entries = [(f"{name}:", item) for name, item in value.items()]
    else:
        entries = [("-", item) for item in (value if isinstance(value, list) else [value])]
    for label, item in entries:
        if isinstance(item, dict | list) and item and not label.endswith("schema:"):
            first, *rest = _outline(item, f"{indent}  ")
            yield from [f"{indent}- {first.lstrip()}"] if label == "-" else [indent + label, first]
            yield from rest
        else:
            text = item if isinstance(item, str) else msgspec.json.encode(item).decode()
            yield f"{indent}{label} {text}".replace("\n", f"\n{indent}  ")
