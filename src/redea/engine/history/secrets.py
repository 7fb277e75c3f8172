"""Finds the secrets that a session's record may hold, for a patch or an export of it."""

import asyncio
from collections.abc import Iterable

from redea.engine.log import load
from redea.engine.services import Services
from redea.journal.contract import events
from redea.project.secret_files import search, secrets_at
from redea.redaction.finding import secrets_in_file, usually_holds_secrets
from redea.redaction.redactor import Redactor
from redea.redaction.shapes import Secret
from redea.session.events import FilesChanged
from redea.workspace.contract import has_bytes


async def redactor_for_logs(services: Services, sessions: Iterable[str]) -> Redactor:
    """A redactor for the secrets of the environment, and of these sessions' files then and now."""
    store, redactor = services.store, services.redactor()
    workspaces, recorded, sources = set[str](), dict[str, str](), set[str]()
    for session in sessions:
        state = (await load(store, session)).state
        workspaces.add(state.folder)
        sources.update(state.secret_sources)
        async for event in events(store, session):
            for change in event.changes if isinstance(event, FilesChanged) else ():
                is_source = f"{state.workspace}/{change.path}" in sources
                if is_source or usually_holds_secrets(change.path):
                    versions = (v for v in (change.before, change.after) if v and has_bytes(v))
                    recorded |= {version.digest: change.path for version in versions}
    found: list[Secret] = []
    for digest, path in recorded.items():
        found += secrets_in_file(path, await store.blob(digest) or b"")
    for workspace in workspaces:
        found = await asyncio.to_thread(_with_present_secrets, found, workspace, sources)
    redactor.add(found, in_parts=True)
    return redactor


def _with_present_secrets(known: list[Secret], workspace: str, sources: set[str]) -> list[Secret]:
    """Add the secrets that a workspace and the `sources` have now. This can take a while."""
    listing = search(workspace)
    present = (secret for path in {*listing.paths, *sources} for secret in secrets_at(path))
    return listing.spare_names([*known, *present])
