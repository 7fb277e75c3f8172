"""Ties one session to the editor: prompts go in, and updates and permission requests come out."""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from typing import Any

from acp import Client as Editor
from acp import RequestError
from acp import schema as s
from acp.schema import PermissionOption

from redea.acp import requests
from redea.acp.drafts import Drafts
from redea.acp.updates import Translator, Update, tool_call_of
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.service.client import envelope, slash_command, split_slash
from redea.service.interactive import InteractiveClient
from redea.session import events as e
from redea.session.commands import Approve, Command, Deny, Interrupt, Prompt, Set
from redea.session.events import ApprovalRequested
from redea.views.status import MODES, changes_for

_STOPS: dict[str, Any] = {"interrupted": "cancelled", "limit": "max_turn_requests"}
_STOPS_BY_CAUSE: dict[e.Cause, Any] = {"refusal": "refusal", "length": "max_tokens"}
_CHANGE_THE_STATUS = (e.RunStarted, e.RunEnded, e.Epoch, e.AssistantMessage, e.Compaction)
_REQUESTS = (e.ApprovalRequested, e.ApprovalDecided, e.ApprovalWithdrawn)


class Conversation:
    """One open session, with a task that follows its log and sends the editor each update."""

    def __init__(self, editor: Editor, client: InteractiveClient) -> None:
        self._editor, self._client = editor, client
        self._drafts = Drafts(client.services.paths.cache / "editor-drafts")
        self.id = self._mode = ""
        self._seen = 0  # the `seq` of the latest event that the editor has been sent
        self._ended: e.RunEnded | None = None
        self._cancelled = False
        self._progressed = asyncio.Event()
        self._turn = asyncio.Lock()  # held from a prompt until its response
        self._asking: dict[int, asyncio.Task[None]] = {}  # the open permission requests, by `seq`
        self._tasks: set[asyncio.Task[None]] = set()
        self._follower: asyncio.Task[None]

    async def open(self, session: str | None, *, replay: bool = True) -> s.SessionModeState:
        """Start a session, or open an earlier one, which runs nothing before the next prompt."""
        draft_mode = self._drafts.mode(session) if session else None
        if session and (draft_mode is None or await self._client.head(session)):
            self.id = session
            await self._client.open(session)
        else:
            self.id = await self._client.new(session)
            if draft_mode:
                await self.set_mode(draft_mode)
            else:
                self._drafts.save(self.id, "")
        status = await self._client.status(self.id)
        translator, self._mode = Translator(status.workspace), status.named_mode
        for event in await self._client.events(self.id, 0):
            self._seen = event.seq
            if replay:
                await self._translate(translator, event)
            else:
                translator.follow_folder(event)
        self._follower = self._spawn(self._follow(translator))
        self._spawn(self._offer_commands(after=0.05))  # the editor must first learn the id
        modes = [s.SessionMode(id=m, name=m.capitalize(), description=MODES[m]) for m in MODES]
        return s.SessionModeState(current_mode_id=self._mode, available_modes=modes)

    async def end_turn(self) -> None:
        """Cancel the prompt that is under way, if one is, and wait until it is answered."""
        await self.cancel()
        async with self._turn:
            pass

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._client.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _tell(self, update: Update) -> None:
        await self._editor.session_update(session_id=self.id, update=update)

    async def _translate(self, translator: Translator, item: e.Event | Delta) -> None:
        images = item.images if isinstance(item, e.UserMessage | e.ToolResult) else ()
        for update in translator.updates(item, await self._client.image_data(images)):
            await self._tell(update)

    async def _commands(self) -> dict[str, str]:
        own = {"compact": "Summarise older messages"}
        return await self._client.names(self.id, "commands") | own

    async def _offer_commands(self, after: float = 0) -> None:
        await asyncio.sleep(after)
        names = (await self._commands()).items()
        offered = [s.AvailableCommand(name=name, description=text) for name, text in names]
        await self._tell(s.AvailableCommandsUpdate(available_commands=offered))

    async def _follow(self, translator: Translator) -> None:
        try:
            async for item in self._client.watch(self.id, self._seen):
                if not isinstance(item, e.UserMessage):  # the editor shows those itself
                    await self._translate(translator, item)
                if isinstance(item, e.Rewound):
                    for event in await self._client.events(self.id, 0):
                        translator.follow_folder(event)
                if not isinstance(item, Delta):
                    await self._react(item)
                    self._seen = item.seq
                    self._progressed.set()
        finally:
            self._progressed.set()

    async def _react(self, event: e.Event) -> None:
        """After an event, update the editor's permission requests, mode and usage."""
        if isinstance(event, e.SessionStarted):
            self._drafts.remove(self.id)
        elif isinstance(event, e.RunEnded):
            self._ended = event
        elif isinstance(event, e.ExtensionsLoaded):
            await self._offer_commands()
        if not isinstance(event, _CHANGE_THE_STATUS + _REQUESTS):
            return
        now = await self._client.status(self.id)
        waiting = {r.seq: r for r in now.approvals if now.running and r.seq <= event.seq}
        for seq in self._asking.keys() - waiting.keys():  # answered, here or elsewhere
            self._asking.pop(seq).cancel()
        for seq in waiting.keys() - self._asking.keys():
            self._asking[seq] = self._spawn(self._ask(waiting[seq], now.workspace))
        if isinstance(event, e.Epoch) and now.named_mode != self._mode:
            self._mode = now.named_mode
            await self._tell(s.CurrentModeUpdate(current_mode_id=self._mode))
        elif isinstance(event, e.AssistantMessage | e.Compaction):
            cost = s.Cost(amount=now.cost, currency="USD") if now.cost else None
            await self._tell(s.UsageUpdate(used=now.tokens, size=now.window, cost=cost))

    async def _ask(self, request: e.ApprovalRequested, workspace: str) -> None:
        offered = _options(request)
        chosen = None
        with contextlib.suppress(RequestError, ValueError):
            reply = await self._editor.request_permission(
                session_id=self.id,
                tool_call=tool_call_of(request, workspace),
                options=[option for option, _ in offered],
            )
            chosen = getattr(reply.outcome, "option_id", None)
        # Without a clear answer nothing is allowed, and the run must not wait for ever.
        answer = next((command for option, command in offered if option.option_id == chosen), None)
        await asyncio.shield(self._client.send(self.id, answer or Interrupt(**envelope()), {}))

    async def prompt(self, blocks: Sequence[object]) -> s.PromptResponse:
        async with self._turn:
            self._ended, self._cancelled = None, False
            text, images, blobs = requests.message(blocks)
            command: Command = Prompt(text, images, **envelope())
            if (slash := split_slash(text)) and slash[0] in await self._commands():
                command = slash_command(*slash)
            if not self._cancelled:
                await self._client.send(self.id, command, blobs)
                await self._wait_until_reported()
            return s.PromptResponse(stop_reason=self._stop_reason())

    async def _wait_until_reported(self) -> None:
        """Wait until the work is over, and the editor has been told all of it."""
        await self._client.wait(self.id)
        head = await self._client.head(self.id)
        while self._seen < head and not self._follower.done():
            self._progressed.clear()
            await self._progressed.wait()
        if self._follower.done():
            self._follower.result()

    def _stop_reason(self) -> Any:
        ended = self._ended
        if self._cancelled:
            return "cancelled"
        if ended and ended.cause in _STOPS_BY_CAUSE:
            return _STOPS_BY_CAUSE[ended.cause]
        if ended and ended.outcome == "failed":
            raise RedeaError(ended.text)
        return _STOPS.get(ended.outcome if ended else "", "end_turn")

    async def cancel(self) -> None:
        if self._turn.locked():
            self._cancelled = True
            await self._client.send(self.id, Interrupt(**envelope()), {})

    async def set_mode(self, mode: str) -> None:
        if mode not in MODES:
            raise UsageError(f"There is no mode `{mode[:40]}`. Choose from {', '.join(MODES)}.")
        self._mode = mode
        for values in changes_for(mode):
            await self._client.send(self.id, Set(values, **envelope()), {})
        if self._drafts.mode(self.id) is not None:
            self._drafts.save(self.id, mode)


