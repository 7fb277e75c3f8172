"""The recorder, which takes a baseline in the background and then scans only what changed."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Generator, Sequence
from pathlib import Path
from typing import Any, cast

from redea.checkouts import GitRules, checkout_of
from redea.errors import RedeaError, cause_of
from redea.session.changes import Change
from redea.settings.declare import Settings
from redea.workspace import manifests
from redea.workspace.contract import (
    BadRecord,
    Blobs,
    Hides,
    RecordingError,
    ScanResult,
    Threat,
    Unrecordable,
    is_folder,
    net,
    nothing_hidden,
)
from redea.workspace.disk import MB, opened_folder, run_in_thread
from redea.workspace.held import LARGEST_COPY, HeldFiles, Holder
from redea.workspace.paths import checked_path, decode_path, encode_path, join, split, way_to
from redea.workspace.recording import ignore
from redea.workspace.recording.clean_files import (
    CleanFiles,
    find_clean_files,
    find_clean_files_of_copy,
)
from redea.workspace.recording.findings import Findings
from redea.workspace.recording.git_index import GitIndex
from redea.workspace.recording.index import FileIndex, Steps, stored_digests_in
from redea.workspace.recording.manifest_cache import ManifestCache
from redea.workspace.recording.protection import protect
from redea.workspace.recording.scanner import Scanner
from redea.workspace.recording.watcher import NullWatcher, open_watcher
from redea.workspace.settings import ENABLED
from redea.workspace.tracked import TrackedFiles

_INLINE_SECONDS = 0.002  # work that ends within this runs on the event loop, without a thread
_SLICE_SECONDS = 0.05  # longer work runs in a thread, for this long at a time
_BATCH_BYTES, _BATCH_BLOBS = 4 * MB, 2000  # contents are stored when this much is waiting
_PARALLEL_BATCHES = 3  # are compressed and written while more is read
_DIGEST_GROUPS = 128
_MAX_BYTES_WITH_EVENT = 256 << 10  # more new content than this is stored ahead of its event
_NO_CHANGES = ScanResult()


class Recorder:
    """Watches one workspace, and reports how its files change.

    One task at a time does the work, and callers wait for it. Cancelling a caller therefore never
    leaves the index half updated. After a failure every call raises, until `baseline` starts anew.
    """

    def __init__(
        self,
        root: str,
        blobs: Blobs,
        cache: Path,
        settings: Settings,
        *,
        held: HeldFiles,
        private: Sequence[str],
        hides: Hides = nothing_hidden,
        workspace: str | None = None,
        tracked: TrackedFiles | None = None,
        git_rules: Callable[[], GitRules] = GitRules,
        watch: bool = True,
    ) -> None:
        """Start the baseline of `root`. `cache` is a folder that speeds up the next one.

        Neither redea's `private` folders nor what `hides` names is ever recorded. If `root` is a
        copy, `workspace` is the real folder that it stands for. With `tracked`, the baseline of a
        large repository leaves the bytes of clean files to git's objects. `git_rules` is called in
        a thread. Without `watch` the baseline is quicker, and each later scan is slow.
        """
        self._root, self._blobs, self._cache, self._settings = root, blobs, cache, settings
        self._private, self._hides, self._tracked = private, hides, tracked
        self._git_rules, self._watch = git_rules, watch
        self._workspace, self._is_copy = os.path.realpath(workspace or root), workspace is not None
        self._holder = Holder(held, root, is_copy=self._is_copy)
        self._storing = deque[asyncio.Task[None]]()
        self._manifest = ""
        # The next scan visits these, since a write through another name may raise no event.
        self._rescued: set[str] = set()
        self._scanner: Scanner | None = None
        self._failure: RecordingError | None = None
        self._failure_raised = self._closed = False
        self._task = self._start(self._take_baseline())

    async def baseline(self) -> str:
        """Return the first tree's manifest, once it and all its contents are stored."""
        is_final = self._closed or isinstance(self._failure, Unrecordable)
        if self._failure_raised and not is_final:
            self._failure, self._failure_raised = None, False
            self._task = self._start(self._take_baseline())
        await self._wait_for_scanner()
        return self._manifest

    async def changes(self, also: Collection[str] = ()) -> ScanResult:
        """Return what changed since the last scan. If cancelled, the next scan reports it.

        Name a path in `also` before writing to it. From then on it is recorded, and does not count
        as ignored. That is no change, but its bytes are stored, so the scan after the write gives
        its true before and after. A path is absolute or as in a `Change`; one outside the workspace
        is skipped.
        """
        scanner = await self._wait_for_scanner()
        pins = [path for path in map(self._relative, also) if path and not scanner.is_pinned(path)]
        if (touched := scanner.watcher.drain()) is not None:
            touched |= self._rescued
        self._rescued, self._holder.room = set(), LARGEST_COPY
        if pins or touched is None or touched:
            self._task = self._start(self._scan(scanner, touched, pins))
            scanner = await self._wait_for_scanner()
        return _collect(scanner)

    async def since(self, manifest: str) -> ScanResult:
        """Return what differs from a tree that an earlier recorder knew. Call it before any scan.

        It may start to record more files, so ask for the `baseline` again afterwards.
        Unlike the differences between two manifests, this never takes a file that only one of the
        recorders ignored for a deleted or a created one.
        """
        differing = await manifests.differences(self._blobs, manifest, await self.baseline())
        # What was recorded before it became hidden has left the record, and not the disk.
        hidden = (await self._wait_for_scanner()).is_hidden
        differing = [c for c in differing if not any(map(hidden, way_to(decode_path(c.path))))]
        differing = await self._stored(differing)
        created = [change for change in differing if change.before is None]
        # The earlier tree may have left an ignored file out, as all those of version 0.1.0 did.
        revealed = {change.path: change for change in created if change.ignored}
        revealed |= await self._formerly_ignored(manifest, [c for c in created if not c.ignored])
        # What was recorded stays recorded, and what did not count as ignored still does not.
        scanner = await self._wait_for_scanner()
        gone = [c for c in differing if c.before and (not c.after or c.after.ignored)]
        pins = [checked_path(c.path) for c in gone if c.before and not c.before.ignored]
        wanted = [checked_path(c.path) for c in gone if not c.after]
        self._task = self._start(self._scan(scanner, scanner.watcher.drain(), pins, wanted))
        now = _collect(await self._wait_for_scanner())
        if now.adopted or now.changes:
            await manifests.put_missing(self._blobs, now.blobs)
            edits = [*now.adopted, *now.changes]
            self._manifest = await manifests.amend(self._blobs, self._manifest, edits)
        known = {change.path for change in differing}
        changes = [
            *(change for change in differing if change.path not in revealed),
            *(change for change in now.adopted if change.path in known),
            *now.changes,
        ]
        adopted = [*revealed.values(), *(c for c in now.adopted if c.path not in known)]
        return ScanResult(tuple(net(changes)), now.blobs, now.ignored, tuple(net(adopted)))

    async def unrecorded(self) -> list[str]:
        """Return what a checkout lacks: the ignored paths, each `.git` and the files not kept."""
        return sorted(map(encode_path, (await self._wait_for_scanner()).unrecorded()))

    def checkouts(self) -> list[str]:
        """Return the folders that hold a `.git`, as of the last scan."""
        found = self._scanner.repositories if self._scanner else ()
        return [encode_path(split(path)[0]) for path in found]

    def has_unprotected_files(self) -> bool:
        """Return whether a call could destroy anything for good, as of the last scan."""
        oversized = self._scanner and self._scanner.omissions.oversized
        return bool(oversized or self._holder.linked or self._holder.unheld)

    async def protect(self, threats: Collection[Threat]) -> list[str]:
        """Copy the bulky files that these threaten. Returns the paths that would still be lost."""
        scanner, at_risk = await self._wait_for_scanner(), list[str]()

        async def work() -> None:
            found = await run_in_thread(protect, scanner, self._holder, self._workspace, threats)
            at_risk.extend(map(encode_path, found))

        self._task = self._start(work())
        await self._wait_for_scanner()
        return at_risk

    async def preserve(self, paths: Collection[str]) -> None:
        """Copy those of these files that a change would destroy for good, if there is room."""

        async def work() -> None:
            for name in filter(None, map(self._relative, paths)):
                if path := await run_in_thread(self._holder.rescue, name):
                    self._rescued.add(path)

        if self._holder.linked or self._holder.unheld:
            await self._wait_for_scanner()
            self._task = self._start(work())
            await self._wait_for_scanner()

    async def close(self) -> None:
        self._closed = True
        await asyncio.wait([self._task])
        self._fail(RecordingError("The recorder is closed."))
        if self._holder.is_open:
            await run_in_thread(self._holder.close)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(self._catch_failure(work))
        task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
        return task

    async def _catch_failure(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except RecordingError as error:
            self._fail(error)
        except OSError as error:
            self._fail(
                RecordingError(
                    f"Changes to files were not recorded: {cause_of(error)}. "
                    f"Check that {self._workspace} is there and can be read."
                )
            )
        except Exception as error:  # whatever it was, the index can no longer be trusted
            cause = error if isinstance(error, RedeaError) else repr(error)
            self._fail(RecordingError(f"Changes to files were not recorded. {cause}"))
            assert self._failure is not None
            self._failure.__cause__ = error

    def _fail(self, error: RecordingError) -> None:
        if self._scanner:
            self._scanner.watcher.close()
        self._scanner, self._failure = None, error.with_traceback(None)

    async def _wait_for_scanner(self) -> Scanner:
        """Wait until no work is running and return the scanner, or raise the failure."""
        while not self._task.done():
            await asyncio.wait([self._task])
        if self._failure or not self._scanner or self._task.cancelled():
            self._failure_raised = True
            raise self._failure or RecordingError("Recording was cancelled.")
        return self._scanner

    def _relative(self, path: str) -> str | None:
        """Return a path relative to the root, or None if it may not be recorded."""
        if os.path.isabs(path):
            tops = [top.rstrip("/") + "/" for top in (self._root, self._workspace)]
            path = os.path.normpath(path)
            path = next((path.removeprefix(top) for top in tops if path.startswith(top)), "")
        with contextlib.suppress(BadRecord, UnicodeError):
            return checked_path(encode_path(path))
        return None

    async def _take_baseline(self) -> None:
        if not self._settings[ENABLED]:
            raise Unrecordable(f"Changes to files are not recorded: `{ENABLED.key}` is false.")
        hidden = {os.path.realpath(path) for path in (*self._private, str(self._cache))}
        if self._workspace in hidden:
            raise Unrecordable("The workspace is redea's own folder. Set REDEA_HOME elsewhere.")
        private = {below for path in hidden if (below := self._relative(path))}
        home = self._tracked.home if self._tracked else "/"
        rules = await run_in_thread(self._git_rules)
        self._scanner = scanner = Scanner(
            self._root,
            open_watcher(self._root) if self._watch else NullWatcher(),
            self._settings,
            private,
            self._hides,
            ignore.IgnoreFiles(self._workspace, rules.excludes_file),
            GitIndex(self._workspace, checkout_of(self._workspace, home)),
        )
        index_file = self._cache / "stat"
        hints = await asyncio.to_thread(FileIndex.load, index_file, scanner.budget.largest)
        clean = await self._clean_files(scanner.git, rules)
        await self._run_steps(scanner, scanner.list_baseline(hints, clean))
        del hints, clean
        await self._reread_lost(scanner)
        is_cache_stale = bool(scanner.unread)
        await run_in_thread(scanner.choose_bulky)
        await self._run_steps(scanner, scanner.read_unread())
        await self._hold(scanner)
        builder = manifests.ManifestBuilder(scanner.contents)
        cache = ManifestCache(self._cache / "shelves")
        await run_in_thread(cache.load)
        await cache.forget_lost(self._blobs)
        await self._run_steps(scanner, cache.build(scanner.index, builder, scanner.keep))
        self._manifest = builder.finish()
        await self._store(scanner)
        if is_cache_stale:
            await asyncio.to_thread(scanner.index.save, index_file, scanner.budget.largest)
        await run_in_thread(cache.save)
        scanner.found = Findings()

    async def _clean_files(self, index: GitIndex, rules: GitRules) -> CleanFiles | None:
        if not ((tracked := self._tracked) and tracked.is_wanted and index.checkout):
            return None
        if self._is_copy:
            return await run_in_thread(
                find_clean_files_of_copy, self._cache, index.checkout, tracked
            )
        return await run_in_thread(find_clean_files, index, tracked, rules.attributes_file)

    async def _stored(self, changes: list[Change]) -> list[Change]:
        """Return the changes, once the store has the bytes that were left to git."""
        return (
            await self._tracked.stored_changes(self._blobs, changes) if self._tracked else changes
        )

    async def _reread_lost(self, scanner: Scanner) -> None:
        """Mark as unread the files whose digests are cached but whose bytes the store lost."""
        lost: set[str] = set()
        # The store looks neighbours up faster than digests that are spread all over its index.
        groups = [bytearray() for _ in range(_DIGEST_GROUPS)]
        await self._run_steps(scanner, _group_digests(scanner.index, groups))
        for group in groups:
            for start in range(0, len(group), 32 * _BATCH_BLOBS):
                if not self._closed:
                    batch = group[start : start + 32 * _BATCH_BLOBS].hex(" ", 32).split()
                    lost |= await self._blobs.missing(batch)
                    await asyncio.sleep(0)
        if lost:
            await self._run_steps(scanner, scanner.mark_unread(lost))

    async def _scan(
        self,
        scanner: Scanner,
        touched: set[str] | None,
        pins: list[str],
        wanted: Sequence[str] = (),
    ) -> None:
        await self._run_steps(scanner, scanner.update(touched))
        await self._run_steps(scanner, scanner.pin(pins))
        await self._run_steps(scanner, scanner.adopt(wanted))
        await self._hold(scanner)
        assert scanner.found
        scanner.found.changes = await self._stored(scanner.found.changes)
        adopted = scanner.found.adopt_moved()
        if adopted or scanner.contents_size > _MAX_BYTES_WITH_EVENT:
            await self._store(scanner)

    async def _hold(self, scanner: Scanner) -> None:
        """Hold the bulky files that have come, and keep those that have gone."""

        def steps() -> Steps:
            while scanner.to_hold:
                yield  # first, so that the event loop never waits for a copy
                path, version = scanner.to_hold.popitem()
                if version:
                    self._holder.hold(path, version, is_new=scanner.found is not None)
                else:
                    self._holder.release(path)

        await self._run_steps(scanner, steps(), inline=0)

    async def _run_steps(
        self, scanner: Scanner, steps: Steps, inline: float = _INLINE_SECONDS
    ) -> None:
        """Run the scanner's work to its end, storing the contents that pile up."""
        try:
            done = _advance(scanner, steps, inline)
            while not done:
                if self._closed:
                    raise RecordingError("The recorder is closed.")
                if _is_full(scanner):
                    await self._store(scanner, leaving=_PARALLEL_BATCHES)
                done = await run_in_thread(_advance, scanner, steps, _SLICE_SECONDS)
            while self._storing:
                await self._storing.popleft()
        finally:
            cast(Generator[None, None, None], steps).close()
            if self._storing:
                await asyncio.gather(*self._storing, return_exceptions=True)
                self._storing.clear()

    async def _store(self, scanner: Scanner, leaving: int = 0) -> None:
        """Store the waiting contents. As many batches as `leaving` may still be under way."""
        batch = scanner.contents.copy()
        scanner.contents.clear()
        scanner.contents_size = 0
        self._storing.append(asyncio.create_task(manifests.put_missing(self._blobs, batch)))
        while len(self._storing) > leaving:
            await self._storing.popleft()

    async def _formerly_ignored(self, manifest: str, created: list[Change]) -> dict[str, Change]:
        """Return the creations that the earlier tree's ignore files kept out of it."""
        files = (await self._wait_for_scanner()).ignore_files
        rules: dict[str, ignore.IgnoreRules] = {}
        revealed = {}
        for change in created:
            path = checked_path(change.path)
            for folder in ["", *way_to(path)[:-1]]:
                if folder not in rules:
                    above = rules[split(folder)[0]] if folder else files.above
                    rules[folder] = await self._earlier_rules(files, manifest, folder, above)
            if rules[split(path)[0]].ignores(path, is_folder(change.after)):
                revealed[change.path] = change
        return revealed

    async def _earlier_rules(
        self, files: ignore.IgnoreFiles, manifest: str, folder: str, outer: ignore.IgnoreRules
    ) -> ignore.IgnoreRules:
        """Return a folder's ignore rules, with the .gitignore that a manifest has for it."""
        if folder and outer.ignores(folder, True):
            return ignore.IGNORE_EVERYTHING
        version = await manifests.lookup(
            self._blobs, manifest, encode_path(join(folder, ignore.GITIGNORE))
        )
        text = await self._blobs.blob(version.digest) if version else b""
        with contextlib.suppress(OSError), opened_folder(self._root, folder) as descriptor:
            return files.rules_in(outer, folder, descriptor, text or b"")
        return outer.with_file(folder, text or b"")


def _is_full(scanner: Scanner) -> bool:
    return scanner.contents_size >= _BATCH_BYTES or len(scanner.contents) >= _BATCH_BLOBS


def _advance(scanner: Scanner, steps: Steps, seconds: float) -> bool:
    """Run steps until the time is up or a batch of contents is full. Returns True at their end."""
    deadline = time.monotonic() + seconds
    return not any(time.monotonic() >= deadline or _is_full(scanner) for _ in steps)


def _group_digests(index: FileIndex, groups: list[bytearray]) -> Steps:
    """Sort the digests that the store should hold into groups, by their first bits."""
    for folder in index:
        for digest in stored_digests_in(index.get(folder)):
            groups[digest[0] * _DIGEST_GROUPS >> 8] += digest
        yield


def _collect(scanner: Scanner) -> ScanResult:
    """Return what the scanner has found, and reset it for the next scan."""
    if not scanner.found or (scanner.found.is_empty() and not scanner.contents):
        return _NO_CHANGES
    result = scanner.found.result(scanner.contents)
    scanner.found, scanner.contents, scanner.contents_size = Findings(), {}, 0
    return result
