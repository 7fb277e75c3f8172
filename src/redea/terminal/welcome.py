"""What comes before a local session: why this model, and whether to trust the project."""

import contextlib
from collections.abc import Sequence

from redea.config import trust
from redea.config.loading import configure
from redea.engine.world import Services
from redea.files import decode
from redea.inference import catalog
from redea.inference.settings import MODEL
from redea.settings.layers import Layer
from redea.terminal.blocks import note
from redea.terminal.menu import Menu, Option
from redea.terminal.rows import hung, plain
from redea.terminal.screen import Screen

_SHOWN = 20_000  # characters of each file


async def ask_for_trust(
    services: Services, workspace: str, layers: Sequence[Layer], screen: Screen
) -> None:
    files = trust.gated_files(workspace)
    if not files or trust.is_trusted(services.paths, workspace, files):
        return
    withheld = configure(services.paths, services.environ, workspace, {}, layers).warnings
    if list(files) == [trust.CONFIG] and not withheld:
        return
    bar = plain("  │ ", "yellow")
    for name, data in files.items():
        text = decode(data).rstrip()
        text = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}\n… Open the file for the rest."
        rows = hung(plain(name, "bold"), screen.width, "  ")
        screen.print(rows + hung(plain(text), screen.width, bar, bar))
    options = [Option("No, go on without them", key="n"), Option("Yes, until they change", key="y")]
    why = "They can run code outside the sandbox, or widen what the agent may do."
    if (
        await screen.choose(Menu("Trust these project files?", options, note=why, unasked=True))
        == 1
    ):
        trust.trust(services.paths, workspace, files)


def explain_model(
    services: Services, workspace: str, layers: Sequence[Layer], screen: Screen
) -> None:
    """Once for each model that redea, and not the user, has chosen."""
    settings = configure(services.paths, services.environ, workspace, {}, layers).settings
    if settings[MODEL]:
        return
    name, told = (
        catalog.pick_model(settings, services.environ),
        services.paths.data / "explained-model",
    )
    with contextlib.suppress(OSError):
        if told.read_bytes() == name.encode():
            return
    providers = catalog.list_providers(settings, services.environ)
    chosen = next(provider for provider in providers if provider.chosen)
    if keys := [variable for variable in chosen.key_env if services.environ.get(variable)]:
        why = f"Using {name}, because {keys[0]} is set."
    else:
        usual = [p.key_env[0] for p in providers if p.default_model and p.key_env][:3]
        why = (
            f"No provider's key is set, so redea will use {name}. It is downloaded once and runs "
            f"on this machine, and it is far weaker than a hosted model. For one of those, set "
            f"{', '.join(usual)} or another key that `redea models` lists."
        )
    how = (
        f'/model changes it for a session, and model = "…" in {services.paths.config_file} for all.'
    )
    screen.print(note(f"{why}\n{how}", "", screen.width))
    with contextlib.suppress(OSError):
        told.write_bytes(name.encode())