_GRANTS: dict[e.Scope, str] = {
    "session": "Allow for this session",
    "always": "Always allow in this project",
}
# The protocol has no field for a typed answer.
_ANSWER_IN_CHAT = "They will answer in their next message. End your turn with the question."


def _options(request: ApprovalRequested) -> list[tuple[PermissionOption, Approve | Deny]]:
    """Each option, with the command that choosing it sends."""
    seq, rules = request.seq, ", ".join(request.rules)
    rows: list[tuple[str, str, Any, Approve | Deny]]
    if request.name == "ask":
        rows = [
            (f"choice-{n}", choice, "allow_once", Approve(seq, answer=choice, **envelope()))
            for n, choice in enumerate(request.choices)
        ]
        later = Deny(seq, _ANSWER_IN_CHAT, **envelope())
        rows.append(("deny", "Answer in the chat", "reject_once", later))
    else:
        rows = [("once", "Allow", "allow_once", Approve(seq, **envelope()))]
        for scope, label in _GRANTS.items() if rules else ():
            grant = Approve(seq, scope, **envelope())
            rows.append((scope, f"{label}: {rules}", "allow_always", grant))
        rows.append(("deny", "Deny", "reject_once", Deny(seq, **envelope())))
    return [
        (PermissionOption(option_id=key, name=name, kind=kind), command)
        for key, name, kind, command in rows
    ]
