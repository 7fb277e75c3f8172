"""The recorder: a baseline in the background, then looks whose cost follows what changed."""

import asyncio
import contextlib
import os
import time
from collections.abc import Collection, Coroutine, Generator, Sequence
from pathlib import Path
from typing import Any, cast

from redea.errors import RedeaError
from redea.session.files import Change
from redea.settings.declare import Settings
from redea.workspace import manifests
from redea.workspace.contract import (
    BadRecord,
    Blobs,
    Recorder,
    RecordingError,
    ScanResult,
    Unrecordable,
    is_folder,
    net,
)
from redea.workspace.disk import MB, opened_folder, run_in_thread
from redea.workspace.paths import checked_path, encode_path, join, parents, split
from redea.workspace.recording import ignore
from redea.workspace.recording.index import Index, Shelves, Steps, claim_in
from redea.workspace.recording.scanner import Findings, Scanner
from redea.workspace.recording.watcher import open_watcher
from redea.workspace.settings import ENABLED

_INLINE, _SLICE = 0.002, 0.05  # seconds of work on the loop's own thread, then at a time off it
_BATCH_BYTES, _BATCH_BLOBS = MB, 1000
_GROUPS = 128
_WITH_EVENT = 256 << 10
_NOTHING = ScanResult()


def open_recorder(
    root: str,
    blobs: Blobs,
    cache: Path,
    settings: Settings,
    *,
    private: Sequence[str],
    place: str | None = None,
) -> Recorder:
    """Start the baseline. For a view, `place` is the real folder that it stands for."""
    return _Recorder(
        root, blobs, cache / "stat", settings, private, os.path.realpath(place or root)
    )


