"""The messages that the model is sent, their size, and the ways in which they are rewritten.

The notes written here end up in requests, so rewording one changes the hashes that replay checks.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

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


def masked(message: Message) -> Message:
    """The message with long tool output replaced by a pointer to `recall`."""

    def mask(result: Result) -> Result:
        if result.status == "unknown" or (len(result.text) < _WORTH_MASKING and not result.images):
            return result
        return replace(result, text=f"[Old output hidden: recall(id={result.seq})]", images=())

    if not isinstance(message, Results):
        return message
    return replace(message, results=tuple(map(mask, message.results)))


def trimmed(message: Message, texts: Mapping[int, str]) -> Message:
    if not isinstance(message, Results):
        return message
    results = (replace(r, text=texts[r.seq]) if r.seq in texts else r for r in message.results)
    return replace(message, results=tuple(results))


def compacted(
    messages: list[Message], keep_from: int, summary: str, texts: Mapping[int, str]
) -> list[Message]:
    """The messages after a compaction.

    With a summary, that replaces all before `keep_from` except the first. Without one, their output
    is masked. `texts` are shorter texts for the first message and for the results that are kept.
    """
    if messages and isinstance(first := messages[0], User) and first.seq in texts:
        messages = [replace(first, text=texts[first.seq]), *messages[1:]]
    old = [message for message in messages if message.seq < keep_from]
    kept = [trimmed(message, texts) for message in messages[len(old) :]]
    if not (summary and old):
        return [*map(masked, old), *kept]
    return [old[0], from_harness(summary, old[-1].seq), *kept]
