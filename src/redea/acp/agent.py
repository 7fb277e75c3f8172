"""Answers the protocol's methods."""

import asyncio
import contextlib
import math
import os
import signal
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from acp import PROTOCOL_VERSION, Agent, Client, RequestError, run_agent
from acp import schema as s
from msgspec.structs import replace

from redea import __version__
from redea.acp import requests
from redea.acp.conversation import Conversation
from redea.config.options import Options, check_session_id
from redea.errors import RedeaError, UsageError
from redea.service.interactive import InteractiveClient
from redea.text import one_line

_INVALID_PARAMS, _INTERNAL_ERROR = -32602, -32603


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Turn our errors into the protocol's, whose message the editor shows."""
    try:
        yield
    except RedeaError as error:
        code = _INVALID_PARAMS if isinstance(error, UsageError) else _INTERNAL_ERROR
        raise RequestError(code, str(error)) from None


class EditorAgent:
    def __init__(self, client: InteractiveClient, options: Options) -> None:
        self._client, self._options = client, options
        self._editor: Client
        self._conversations: dict[str, Conversation] = {}

    def on_connect(self, conn: Client) -> None:
        self._editor = conn

    async def initialize(self, protocol_version: int, **_: Any) -> s.InitializeResponse:
        return s.InitializeResponse(
            protocol_version=PROTOCOL_VERSION,
            agent_info=s.Implementation(name="redea", version=__version__),
            agent_capabilities=s.AgentCapabilities(
                load_session=True,
                prompt_capabilities=s.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=s.McpCapabilities(http=True, sse=True),
                session_capabilities=s.SessionCapabilities(
                    list=s.SessionListCapabilities(),
                    resume=s.SessionResumeCapabilities(),
                    close=s.SessionCloseCapabilities(),
                ),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> s.NewSessionResponse:
        with _explained():
            session, modes = await self._open(None, cwd, mcp_servers or ())
        return s.NewSessionResponse(session_id=session, modes=modes)

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> s.LoadSessionResponse:
        with _explained():
            opened = await self._open(session_id, cwd, mcp_servers or ())
        return s.LoadSessionResponse(modes=opened[1])

    async def resume_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> s.ResumeSessionResponse:
        with _explained():
            opened = await self._open(session_id, cwd, mcp_servers or (), replay=False)
        return s.ResumeSessionResponse(modes=opened[1])

    async def close_session(self, session_id: str, **_: Any) -> s.CloseSessionResponse:
        if conversation := self._conversations.pop(session_id, None):
            await conversation.end_turn()
            await conversation.close()
        return s.CloseSessionResponse()

    async def list_sessions(self, cwd: str | None = None, **_: Any) -> s.ListSessionsResponse:
        with _explained():
            rows = await self._client.sessions(cwd and os.path.realpath(cwd))
        found = [
            s.SessionInfo(
                session_id=row.id,
                cwd=row.workspace,
                title=one_line(row.prompt, 100),
                updated_at=datetime.fromtimestamp(row.updated, UTC).isoformat(),
            )
            for row in rows
            if not row.repo  # a task of the fleet has no folder here
        ]
        return s.ListSessionsResponse(sessions=found)

    async def _open(
        self, session: str | None, cwd: str, servers: Sequence[object], *, replay: bool = True
    ) -> tuple[str, s.SessionModeState]:
        if session is not None:
            await self.close_session(check_session_id(session))
        if not (os.path.isabs(cwd) and os.path.isdir(cwd)):
            raise UsageError(f"`cwd` must be the absolute path of a folder, and {cwd} is not.")
        options = replace(self._options, workspace=cwd, mcp_servers=requests.servers(servers))
        client = InteractiveClient(self._client.services, options, linger=math.inf)
        conversation = Conversation(self._editor, client)
        try:
            modes = await conversation.open(session, replay=replay)
        except BaseException:
            await conversation.close()
            raise
        self._conversations[conversation.id] = conversation
        return conversation.id, modes

    def _named(self, session: str) -> Conversation:
        if session not in self._conversations:
            raise UsageError(f"Session {session[:60]} is not open. Create or load it first.")
        return self._conversations[session]

    async def prompt(self, session_id: str, prompt: Sequence[object], **_: Any) -> s.PromptResponse:
        with _explained():
            return await self._named(session_id).prompt(prompt)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if conversation := self._conversations.get(session_id):
            await conversation.cancel()

    async def set_session_mode(
        self, session_id: str, mode_id: str, **_: Any
    ) -> s.SetSessionModeResponse:
        with _explained():
            await self._named(session_id).set_mode(mode_id)
        return s.SetSessionModeResponse()

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._conversations.values()))


async def serve(client: InteractiveClient, options: Options) -> None:
    """Serve on standard input and output, until the editor closes them or ends the process."""
    agent = EditorAgent(client, options)
    # The SDK answers "method not found" for the optional methods that are left out.
    serving = asyncio.create_task(run_agent(cast(Agent, agent)))
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await serving
    finally:
        await agent.close()
