"""An encoder that offers the provider no tools, and writes calls and results as plain turns."""

import json
from collections.abc import Mapping, Sequence

from redea.inference import wire
from redea.inference.contract import Demand, Request
from redea.inference.profile import Profile
from redea.inference.text import grammar
from redea.inference.text.examples import example_turns
from redea.inference.text.prompt import instructions, render_call, render_result
from redea.inference.text.schemas import schemas_of
from redea.session.messages import (
    Assistant,
    Call,
    Message,
    Reasoning,
    Results,
    Text,
    ToolSpec,
    User,
)


class TextEncoder:
    def __init__(
        self, profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str
    ) -> None:
        self._profile = profile
        self._schemas = schemas_of(tools)
        protocol = profile.tool_protocol
        told = instructions(protocol, tools, examples=profile.examples)
        self._inner = wire.encoder(profile, f"{system}\n\n{told}".lstrip(), (), cache_key)
        root = grammar.choice() if profile.examples else grammar.free(protocol)
        constrained = profile.grammar == "yes"
        self._grammar = grammar.grammar(protocol, self._schemas, root=root) if constrained else None
        if profile.examples:
            self.extend(list(example_turns(self._schemas)), {})

    def extend(self, messages: Sequence[Message], images: Mapping[str, bytes]) -> None:
        self._inner.extend([self._as_text(message) for message in messages], images)

    def request(self, demand: Demand | None = None) -> Request:
        """The inner encoder drops whichever constraint its profile lacks."""
        demand = demand or Demand()
        if demand.tool and demand.tool in self._schemas and self._grammar:
            only = {demand.tool: self._schemas[demand.tool]}
            demand = Demand(grammar=grammar.grammar(self._profile.tool_protocol, only, root="call"))
        elif demand.schema is None and demand.grammar is None:
            demand = Demand(grammar=self._grammar)
        return self._inner.request(demand)

    def _as_text(self, message: Message) -> Message:
        match message:
            case User():
                return message
            case Results(results):
                images = tuple(image for result in results for image in result.images)
                return User("\n".join(map(render_result, results)), images, message.seq)
            case Assistant(blocks):
                thoughts = [block for block in blocks if isinstance(block, Reasoning)]
                said = [block for block in blocks if not isinstance(block, Reasoning)]
                if self._profile.examples or any(isinstance(block, Call) for block in said):
                    return Assistant((*thoughts, Text(self._spoken(said))), message.seq)
                return message

    def _spoken(self, blocks: Sequence[Text | Call]) -> str:
        """Calls go back in the form that was asked for, so that a slip does not become a habit."""
        parts = (b.text.strip() if isinstance(b, Text) else self._written(b) for b in blocks)
        text = "\n".join(filter(None, parts))
        answers = text and all(isinstance(block, Text) for block in blocks)
        return f"{grammar.ANSWER} {text}" if answers else text

    def _written(self, call: Call) -> str:
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError):
            arguments = None
        if call.problem or not isinstance(arguments, dict):
            return call.arguments  # as the model wrote it, since the feedback speaks of that
        return render_call(self._profile.tool_protocol, call.name, arguments)
