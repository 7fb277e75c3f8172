"""Translates between the protocol and redea: prompts and servers in, events and live text out."""

import base64
import hashlib
import os
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema as s

from redea.errors import UsageError
from redea.inference.contract import Delta
from redea.mcp.config import normalize_name, parse_server
from redea.mcp.settings import Server
from redea.session import events as e
from redea.session.changes import Moved, Planned
from redea.session.messages import Call, Image, Reasoning, arguments_of, valid
from redea.text import fenced
from redea.tools.catalog import describe, kind_of
from redea.tools.images import prepare
from redea.tools.processes import terminal_text
from redea.views.transcript import diff_of, remarks


def _place(uri: str) -> str:
    if not uri.startswith("file://"):
        return uri
    parts = urlsplit(uri)
    return unquote(parts.path) + (parts.fragment and f"#{parts.fragment}")


def _picture(encoded: str) -> tuple[bytes, Image]:
    try:
        return prepare(base64.b64decode(encoded))
    except ValueError:
        raise UsageError("An image's data is not base64.") from None


def message(blocks: Sequence[object]) -> tuple[str, tuple[Image, ...], dict[str, bytes]]:
    """A prompt's text, its images, and their bytes by blob."""
    parts, attached, pictures = [], [], []
    for block in blocks:
        match block:
            case s.TextContentBlock():
                parts.append(block.text)
            case s.ResourceContentBlock():
                parts.append(f"@{_place(block.uri)}")
            case s.EmbeddedResourceContentBlock(resource=s.TextResourceContents() as resource):
                parts.append(f"@{_place(resource.uri)}")
                attached.append(f"\n\n{_place(resource.uri)}:\n{fenced(resource.text)}")
            case s.EmbeddedResourceContentBlock(resource=s.BlobResourceContents() as binary):
                parts.append(f"@{_place(binary.uri)}")
                if (binary.mime_type or "").startswith("image/"):
                    pictures.append(_picture(binary.blob))
            case s.ImageContentBlock():
                pictures.append(_picture(block.data))
            case _:
                raise UsageError("A prompt can hold text, files and images, but not audio.")
    text = valid(" ".join(parts).strip() + "".join(attached))
    if not (text or pictures):
        raise UsageError("The prompt is empty. Say what to do.")
    blobs = {image.blob: data for data, image in pictures}
    return text or "See the image.", tuple(image for _, image in pictures), blobs


def servers(given: Sequence[object]) -> dict[str, Server]:
    found: dict[str, Server] = {}
    for server in given:
        entry: dict[str, object]
        if isinstance(server, s.McpServerStdio):
            env = {variable.name: variable.value for variable in server.env}
            entry = {"command": server.command, "args": server.args, "env": env}
        elif isinstance(server, s.HttpMcpServer | s.SseMcpServer):
            headers = {header.name: header.value for header in server.headers}
            entry = {"type": server.type, "url": server.url, "headers": headers}
        else:
            raise UsageError("An MCP server must be reached over stdio, HTTP or SSE.")
        try:
            found[_server_name(server.name, found)] = parse_server(entry)
        except ValueError as error:
            raise UsageError(f"The MCP server `{server.name[:60]}` is wrong: {error}.") from None
    return found


def _server_name(title: str, taken: Container[str]) -> str:
    """A name that rules can spell, for a title that may be any text.

    Where the title gives none of its own, a digest keeps the name the same in every session.
    """
    try:
        name = normalize_name(title)
    except ValueError:
        name = ""
    if name and name not in taken:
        return name
    digest = hashlib.sha256(title.encode(errors="replace")).hexdigest()[:6]
    return f"{name[:56] or 'server'}-{digest}"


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
_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_LIVE_OUTPUT = 4000


def words(text: str) -> s.TextContentBlock:
    return s.TextContentBlock(text=text)


def _aside(text: str) -> s.AgentMessageChunk:
    """Words of redea's own, set apart from the model's."""
    return s.AgentMessageChunk(content=words(f"\n\n{fenced(text)}\n\n"))


def _pictures(images: Sequence[Image], data: Sequence[bytes | None]) -> list[Any]:
    return [
        s.ImageContentBlock(data=base64.b64encode(found).decode(), mime_type=image.media_type)
        if found
        else words("[an image that is no longer stored]")
        for image, found in zip(images, data, strict=True)
    ]


def _verbatim(text: str) -> list[Any]:
    return [s.ContentToolCallContent(content=words(fenced(text)))] if text.strip() else []


def diffs(patch: str, workspace: str) -> list[Any]:
    """The old and the new text of each hunk of a patch."""
    found: list[s.FileEditToolCallContent] = []
    before = path = last = ""
    old = new = 0
    for line in patch.split("\n"):
        mark = line[:1]
        if found and (mark == "\\" or (old + new > 0 and mark in ("+", "-", " "))):
            _extend(found[-1], line, last)
            old, new, last = old - (mark in "- "), new - (mark in "+ "), mark
        elif hunk := _HUNK.match(line):
            old, new = (int(number or 1) for number in hunk.groups())
            was = None if before == "/dev/null" else ""
            found.append(s.FileEditToolCallContent(path=path, old_text=was, new_text=""))
        elif line.startswith("--- "):
            before = line[4:]
        elif line.startswith("+++ "):
            path = os.path.join(workspace, (before if line == "+++ /dev/null" else line[4:])[2:])
    return list(found)


def _extend(hunk: s.FileEditToolCallContent, line: str, last: str) -> None:
    def grown(text: str) -> str:
        return text.removesuffix("\n") if line[0] == "\\" else f"{text}{line[1:]}\n"

    side = last if line[0] == "\\" else line[0]  # "\ No newline" is about the line before it
    if side != "+":
        hunk.old_text = grown(hunk.old_text or "")
    if side != "-":
        hunk.new_text = grown(hunk.new_text)


def subject(request: e.ApprovalRequested, workspace: str) -> s.ToolCallUpdate:
    """What a request is about, with the exact diff or command."""
    kind = _REQUEST_KINDS.get(request.name) or kind_of(request.name)
    content = diffs(request.preview, workspace) if kind == "edit" else []
    if request.name in ("ask", "director"):
        content = [s.ContentToolCallContent(content=words(request.preview))]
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
        self._thought = False
        self._outputs: dict[str, str] = {}
        self._callless: set[int] = set()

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
                yield s.UserMessageChunk(content=words(item.text))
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
                self._callless.add(item.seq)
                yield s.ToolCallStart(tool_call_id=f"request-{item.seq}", title=item.summary)
            case e.ApprovalDecided() | e.ApprovalWithdrawn() if item.request in self._callless:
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
            yield s.AgentMessageChunk(content=words(delta.text))
        elif delta.kind == "reasoning":
            self._thought = True
            yield s.AgentThoughtChunk(content=words(delta.text))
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
                yield s.AgentThoughtChunk(content=words(block.text))
        rest = reply.text.removeprefix(streamed)
        if rest and "".join(streamed.split()) != "".join(reply.text.split()):
            yield s.AgentMessageChunk(content=words(rest))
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
