"""Ranks the servers' tools by a query's words, and lists them for the model."""

import json
import math
import re
from collections.abc import Sequence

from msgspec import Struct

from redea.session.messages import Json

_MAX_MATCHES = 20
_MATCHES_WITH_SCHEMAS = 3  # so that the best matches can be called without another step


class ListedTool(Struct, frozen=True):
    """A server's tool, as the model is shown it."""

    name: str  # server__tool
    description: str
    schema: Json

    def with_schema(self) -> str:
        schema = {key: value for key, value in self.schema.items() if key != "$schema"}
        arguments = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
        return f"{self.name}: {self.description.strip()}\n  arguments: {arguments}"

    def summary(self) -> str:
        text = " ".join(self.description[:1000].split())
        return f"{self.name}: {text if len(text) <= 120 else text[:120].rpartition(' ')[0] + '…'}"


def search_results(tools: Sequence[ListedTool], words: str, room: int) -> str:
    """List the tools that match, best first, in `room` bytes. If none matches, list them all."""
    matches = _rank(tools, _stems(words))
    lines = [] if matches or not words.strip() else ["No tool matches. These exist:"]
    shown = matches[:_MAX_MATCHES] or tools
    everything_fits = sum(len(tool.with_schema()) for tool in shown) < min(room // 2, 4000)
    for index, tool in enumerate(shown):
        full = tool.with_schema()
        best = matches and index < _MATCHES_WITH_SCHEMAS and len(full) < room // 5
        line = full if best or everything_fits else tool.summary()
        if (room := room - len(line.encode()) - 1) < 200:
            shown = shown[:index]
            break
        lines.append(line)
    if more := len(matches or tools) - len(shown):
        lines.append(f"[{more} more. Search with other words.]")
    return "\n".join(lines) if tools else "No tools were found."


def _rank(tools: Sequence[ListedTool], wanted: set[str]) -> list[ListedTool]:
    """Return the matching tools, best first. Rare words and words in a name count for more."""
    texts = [(_stems(tool.name), _stems(tool.description[:4000])) for tool in tools]
    scores = [0.0] * len(tools)
    for word in sorted(wanted):
        weights = [3 * (word in name) + (word in description) for name, description in texts]
        rarity = math.log(1 + len(tools) / (1 + sum(map(bool, weights))))
        scores = [score + weight * rarity for score, weight in zip(scores, weights, strict=True)]
    order = sorted(range(len(tools)), key=lambda index: -scores[index])
    return [tools[index] for index in order if scores[index]]


def _stems(text: str) -> set[str]:
    """Split text into lower-case words, camelCase too, and strip common English endings."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return {re.sub(r"(?<=\w{3})(ies|ing|ed|es|e|s|y)$", "", word) for word in words}