class _Recorder:
    """One task at a time does the work, and cancelling a caller only stops its waiting."""

    def __init__(
        self,
        root: str,
        blobs: Blobs,
        cache: Path,
        settings: Settings,
        private: Sequence[str],
        place: str,
    ) -> None:
        self._root, self._blobs, self._cache = root, blobs, cache
        self._settings, self._private, self._place = settings, private, place
        self._manifest = ""
        self._scanner: Scanner | None = None
        self._failure: RecordingError | None = None
        self._told = self._closed = False
        self._task = self._start(self._take_baseline())

    async def baseline(self) -> str:
        if self._told and not isinstance(self._failure, Unrecordable) and not self._closed:
            self._failure, self._told = None, False
            self._task = self._start(self._take_baseline())
        await self._idle()
        return self._manifest

    async def changes(self, also: Collection[str] = ()) -> ScanResult:
        scanner = await self._idle()
        pins = [path for path in map(self._below, also) if path and not scanner.is_pinned(path)]
        touched = scanner.watcher.drain()
        if pins or touched is None or touched:
            self._task = self._start(self._look(scanner, touched, pins))
            scanner = await self._idle()
        return _collect(scanner)

    async def since(self, manifest: str) -> ScanResult:
        differing = await manifests.differences(self._blobs, manifest, await self.baseline())
        strays = await self._strays(manifest, [c for c in differing if c.before is None])
        now = await self.changes(also=[c.path for c in differing if c.after is None])
        known = {change.path for change in differing}
        changes = [
            *(change for change in differing if change.path not in strays),
            *(change for change in now.adopted if change.path in known),
            *now.changes,
        ]
        adopted = [*strays.values(), *(c for c in now.adopted if c.path not in known)]
        return ScanResult(tuple(net(changes)), now.blobs, now.ignored, tuple(net(adopted)))

    async def unrecorded(self) -> list[str]:
        return sorted(map(encode_path, (await self._idle()).unrecorded))

    async def close(self) -> None:
        self._closed = True
        await asyncio.wait([self._task])
        self._fail(RecordingError("The recorder is closed."))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(self._guarded(work))
        task.add_done_callback(lambda _: work.close())
        return task

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except RecordingError as error:
            self._fail(error)
        except OSError as error:
            self._fail(
                RecordingError(
                    f"Changes to files were not recorded: {error.strerror} ({error.filename}). "
                    f"Check that {self._place} is there and can be read."
                )
            )
        except Exception as error:  # whatever it was, the index can no longer be trusted
            cause = error if isinstance(error, RedeaError) else repr(error)
            self._fail(RecordingError(f"Changes to files were not recorded. {cause}"))

    def _fail(self, error: RecordingError) -> None:
        if self._scanner:
            self._scanner.watcher.close()
        self._scanner, self._failure = None, error.with_traceback(None)

    async def _idle(self) -> Scanner:
        while not self._task.done():
            await asyncio.wait([self._task])
        if self._failure or not self._scanner or self._task.cancelled():
            self._told = True
            raise self._failure or RecordingError("Recording was cancelled.")
        return self._scanner

    def _below(self, path: str) -> str | None:
        """The system's spelling of a path from the root, if it is one that may be recorded."""
        if os.path.isabs(path):
            tops = [top.rstrip("/") + "/" for top in (self._root, self._place)]
            path = os.path.normpath(path)
            path = next((path.removeprefix(top) for top in tops if path.startswith(top)), "")
        with contextlib.suppress(BadRecord, UnicodeError):
            return checked_path(encode_path(path))
        return None

    async def _take_baseline(self) -> None:
        if not self._settings[ENABLED]:
            raise Unrecordable(f"Changes to files are not recorded: `{ENABLED.key}` is false.")
        hidden = {os.path.realpath(path) for path in (*self._private, str(self._cache.parent))}
        if self._place in hidden:
            raise Unrecordable("The workspace is redea's own folder. Set REDEA_HOME elsewhere.")
        private = {below for path in hidden if (below := self._below(path))}
        watcher, outer = open_watcher(self._root), ignore.around(self._place)
        self._scanner = scanner = Scanner(self._root, watcher, self._settings, private, outer)
        hints = await asyncio.to_thread(Index.load, self._cache, scanner.limit)
        await self._drive(scanner, scanner.survey(hints))
        del hints
        await self._distrust_lost(scanner)
        stale = bool(scanner.unread)
        await self._drive(scanner, scanner.read_unread())
        builder = manifests.Builder(scanner.contents)
        shelves = Shelves(self._cache.with_name("shelves"))
        await run_in_thread(shelves.load)
        await shelves.forget_lost(self._blobs)
        await self._drive(scanner, shelves.build(scanner.index, builder, scanner.keep))
        self._manifest = builder.finish()
        await self._store(scanner)
        if stale:
            await asyncio.to_thread(scanner.index.save, self._cache, scanner.limit)
        await run_in_thread(shelves.save)
        scanner.found = Findings()

    async def _distrust_lost(self, scanner: Scanner) -> None:
        """The cache says what a file holds, but only the store knows whether it has those bytes."""
        lost: set[str] = set()
        # The store looks neighbours up faster than digests that are spread all over its index.
        groups = [bytearray() for _ in range(_GROUPS)]
        await self._drive(scanner, _group_claims(scanner.index, groups))
        for group in groups:
            for start in range(0, len(group), 32 * _BATCH_BLOBS):
                if not self._closed:
                    batch = group[start : start + 32 * _BATCH_BLOBS].hex(" ", 32).split()
                    lost |= await self._blobs.missing(batch)
                    await asyncio.sleep(0)
        if lost:
            await self._drive(scanner, scanner.distrust(lost))

    async def _look(self, scanner: Scanner, touched: set[str] | None, pins: list[str]) -> None:
        await self._drive(scanner, scanner.update(touched))
        await self._drive(scanner, scanner.pin(pins))
        adopted = scanner.found and scanner.found.adopt_moved()
        if adopted or scanner.held > _WITH_EVENT:
            await self._store(scanner)

    async def _drive(self, scanner: Scanner, steps: Steps) -> None:
        with contextlib.closing(cast(Generator[None, None, None], steps)):
            done = _advance(scanner, steps, _INLINE)
            while not done:
                if self._closed:
                    raise RecordingError("The recorder is closed.")
                if _is_full(scanner):
                    await self._store(scanner)
                done = await run_in_thread(_advance, scanner, steps, _SLICE)

    async def _store(self, scanner: Scanner) -> None:
        await manifests.put_missing(self._blobs, scanner.contents)
        scanner.contents.clear()
        scanner.held = 0

    async def _strays(self, manifest: str, created: list[Change]) -> dict[str, Change]:
        """Those that the earlier tree's ignore files kept out of it."""
        outer = (await self._idle()).outer
        rules: dict[str, ignore.Rules] = {}
        strays = {}
        for change in created:
            path = checked_path(change.path)
            for folder in ["", *reversed([*parents(path)])]:
                if folder not in rules:
                    above = rules[split(folder)[0]] if folder else outer
                    rules[folder] = await self._rules_then(manifest, folder, above)
            if rules[split(path)[0]].ignores(path, is_folder(change.after)):
                strays[change.path] = change
        return strays

    async def _rules_then(self, manifest: str, folder: str, outer: ignore.Rules) -> ignore.Rules:
        if folder and outer.ignores(folder, True):
            return ignore.EVERYTHING
        version = await manifests.lookup(
            self._blobs, manifest, encode_path(join(folder, ignore.NAME))
        )
        text = await self._blobs.blob(version.digest) if version else b""
        with contextlib.suppress(OSError), opened_folder(self._root, folder) as descriptor:
            return ignore.entering(outer, folder, descriptor, text or b"")
        return outer.adding(folder, text or b"")


def _is_full(scanner: Scanner) -> bool:
    return scanner.held >= _BATCH_BYTES or len(scanner.contents) >= _BATCH_BLOBS


def _advance(scanner: Scanner, steps: Steps, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    return not any(time.monotonic() > deadline or _is_full(scanner) for _ in steps)


def _group_claims(index: Index, groups: list[bytearray]) -> Steps:
    for folder in index:
        for digest in filter(None, map(claim_in, index.get(folder).values())):
            groups[digest[0] * _GROUPS >> 8] += digest
        yield


def _collect(scanner: Scanner) -> ScanResult:
    if not scanner.found or (scanner.found.is_empty() and not scanner.contents):
        return _NOTHING
    noticed = scanner.found.noticed(scanner.contents)
    scanner.found, scanner.contents, scanner.held = Findings(), {}, 0
    return noticed
