"""A session's changes as a patch for its repository, with a warning for whatever that lacks."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from redea.checkouts import checkout_of
from redea.engine.history.changes import claimed_by_others, in_copy, included, manifest_at, since
from redea.engine.history.secrets import redactor_for_logs
from redea.engine.log import Folded, load
from redea.engine.services import Services
from redea.journal.contract import Store
from redea.sandbox.settings import ADD_DIRS
from redea.session.changes import Change
from redea.session.ledger import Ledger
from redea.session.state import State
from redea.text import abridged
from redea.workspace import manifests
from redea.workspace.contract import BadRecord, restorable, stored_content, topmost
from redea.workspace.disk import read_rules
from redea.workspace.git.conversion import ATTRIBUTES, Converter, Repository
from redea.workspace.patch import patch
from redea.workspace.paths import checked_path, encode_path, join, parents
from redea.workspace.recording.git_index import STAT, GitIndex


class Patch(Struct, frozen=True):
    data: bytes
    warnings: list[str]  # about what it lacks
    is_redacted: bool  # it shows marks, and so it cannot be applied


async def own_changes(
    store: Store, session: str, folded: Folded, include: Collection[str] = (), remedy: str = ""
) -> tuple[list[Change], list[str]]:
    """The session's own changes to files that git does not ignore, and warnings about them.

    `remedy` tells the reader how to `include` a file that may be someone else's work.
    """
    state, ledger = folded.state, folded.ledger
    if state.copy_of or state.parent_session:
        start = ledger.copied_at if state.is_attempt else 0  # a fork's has its source's work too
        happened = await in_copy(store, session, ledger, start)
    else:
        happened = await since(store, session, 0, included(ledger, include))
    changes = happened.net_changes()
    warnings = [f"Not in the patch: {x.text}." for x in happened.lost if x.kind == "files"]
    if ignored := ", ".join(abridged(topmost(c.path for c in changes if c.ignored), 20)):
        warnings.append(f"Not in the patch, as git ignores them: {ignored}.")
    changes = [change for change in changes if not change.ignored]
    if doubtful := ", ".join(abridged(happened.doubtful_files(ignored=False), 20)):
        warnings.append(
            "Not in the patch, as someone else may have changed them during a job or a command: "
            f"{doubtful}. {remedy}".rstrip()
        )
    claimed = await claimed_by_others(store, session, state, happened)
    warnings += [
        f"The patch of {change.path} may be the work of session {claimed[change.path]}."
        for change in changes
        if change.path in claimed
    ]
    mixed = sorted(happened.interleaved & {change.path for change in changes})
    warnings += [f"The patch of {path} also holds someone else's changes." for path in mixed]
    return changes, warnings


async def patch_of(
    services: Services, session: str, *, redacted: bool, include: Collection[str] = ()
) -> Patch:
    """The session's own changes as a patch for `git apply`."""
    store = services.store
    folded = await load(store, session)
    state, ledger, workspace = folded.state, folded.ledger, Path(folded.state.folder)
    remedy = f"`redea diff {session} --include PATH` adds one, and `--include .` all."
    changes, warnings = await own_changes(store, session, folded, include, remedy)
    kept = list(filter(restorable, changes))
    warnings += [
        f"Not in the patch: {c.path}, which was too large or was erased."
        for c in changes
        if not restorable(c)
    ]
    top = next((p for p in (workspace, *workspace.parents) if (p / ".git").exists()), workspace)
    if top != workspace:
        inner = shlex.quote(str(workspace.relative_to(top)))
        warnings.append(
            f"Its paths start below the repository's root: git apply --directory={inner}"
        )
    converter = await _converter(services, session, state, ledger, kept)
    shown = exact = await patch(kept, store, None, converter)
    warnings += _conversion_warnings(converter)
    if redacted and kept:
        redactor = await redactor_for_logs(services, [session])
        shown = await patch(kept, store, redactor.text, converter)
    if shown != exact:
        warnings.append(
            "The changes hold secrets, so this patch shows marks and cannot be applied. For one "
            f"that has the secrets: redea diff {session} --raw"
        )
    base = f"# base-commit: {ledger.task.commit}\n".encode() if ledger.task and shown else b""
    return Patch(base + shown, warnings, shown != exact)


def _conversion_warnings(converter: Converter) -> Iterator[str]:
    lfs, inexact, alike = (
        ", ".join(abridged(sorted(map(encode_path, paths)), 20))
        for paths in (converter.lfs, converter.inexact, converter.alike)
    )
    if lfs:
        yield (
            f"The patch has the contents of files of Git LFS: {lfs}. After `git apply --index`, "
            "run `git add --renormalize` on them, so that git stores their pointers."
        )
    if inexact:
        yield (
            f"Not converted as git's attributes ask, so git may refuse or alter them: {inexact}. "
            "redea runs no filter, and an encoding must be valid. `redea fork -C` gives the files."
        )
    if alike:
        yield f"Not in the patch, as git stores the old and the new content alike: {alike}."


async def _converter(
    services: Services, session: str, state: State, ledger: Ledger, changes: list[Change]
) -> Converter:
    """A converter for the session's repository, with the attributes that it began with."""
    paths, added = [checked_path(c.path) for c in changes], state.settings.get(ADD_DIRS.key, ())
    repository: Repository | None
    if ledger.task:
        repository = Repository(sha256=len(ledger.task.commit) == 64)
    else:
        repository = await asyncio.to_thread(_repository_at, services, state.folder, added)
    if repository:
        recorded = await _first_attributes(services.store, session, paths)
        inside = {repository.prefix + folder: data for folder, data in recorded.items()}
        repository = replace(repository, attributes={**repository.attributes, **inside})
    return Converter(services.host_git(state.folder, added), repository or Repository(), paths)


def _repository_at(services: Services, workspace: str, added: Collection[str]) -> Repository | None:
    """What the disk says of a workspace's repository. None if it is here and has none."""
    if not (checkout := checkout_of(workspace, str(services.paths.home))):
        return None if os.path.isdir(workspace) else Repository()
    index, rules = GitIndex(workspace, checkout), services.git_rules(workspace, added)
    prefix = os.fsdecode(index.prefix)
    above = ["", *parents(prefix.removesuffix("/"))] if prefix else []
    return Repository(
        prefix,
        index.is_sha256,
        rules.line_ends,
        {folder: read_rules(os.path.join(checkout.top, folder, ATTRIBUTES)) for folder in above},
        read_rules(f"{checkout.common}/info/attributes"),
        read_rules(rules.attributes_file),
        {name: entry[STAT.size :].hex() for name, entry in index.read().items()},
    )


async def _first_attributes(store: Store, session: str, paths: list[str]) -> dict[str, bytes]:
    """Each .gitattributes above these paths in the session's first tree, by its folder."""
    found = {}
    with contextlib.suppress(BadRecord):  # `redea gc` has dropped the tree
        if paths and (manifest := (await manifest_at(store, session, 0))[0]):
            for folder in {"", *(above for path in paths for above in parents(path))}:
                name = encode_path(join(folder, ATTRIBUTES))
                version = await manifests.lookup(store, manifest, name)
                if version and version.kind == "file" and version.kept:
                    found[folder] = await stored_content(store, name, version)
    return found
