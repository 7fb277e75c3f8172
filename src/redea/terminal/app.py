"""The terminal's entry points, which tie its screen, keys and commands to a client."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from prompt_toolkit.history import History, InMemoryHistory

from redea.config.loading import configure
from redea.service.client import Client
from redea.service.interactive import InteractiveClient
from redea.settings.layers import Layer
from redea.terminal import keys, navigation, slash, work
from redea.terminal.composer import FileHistory
from redea.terminal.first_visit import ask_for_trust, explain_model, offer_registries
from redea.terminal.inspecting import show_new_summary
from redea.terminal.screen import Screen
from redea.terminal.session import Terminal


async def run_terminal(
    client: Client,
    session: str | None = None,
    prompt: str | None = None,
    *,
    pick: bool = False,
    history: History | None = None,
    welcome: Callable[[Screen], Awaitable[None]] | None = None,
) -> str | None:
    """Run until the user leaves. Returns the last session, unless that never began.

    With no `session` it starts a new one, or with `pick` first offers the earlier ones.
    """
    screen = Screen(history or InMemoryHistory())
    terminal = Terminal(client, screen)
    screen.composer.names = slash.Completions(terminal).get
    screen.app.key_bindings = keys.bindings(terminal)
    terminal.listeners += [work.Offers(terminal).note, partial(show_new_summary, terminal)]

    async def begin() -> None:
        if welcome:
            await welcome(screen)
        await terminal.enter(await navigation.pick_session(terminal) if pick else session)
        if prompt:
            terminal.spawn(slash.handle_input(terminal, prompt))

    await terminal.run(begin())
    return terminal.session if terminal.status.seq else None


async def run_local_terminal(
    client: InteractiveClient,
    workspace: str,
    layers: Sequence[Layer],
    session: str | None,
    prompt: str,
    *,
    pick: bool,
) -> str | None:
    """As `run_terminal`, with the workspace's history and the questions of a first visit."""
    paths, environ = client.services.paths, client.services.environ

    async def welcome(screen: Screen) -> None:
        status = await client.status(session) if session and await client.head(session) else None
        here = status.workspace if status else workspace
        found = partial(configure, paths, environ, here, {}, layers)
        if not (status and status.remote):
            await ask_for_trust(screen, paths, here, found)
        if not status:
            settings = found().settings
            await offer_registries(screen, paths, here, settings)
            explain_model(screen, paths, environ, settings)

    history = FileHistory(paths.project(workspace) / "history", client.redact)
    return await run_terminal(client, session, prompt, pick=pick, history=history, welcome=welcome)
