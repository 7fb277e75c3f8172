"""Separates the reasoning that a model writes between <think> tags from its answer."""

from collections.abc import Callable

from msgspec.structs import replace

from redea.inference.contract import Delta, Model, Reply, Request
from redea.session.messages import Call, Reasoning, Text

_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"


class ThinkingModel:
    """Turns a <think> block at the start of a reply's text into reasoning.

    Some servers leave it in the text, where it would be taken for the answer, or for calls to run.
    """

    def __init__(self, inner: Model) -> None:
        self._inner = inner

    async def complete(self, request: Request, on_delta: Callable[[Delta], None]) -> Reply:
        stream = _ThinkingStream(on_delta)
        reply = await self._inner.complete(request, stream.feed)
        stream.flush()
        for at, block in enumerate(reply.blocks):
            if isinstance(block, Text) and block.text.strip():
                if not block.text.lstrip().startswith(_THINK_OPEN):
                    break
                blocks = (*reply.blocks[:at], *_split_thinking(block), *reply.blocks[at + 1 :])
                return replace(reply, blocks=blocks)
        return reply

    async def close(self) -> None:
        await self._inner.close()


def _split_thinking(block: Text) -> list[Text | Reasoning | Call]:
    """Split text into reasoning and answer. If the tag is never closed, all is reasoning."""
    inside, _, answer = block.text.lstrip().removeprefix(_THINK_OPEN).partition(_THINK_CLOSE)
    thought = Reasoning(inside.strip(), native={"chat": {"inline": True}})
    return [thought, replace(block, text=answer.lstrip())] if answer.strip() else [thought]


class _ThinkingStream:
    """Splits deltas into reasoning and text as they arrive. It holds back what may begin a tag.

    `_state` is the method that takes the next text.
    """

    def __init__(self, on_delta: Callable[[Delta], None]) -> None:
        self._on_delta = on_delta
        self._held = ""
        self._state = self._at_start

    def feed(self, delta: Delta) -> None:
        if delta.kind == "text":
            self._state(delta.text)
        else:
            self._on_delta(delta)

    def flush(self) -> None:
        if self._held:
            is_thinking = self._state == self._in_thinking
            self._on_delta(Delta("reasoning" if is_thinking else "text", self._held))

    def _at_start(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if text.lstrip().startswith(_THINK_OPEN):
            self._state = self._in_thinking
            self._in_thinking(text.lstrip().removeprefix(_THINK_OPEN))
        elif _THINK_OPEN.startswith(text.lstrip()):
            self._held = text
        else:
            self._state = self._in_answer
            self._in_answer(text)

    def _in_thinking(self, text: str) -> None:
        thought, closed, answer = (self._held + text).partition(_THINK_CLOSE)
        end = thought.rfind("<")
        if closed or end < 0 or not _THINK_CLOSE.startswith(thought[end:]):
            end = len(thought)
        self._held = thought[end:]
        if end:
            self._on_delta(Delta("reasoning", thought[:end]))
        if closed:
            self._state = self._after_thinking
            self._after_thinking(answer)

    def _after_thinking(self, text: str) -> None:
        if text.strip():
            self._state = self._in_answer
            self._in_answer(text.lstrip())

    def _in_answer(self, text: str) -> None:
        self._on_delta(Delta("text", text))
