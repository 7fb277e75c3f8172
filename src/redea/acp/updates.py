"""Translates a session's events and live text into the protocol's session updates."""

import base64
import os
from collections.abc import Iterator, Sequence
from typing import Any

from acp import schema as s

from redea.inference.contract import Delta
from redea.session import events as e
from redea.session.changes import Moved, Planned
from redea.session.messages import Call, Image, Reasoning, arguments_of
from redea.text import fenced
from redea.tools.catalog import describe, kind_of
from redea.tools.processes import terminal_text
from redea.views.patches import is_hunk_header, patch_lines
from redea.views.transcript import diff_of, remarks

Update = (
    s.UserMessageChunk
    | s.AgentMessageChunk
    | s.AgentThoughtChunk
    | s.ToolCallStart
    | s.ToolCallProgress
    | s.AgentPlanUpdate
    | s.AvailableCommandsUpdate
    | s.CurrentModeUpdate
    | s.UsageUpdate
)

# Approval requests that come from no tool.
_REQUEST_KINDS: dict[str, Any] = {"network": "fetch", "director": "switch_mode"}
_STATUSES: dict[str, Any] = {"open": "pending", "doing": "in_progress", "done": "completed"}
_LIVE_OUTPUT = 4000  # characters


def _text(text: str) -> s.TextContentBlock:
    return s.TextContentBlock(text=text)


def _aside(text: str) -> s.AgentMessageChunk:
    """Words of redea's own, set apart from the model's."""
    return s.AgentMessageChunk(content=_text(f"\n\n{fenced(text)}\n\n"))


def _pictures(images: Sequence[Image], data: Sequence[bytes | None]) -> list[Any]:
    return [
        s.ImageContentBlock(data=base64.b64encode(found).decode(), mime_type=image.media_type)
        if found
        else _text("[an image that is no longer stored]")
        for image, found in zip(images, data, strict=True)
    ]


def _verbatim(text: str) -> list[Any]:
    return [s.ContentToolCallContent(content=_text(fenced(text)))] if text.strip() else []


def diffs(patch: str, workspace: str) -> list[Any]:
    """The old and the new text of each hunk of a patch."""
    found: list[s.FileEditToolCallContent] = []
    before = path = last_kind = ""
    for entry in patch_lines(patch):
        line = entry.text
        if entry.kind != "meta":
            last_kind = entry.kind
            if entry.kind != "added":
                found[-1].old_text = f"{found[-1].old_text or ''}{line}\n"
            if entry.kind != "removed":
                found[-1].new_text += f"{line}\n"
        elif found and line.startswith("\\"):  # "\ No newline", about the line before it
            if last_kind != "added":
                found[-1].old_text = (found[-1].old_text or "").removesuffix("\n")
            if last_kind != "removed":
                found[-1].new_text = found[-1].new_text.removesuffix("\n")
        elif is_hunk_header(line):
            was = None if before == "/dev/null" else ""
            found.append(s.FileEditToolCallContent(path=path, old_text=was, new_text=""))
        elif line.startswith("--- "):
            before = line[4:]
        elif line.startswith("+++ "):
            path = os.path.join(workspace, (before if line == "+++ /dev/null" else line[4:])[2:])
    return list(found)


def tool_call_of(request: e.ApprovalRequested, workspace: str) -> s.ToolCallUpdate:
    """What a request is about, with the exact diff or command."""
    kind = _REQUEST_KINDS.get(request.name) or kind_of(request.name)
    content = diffs(request.preview, workspace) if kind == "edit" else []
    if request.name in ("ask", "director"):
        content = [s.ContentToolCallContent(content=_text(request.preview))]
    return s.ToolCallUpdate(
        tool_call_id=request.call or f"request-{request.seq}",
        title=request.summary,
        kind=kind,
        content=content or _verbatim(request.preview),
    )


