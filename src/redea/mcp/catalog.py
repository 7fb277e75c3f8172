"""Finding tools by words, and describing them to the model."""

import json
import re
from collections.abc import Sequence
from math import log
from typing import NamedTuple

from redea.session.messages import Json

_WITH_SCHEMAS = 3  # so that the best matches can be called without another step
_MOST_MATCHES = 20


class Listed(NamedTuple):
    name: str  # server__tool
    description: str
    schema: Json

    def in_full(self) -> str:
        schema = {key: value for key, value in self.schema.items() if key != "$schema"}
        arguments = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
        return f"{self.name}: {self.description.strip()}\n  arguments: {arguments}"

    def in_brief(self) -> str:
        text = " ".join(self.description[:1000].split())
        return f"{self.name}: {text if len(text) <= 120 else text[:120].rpartition(' ')[0] + '…'}"


def search(tools: Sequence[Listed], words: str, room: int) -> str:
    """The best matches first, or every tool if the words tell none apart."""
    matches = _ranked(tools, _stems(words))
    lines = [] if matches or not words.strip() else ["No tool matches. These exist:"]
    shown = matches[:_MOST_MATCHES] or tools
    everything_fits = sum(len(tool.in_full()) for tool in shown) < min(room // 2, 4000)
    for index, tool in enumerate(shown):
        full = tool.in_full()
        best = matches and index < _WITH_SCHEMAS and len(full) < room // 5
        line = full if best or everything_fits else tool.in_brief()
        if (room := room - len(line.encode()) - 1) < 200:
            shown = shown[:index]
            break
        lines.append(line)
    if more := len(matches or tools) - len(shown):
        lines.append(f"[{more} more. Search with other words.]")
    return "\n".join(lines) if tools else "No tools were found."


def _ranked(tools: Sequence[Listed], wanted: set[str]) -> list[Listed]:
    """A word counts for more in a name than in a description, and the rarer it is."""
    texts = [(_stems(tool.name), _stems(tool.description[:4000])) for tool in tools]
    scores = [0.0] * len(tools)
    for word in sorted(wanted):
        weights = [3 * (word in name) + (word in description) for name, description in texts]
        rarity = log(1 + len(tools) / (1 + sum(map(bool, weights))))
        scores = [score + weight * rarity for score, weight in zip(scores, weights, strict=True)]
    order = sorted(range(len(tools)), key=lambda index: -scores[index])
    return [tools[index] for index in order if scores[index]]


def _stems(text: str) -> set[str]:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return {re.sub(r"(?<=\w{3})(ies|ing|ed|es|e|s|y)$", "", word) for word in words}
