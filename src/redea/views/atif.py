"""A session in ATIF, the trajectory format of Harbor."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from redea.nested import parse_json
from redea.session import events as e
from redea.session.messages import Call, Json, Reasoning, map_json

_NOTES = (
    "The steps are those of the present branch. The totals also count subagents, summaries, "
    "side requests and replies that were rewound."
)


class SessionLog(msgspec.Struct, frozen=True):
    """All of a session's events, and the ranges of `seq` that are on its present branch."""

    session: str
    events: Sequence[e.Event]  # all of them
    branch: Sequence[range]

    @property
    def start(self) -> e.SessionStarted | None:
        return next((x for x in self.events if isinstance(x, e.SessionStarted)), None)


def render(family: Sequence[SessionLog], redact: Callable[[str], str]) -> bytes:
    """The ATIF document for `family`, which is a session and then its subagents at any depth."""
    # Each string is redacted by itself, since JSON's escapes would disguise a secret.
    document = map_json(_trajectory(family[0], family), redact)
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _given(**fields: Any) -> Json:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _children(log: SessionLog, family: Sequence[SessionLog]) -> list[SessionLog]:
    return [other for other in family if other.start and other.start.parent_session == log.session]


def _trajectory(log: SessionLog, family: Sequence[SessionLog]) -> Json:
    branch = [x for x in log.events if any(x.seq in part for part in log.branch)]
    children = _children(log, family)
    steps = _steps(
        branch, {other.start.parent_call: other.session for other in children if other.start}
    )
    epoch = next((x for x in branch if isinstance(x, e.Epoch)), None)
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        for tool in (epoch.tools if epoch else ())
    ]
    ends = [x.outcome for x in branch if isinstance(x, e.RunEnded)]
    return _given(
        schema_version="ATIF-v1.7",
        session_id=family[0].session,
        trajectory_id=log.session,
        agent=_given(
            name="redea",
            version=log.start.version if log.start else "unknown",
            model_name=epoch and epoch.model,
            tool_definitions=[{"type": "function", "function": tool} for tool in tools],
        ),
        steps=steps,
        notes=_NOTES,
        final_metrics=_totals(list(_paid(log, family)), len(steps)),
        subagent_trajectories=[_trajectory(child, family) for child in children],
        extra=_given(outcome=ends[-1] if ends else None),
    )


def _steps(branch: Sequence[e.Event], subagents: dict[str, str]) -> list[Json]:
    """A branch as ATIF steps. `subagents` maps a call's key to the session that it started."""
    steps: list[Json] = []
    proposers: dict[str, Json] = {}
    keys: dict[str, str] = {}
    system = ""
    for event in branch:
        if isinstance(event, e.ToolStarted):
            keys[event.call] = event.key
        elif isinstance(event, e.ToolResult) and (proposer := proposers.get(event.call)):
            result = _result(event, subagents.get(keys.get(event.call, "")))
            proposer.setdefault("observation", {"results": []})["results"].append(result)
        elif isinstance(event, e.Epoch) and event.system == system:
            continue
        elif step := _step(event):
            system = event.system if isinstance(event, e.Epoch) else system
            time = datetime.fromtimestamp(event.time, UTC).isoformat()
            step["extra"] = {"seq": event.seq, **step.get("extra", {})}
            steps.append(step := {"step_id": len(steps) + 1, "timestamp": time, **step})
            proposers |= {call["tool_call_id"]: step for call in step.get("tool_calls", ())}
    return steps or [{"step_id": 1, "source": "system", "message": ""}]  # ATIF wants one


def _step(event: e.Event) -> Json | None:
    match event:
        case e.Epoch():
            return {"source": "system", "message": event.system}
        case e.UserMessage():
            return {"source": "user", "message": event.text}
        case e.AssistantMessage():
            return _reply(event)
        case e.Proposed():
            calls = [_call(call) for call in event.calls.values()]
            message = event.answer or ""
            return _given(source="agent", message=message, tool_calls=calls, llm_call_count=0)
        case e.Compaction():
            boundary = "truncate" if event.method == "mask" else "replace"
            extra = {"context_management": {"type": "compaction", "boundary": boundary}}
            return {"source": "system", "message": event.text, "extra": extra}
        case e.Notice() | e.JobEnded() | e.Settled() | e.Rewound() | e.Forked() if event.text:
            return {"source": "system", "message": event.text}
        case e.Directed() if event.ruling.text and event.ruling.verdict != "fail":
            # The reason for a failure is told to the user, and never to the model.
            return {"source": "system", "message": event.ruling.text}
    return None


def _reply(event: e.AssistantMessage) -> Json:
    thoughts = [block.text for block in event.blocks if isinstance(block, Reasoning)]
    return _given(
        source="agent",
        model_name=event.model or None,
        message=event.text,
        reasoning_content="\n".join(thoughts) or None,
        tool_calls=[_call(block) for block in event.blocks if isinstance(block, Call)],
        llm_call_count=0 if event.given else 1,
        metrics=_given(
            prompt_tokens=event.usage.input,
            completion_tokens=event.usage.output,
            cached_tokens=event.usage.cache_read,
            cost_usd=event.cost,
            extra={"cache_creation_input_tokens": event.usage.cache_write},
        ),
        extra=_given(interrupted=event.interrupted or None),
    )


def _call(call: Call) -> Json:
    named = {"tool_call_id": call.id, "function_name": call.name}
    try:
        return {**named, "arguments": parse_json(call.arguments or "{}", Json)}
    except ValueError:
        return {**named, "arguments": {}, "extra": {"malformed_arguments": call.arguments}}


def _result(event: e.ToolResult, subagent: str | None) -> Json:
    return _given(
        source_call_id=event.call,
        content=event.text,
        subagent_trajectory_ref=subagent and [{"trajectory_id": subagent}],
        extra={"status": event.status},
    )


_Paid = e.AssistantMessage | e.RequestFailed | e.SideRequest | e.Compaction


def _paid(log: SessionLog, family: Sequence[SessionLog]) -> Iterator[_Paid]:
    """Every request of a session and its subagents that used tokens."""
    yield from (x for x in log.events if isinstance(x, _Paid) and (x.usage.input or x.usage.output))
    for child in _children(log, family):
        yield from _paid(child, family)


def _totals(paid: Sequence[_Paid], steps: int) -> Json:
    costs = [event.cost for event in paid if event.cost is not None]
    return _given(
        total_prompt_tokens=sum(event.usage.input for event in paid),
        total_completion_tokens=sum(event.usage.output for event in paid),
        total_cached_tokens=sum(event.usage.cache_read for event in paid),
        total_cost_usd=sum(costs) if len(costs) == len(paid) else None,
        total_steps=steps,
    )