class Translator:
    """Gives the updates for each item. It remembers what was streamed, so as not to repeat it."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._root = workspace  # where the workspace was when the latest event was recorded
        self._folder = ""  # the working folder, from the workspace if it is inside
        self._paths: dict[str, str] = {}  # of open calls
        self._streamed: list[str] = []
        self._thought = False  # the present reply's reasoning has been streamed
        self._outputs: dict[str, str] = {}  # the end of each running call's output
        self._requests_without_call: set[int] = set()

    def follow_folder(self, event: e.Event) -> None:
        """Keep track of the folder that the paths in calls start from."""
        match event:
            case e.SessionStarted():
                self._root, self._folder = event.workspace, ""
            case e.RunStarted():
                self._root = event.workspace
            case e.ToolResult() | e.Learned():
                for moved in (fact for fact in event.facts if isinstance(fact, Moved)):
                    self._folder = f"{moved.cwd}/".removeprefix(f"{self._root}/")

    def updates(self, item: e.Event | Delta, images: Sequence[bytes | None]) -> Iterator[Update]:
        """`images` has the bytes of the item's images."""
        if not isinstance(item, Delta):
            self.follow_folder(item)
        match item:
            case Delta():
                yield from self._delta(item)
            case e.UserMessage():
                yield s.UserMessageChunk(content=_text(item.text))
                yield from (s.UserMessageChunk(content=x) for x in _pictures(item.images, images))
            case e.AssistantMessage():
                yield from self._reply(item)
            case e.ToolStarted():
                self._outputs[item.call] = ""
                # An earlier call of the same reply may have changed the folder.
                places = self._locations(item.call) or None
                yield s.ToolCallProgress(
                    tool_call_id=item.call, status="in_progress", locations=places
                )
            case e.ToolResult():
                yield from self._result(item, _pictures(item.images, images))
            case e.ApprovalRequested(call=""):
                self._requests_without_call.add(item.seq)
                yield s.ToolCallStart(tool_call_id=f"request-{item.seq}", title=item.summary)
            case e.ApprovalDecided() | e.ApprovalWithdrawn() if (
                item.request in self._requests_without_call
            ):
                status: Any = "completed" if getattr(item, "approved", False) else "failed"
                yield s.ToolCallProgress(tool_call_id=f"request-{item.request}", status=status)
            case e.RunEnded(cause="refusal") | e.RunEnded(outcome="limit"):
                yield _aside(item.text)  # a stop reason has no room for why
            case e.Epoch() | e.Notice(shown=False) | e.ApprovalRequested() | e.ApprovalDecided():
                pass
            case _:
                if isinstance(item, e.RequestFailed):
                    self._streamed = []
                if text := "\n".join(map(str, remarks(item))):
                    yield _aside(text)

    def _delta(self, delta: Delta) -> Iterator[Update]:
        if delta.kind == "text":
            self._streamed.append(delta.text)
            yield s.AgentMessageChunk(content=_text(delta.text))
        elif delta.kind == "reasoning":
            self._thought = True
            yield s.AgentThoughtChunk(content=_text(delta.text))
        elif delta.call in self._outputs:
            text = self._outputs[delta.call] + delta.text + "\n" * (delta.kind == "status")
            self._outputs[delta.call] = text = text[-_LIVE_OUTPUT:]
            shown = terminal_text(text.encode(errors="replace")).rstrip()
            yield s.ToolCallProgress(tool_call_id=delta.call, content=_verbatim(shown))

    def _reply(self, reply: e.AssistantMessage) -> Iterator[Update]:
        streamed, self._streamed = "".join(self._streamed), []
        thought, self._thought = self._thought, False
        for block in reply.blocks:
            if isinstance(block, Reasoning) and block.text and not thought:
                yield s.AgentThoughtChunk(content=_text(block.text))
        rest = reply.text.removeprefix(streamed)
        if rest and "".join(streamed.split()) != "".join(reply.text.split()):
            yield s.AgentMessageChunk(content=_text(rest))
        yield from (
            self._proposed(block.understood) for block in reply.blocks if isinstance(block, Call)
        )

    def _proposed(self, call: Call) -> s.ToolCallStart:
        arguments = arguments_of(call)
        if isinstance(path := arguments.get("path"), str):
            self._paths[call.id] = path
        return s.ToolCallStart(
            tool_call_id=call.id,
            title=describe(call),
            kind=kind_of(call.name),
            status="pending",
            raw_input=arguments,
            locations=self._locations(call.id),
        )

    def _locations(self, call: str) -> list[s.ToolCallLocation]:
        if call not in self._paths:
            return []
        path = os.path.join(self._workspace, self._folder, self._paths[call])
        return [s.ToolCallLocation(path=os.path.normpath(path))]

    def _result(self, result: e.ToolResult, pictures: Sequence[Any]) -> Iterator[Update]:
        self._paths.pop(result.call, None)
        self._outputs.pop(result.call, None)
        changes = diffs(diff_of(result), self._workspace)
        shown = [s.ContentToolCallContent(content=picture) for picture in pictures]
        yield s.ToolCallProgress(
            tool_call_id=result.call,
            status="completed" if result.status == "ok" else "failed",
            content=[*changes, *_verbatim(result.text), *shown],
            raw_output=None if changes else result.view,
        )
        for plan in (fact for fact in result.facts if isinstance(fact, Planned)):
            yield s.AgentPlanUpdate(
                entries=[
                    s.PlanEntry(content=todo.text, priority="medium", status=_STATUSES[todo.status])
                    for todo in plan.items
                ]
            )
