"""The messages that the model is sent, their size, and the ways in which they are rewritten.

The notes written here end up in requests, so rewording one changes the hashes that replay checks.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from redea.session.events import Compaction
from redea.session.messages import (
    Assistant,
    Call,
    Image,
    Message,
    Reasoning,
    Result,
    Results,
    Text,
    User,
)

BYTES_PER_TOKEN = 4
_FRAMING = 80  # bytes that a provider adds around each part
_PIXELS_PER_TOKEN = 750
_WORTH_MASKING = 200
_STUBS_HEADING = "Your earlier steps, shortened. `recall` shows what was left out, as it was then:"


class History(Struct):
    """The messages in the context window. A "weight" is an estimate of their size in bytes."""

    messages: list[Message] = field(default_factory=list)
    # Rises whenever earlier content changes. While it is the same, messages are only appended.
    revision: int = 0
    fixed: int = 0  # the weight of the system prompt and tool schemas
    weight: int = 0  # of the messages
    images: int = 0
    image_bytes: int = 0
    call_ids: set[str] = field(default_factory=set)
    accepted: int = 0  # the `seq` of the last message that the provider is known to take
    # The provider's count for the last request, and what that request weighed.
    counted: int = 0
    counted_weight: int = 0

    def append(self, message: Message) -> None:
        self.messages.append(message)
        self.weight += weigh(message)
        for image in images_of(message):
            self.images += 1
            self.image_bytes += image.size
        if isinstance(message, Assistant):
            self.call_ids.update(b.id for b in message.blocks if isinstance(b, Call))

    def rewrite(self, messages: Iterable[Message]) -> None:
        """Replace all messages. Reasoning is dropped, as its signature covers the old prefix."""
        plain = [kept for message in messages if (kept := without_reasoning(message))]
        self.messages, self.call_ids = [], set()
        self.weight = self.images = self.image_bytes = 0
        self.revision += 1
        for message in plain:
            self.append(message)

    def tokens_of(self, messages: Iterable[Message]) -> int:
        """The size of a request with these messages in place of the present ones."""
        return self.tokens(sum(map(weigh, messages)))

    def tokens(self, weight: int | None = None) -> int:
        """The size of the next request, or of one whose messages have this weight."""
        total = self.fixed + (self.weight if weight is None else weight)
        if not self.counted:
            return total // BYTES_PER_TOKEN
        rate = self.counted / self.counted_weight
        if total < self.counted_weight:
            return int(total * rate)
        # A short request's rate is mostly the provider's own preamble, so it is capped.
        rate = min(max(rate, 1 / BYTES_PER_TOKEN), 0.4)
        return self.counted + int((total - self.counted_weight) * rate)


def size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def weigh(message: Message) -> int:
    """Roughly the bytes that a message adds to a prompt."""
    match message:
        case User():
            texts = [message.text]
        case Assistant():
            texts = [b.arguments if isinstance(b, Call) else b.text for b in message.blocks]
        case Results():
            texts = [result.text for result in message.results]
    pixels = sum(image.width * image.height for image in images_of(message))
    return sum(size(t) + _FRAMING for t in texts) + pixels * BYTES_PER_TOKEN // _PIXELS_PER_TOKEN


def images_of(message: Message) -> Iterator[Image]:
    if isinstance(message, User):
        yield from message.images
    elif isinstance(message, Results):
        for result in message.results:
            yield from result.images


def from_harness(text: str, seq: int) -> User:
    return User(f"<harness>{text}</harness>", seq=seq, by_harness=True)


def without_reasoning(message: Message) -> Message | None:
    if not isinstance(message, Assistant):
        return message
    blocks = tuple(replace(b, native=None) for b in message.blocks if not isinstance(b, Reasoning))
    return replace(message, blocks=blocks) if blocks else None


def without_images(message: Message) -> Message:
    note = "\n[An image was removed here to keep the request within the provider's limits.]"
    if isinstance(message, User) and message.images:
        return replace(message, text=message.text + note, images=())
    if isinstance(message, Results):
        results = (
            replace(r, text=r.text + note, images=()) if r.images else r for r in message.results
        )
        return replace(message, results=tuple(results))
    return message


def emptied(message: Message) -> Message:
    """A rejected message without its content. Its calls stay, so that they keep their results."""
    note = "[Set aside, because the provider rejected this content.]"
    match message:
        case User():
            return replace(message, text=note, images=())
        case Assistant():
            calls = (replace(b, arguments="{}") for b in message.blocks if isinstance(b, Call))
            return replace(message, blocks=(Text(note), *calls))
        case Results():
            results = (replace(r, text=note, images=()) for r in message.results)
            return replace(message, results=tuple(results))


def joined(earlier: list[Message], later: list[Message], suffix: str) -> list[Message]:
    """Both lists as one. A call's id that both have gets `suffix` in the earlier."""
    used = {r.call for m in later if isinstance(m, Results) for r in m.results}

    def renamed(message: Message) -> Message:
        if isinstance(message, Assistant):
            blocks = (
                replace(b, id=b.id + suffix) if isinstance(b, Call) and b.id in used else b
                for b in message.blocks
            )
            return replace(message, blocks=tuple(blocks))
        if isinstance(message, Results):
            results = (replace(r, call=r.call + suffix * (r.call in used)) for r in message.results)
            return replace(message, results=tuple(results))
        return message

    return [*map(renamed, earlier), *later]


