"""Turns a run's events into the JSON that `claude -p` prints."""

from collections.abc import Iterator

from redea.session import events as e
from redea.session.messages import Call, Json, Text, Usage, arguments_of


class ClaudeMessages:
    """Collects one run's events. With `streams`, each reply and result is also a message."""

    def __init__(self, session: str, *, streams: bool) -> None:
        self._session, self._streams = session, streams
        self._usage, self._cost, self._api_seconds = Usage(), 0.0, 0.0
        self._turns, self._began = 0, 0.0
        self._calls: dict[str, Call] = {}
        self._denials: list[Json] = []

    def add(self, event: e.Event) -> list[Json]:
        self._began = self._began or event.time
        if isinstance(event, e.AssistantMessage | e.RequestFailed | e.SideRequest | e.Compaction):
            self._usage += event.usage
            self._cost += event.cost or 0
            self._api_seconds += event.seconds
        messages = [message | {"session_id": self._session} for message in self._messages(event)]
        return messages if self._streams else []

    def _messages(self, event: e.Event) -> Iterator[Json]:
        match event:
            case e.RunStarted():
                yield {"type": "system", "subtype": "init", "cwd": event.workspace}
            case e.AssistantMessage():
                self._turns += 1
                self._calls |= {x.id: x for x in event.blocks if isinstance(x, Call)}
                content = [_block(x) for x in event.blocks if isinstance(x, Text | Call)]
                body = {"role": "assistant", "model": event.model, "content": content}
                yield {"type": "assistant", "message": body | {"usage": _usage(event.usage)}}
            case e.ToolResult():
                if event.status == "denied" and (call := self._calls.get(event.call)):
                    denial = {"tool_name": call.name, "tool_use_id": call.id}
                    self._denials.append(denial | {"tool_input": arguments_of(call)})
                block = {"type": "tool_result", "tool_use_id": event.call, "content": event.text}
                content = [block | {"is_error": event.status != "ok"}]
                yield {"type": "user", "message": {"role": "user", "content": content}}

    def result(self, ended: e.RunEnded, subagent_cost: float) -> Json:
        failure = "error_max_turns" if ended.outcome == "limit" else "error_during_execution"
        return {
            "type": "result",
            "subtype": "success" if ended.outcome == "done" else failure,
            "is_error": ended.outcome != "done",
            "result": ended.text,
            "session_id": self._session,
            "num_turns": self._turns,
            "duration_ms": round(1000 * max(ended.time - (self._began or ended.time), 0)),
            "duration_api_ms": round(1000 * self._api_seconds),
            "total_cost_usd": self._cost + subagent_cost,
            "usage": _usage(self._usage),
            "permission_denials": self._denials,
        }


def _block(block: Text | Call) -> Json:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments_of(block)}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input - usage.cache_read - usage.cache_write,
        "cache_creation_input_tokens": usage.cache_write,
        "cache_read_input_tokens": usage.cache_read,
        "output_tokens": usage.output,
    }
