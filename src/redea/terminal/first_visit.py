"""What the terminal asks and explains when it is first used in a project, or with a model."""

import contextlib
import os
from collections.abc import Callable, Mapping

from redea.config import trust
from redea.config.loading import Configuration
from redea.config.paths import Paths
from redea.files import decode, write_settings_file
from redea.foreign.claude_settings import PROJECT_FILES
from redea.inference import catalog
from redea.inference.settings import MODEL
from redea.project.registries import needed_registries
from redea.sandbox.hosts import REGISTRIES, Allowlist
from redea.sandbox.settings import BACKEND, NETWORK_ALLOW
from redea.settings.declare import Settings
from redea.terminal.blocks import note
from redea.terminal.menu import Menu, Option
from redea.terminal.rows import hung, plain
from redea.terminal.screen import Screen

_SHOWN_OF_A_FILE = 20_000  # characters of each file


async def ask_for_trust(
    screen: Screen, paths: Paths, workspace: str, configuration: Callable[[], Configuration]
) -> None:
    """Show the project's files that need trust, and ask for it, unless they have it."""
    by_folder = {
        folder: files
        for folder, files in trust.project_files(paths, workspace).items()
        if files and not trust.is_trusted(paths, folder, files)
    }
    files = {
        os.path.relpath(f"{folder}/{name}", workspace): data
        for folder, found in by_folder.items()
        for name, data in found.items()
    }
    # Settings that only tighten apply without trust, so those alone are no reason to ask.
    only_settings = all(name.endswith((trust.CONFIG, *PROJECT_FILES)) for name in files)
    if only_settings and not (files and configuration().needs_trust):
        return
    bar = plain("  │ ", "yellow")
    for name, data in files.items():
        text = decode(data).rstrip()
        if len(text) > _SHOWN_OF_A_FILE:
            text = f"{text[:_SHOWN_OF_A_FILE]}\n… Open the file for the rest."
        rows = hung(plain(name, "bold"), screen.width, "  ")
        screen.print(rows + hung(plain(text), screen.width, bar, bar))
    options = [Option("No, go on without them", key="n"), Option("Yes, until they change", key="y")]
    why = "They can run code outside the sandbox, or widen what the agent may do."
    menu = Menu("Trust these project files?", options, note=why, unprompted=True)
    if await screen.choose(menu) == 1:
        for folder, found in by_folder.items():
            trust.trust(paths, folder, found)


async def offer_registries(
    screen: Screen, paths: Paths, workspace: str, settings: Settings
) -> None:
    """Offer the hosts that the project's lock files need, once for each project."""
    asked = paths.project(workspace) / "registries-offered"
    if asked.exists() or settings[BACKEND] == "none":
        return
    listed = Allowlist(settings[NETWORK_ALLOW])
    needed = (host for preset in needed_registries(workspace) for host in REGISTRIES[preset])
    if not (hosts := [host for host in needed if not listed.lists(host, 443)]):
        return
    options = [Option("Yes, in this project", key="y"), Option("No, ask each time", key="n")]
    why = f"Its lock files need {', '.join(hosts)}. Commands could also upload to them."
    menu = Menu("Let commands reach the project's registries?", options, note=why, unprompted=True)
    if await screen.choose(menu) == 0:
        trust.save_rules(paths, workspace, [f"network({host}:443)" for host in hosts])
    write_settings_file(asked, b"")


def explain_model(
    screen: Screen, paths: Paths, environ: Mapping[str, str], settings: Settings
) -> None:
    """Say why redea chose its model, once for each model that the user did not name."""
    if settings[MODEL]:
        return
    name, told = catalog.pick_model(settings, environ), paths.data / "explained-model"
    with contextlib.suppress(OSError):
        if told.read_bytes() == name.encode():
            return
    providers = catalog.list_providers(settings, environ)
    chosen = next(provider for provider in providers if provider.chosen)
    if keys := [variable for variable in chosen.key_env if environ.get(variable)]:
        why = f"Using {name}, because {keys[0]} is set."
    else:
        usual = [p.key_env[0] for p in providers if p.default_model and p.key_env][:3]
        why = (
            f"No provider's key is set, so redea will use {name}. It is downloaded once and runs "
            f"on this machine, and it is far weaker than a hosted model. For one of those, set "
            f"{', '.join(usual)} or another key that `redea models` lists. "
            "`redea login chatgpt` uses a subscription, and --model bedrock or vertex a cloud."
        )
    how = f'/model changes it for a session, and model = "…" in {paths.config_file} for all.'
    screen.print(note(f"{why}\n{how}", "", screen.width))
    with contextlib.suppress(OSError):
        told.write_bytes(name.encode())