def _masked_without_stubs(message: Message) -> Message:
    """The message as a compaction of version 0.1.0 left it."""

    def mask(result: Result) -> Result:
        if result.status == "unknown" or (len(result.text) < _WORTH_MASKING and not result.images):
            return result
        return replace(result, text=f"[Old output hidden: recall(id={result.seq})]", images=())

    if not isinstance(message, Results):
        return message
    return replace(message, results=tuple(map(mask, message.results)))


def _trimmed(message: Message, texts: Mapping[int, str]) -> Message:
    if not isinstance(message, Results):
        return message
    results = (replace(r, text=texts[r.seq]) if r.seq in texts else r for r in message.results)
    return replace(message, results=tuple(results))


def _with_stubs(messages: list[Message], stubs: Mapping[int, str]) -> list[Message]:
    """Replace the masked calls and their results. Each run of them becomes one list of stubs."""
    found: list[Message] = []
    lines: list[_Line] = []
    for part in [*_masked_parts(messages, stubs), None]:
        if isinstance(part, _Line):
            lines.append(part)
            continue
        if listed := "".join(f"\n{line.text}" for line in lines):
            note = from_harness(_STUBS_HEADING + listed, lines[0].seq)
            found.append(replace(note, has_stubs=True))
            lines = []
        if part:
            found.append(part)
    return found


class _Line(NamedTuple):
    text: str
    seq: int


def _masked_parts(messages: list[Message], stubs: Mapping[int, str]) -> Iterator[Message | _Line]:
    """Yield the lines for what is masked, and the messages with what is left."""
    for message, following in zip_longest(messages, messages[1:]):
        if isinstance(message, Assistant) and isinstance(following, Results):
            masked = {r.call: stubs[r.seq] for r in following.results if r.seq in stubs}
            is_whole = len(masked) == len(following.results)
            said = "".join(block.text for block in message.blocks if isinstance(block, Text))
            if is_whole and said.strip():
                yield _Line(f"You: {said.strip()}", message.seq)
            yield from (_Line(f"- {stub}", message.seq) for stub in masked.values())
            if not is_whole:
                left = (b for b in message.blocks if not (isinstance(b, Call) and b.id in masked))
                yield replace(message, blocks=tuple(left))
        elif not isinstance(message, Results):
            yield message
        elif results := tuple(result for result in message.results if result.seq not in stubs):
            yield replace(message, results=results)


def compacted(messages: list[Message], cut: Compaction) -> list[Message]:
    """The messages after a compaction. A summary replaces all before `keep_from` but the first."""
    if messages and isinstance(first := messages[0], User) and first.seq in cut.trimmed:
        messages = [replace(first, text=cut.trimmed[first.seq]), *messages[1:]]
    old = [message for message in messages if message.seq < cut.keep_from]
    kept = _with_stubs([_trimmed(m, cut.trimmed) for m in messages[len(old) :]], cut.stubs)
    if not (cut.text and old):
        return [*map(_masked_without_stubs, old), *kept]
    return [old[0], from_harness(cut.text, old[-1].seq), *kept]
