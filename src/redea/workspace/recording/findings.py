"""Collects what the scanner finds, and tells created files from adopted ones (see `scanner`)."""

from collections.abc import Mapping

from redea.session.changes import Change, Version
from redea.workspace.contract import ScanResult, net, topmost
from redea.workspace.paths import way_to
from redea.workspace.recording.index import IndexEntry


class Findings:
    """What the scans since the last report have found."""

    def __init__(self) -> None:
        self.left_out: set[str] = set()
        self.changes: list[Change] = []
        self._adopted: list[Change] = []
        self._created: dict[int, str] = {}  # new paths, by identity
        self._moved_away: set[int] = set()  # the identities of left-out things that are gone

    def note_present(
        self,
        path: str,
        old: IndexEntry | None,
        after: Version | None,
        identity: int,
        adopting: bool,
    ) -> None:
        """Note a recorded path, as changed, adopted or created."""
        if old and old.version:
            if old.version != after:
                self.changes.append(Change(path, old.version, after))
            elif after and after.ignored != old.version.ignored:
                self._adopted.append(Change(path, None, after))
        elif old or adopting:
            self._adopted.append(Change(path, None, after))
            if old and old.stamp != identity:
                self.left_out.add(path)
        else:
            self.changes.append(Change(path, None, after))
            self._created[identity] = path

    def note_gone(self, path: str, old: IndexEntry) -> None:
        if old.version:
            self.changes.append(Change(path, old.version, None))
        else:
            self.left_out.add(path)
            self._moved_away.add(old.stamp)

    def adopt_moved(self) -> bool:
        """Turn the renames of what was left out into adoptions. Returns whether there are any.

        Otherwise, undoing `mv node_modules old` would delete the new name and leave neither folder.
        """
        moved = {self._created[identity] for identity in self._moved_away & self._created.keys()}
        if moved:
            changes, self.changes = self.changes, []
            for change in changes:
                existed = not change.before and not moved.isdisjoint(way_to(change.path))
                (self._adopted if existed else self.changes).append(change)
        self._created, self._moved_away = {}, set()
        return bool(self._adopted)

    def is_empty(self) -> bool:
        return not (self.changes or self._adopted or self.left_out)

    def result(self, contents: Mapping[str, bytes]) -> ScanResult:
        changes = net(self.changes)
        needed = {change.after.digest for change in changes if change.after}
        blobs = {digest: data for digest, data in contents.items() if digest in needed}
        return ScanResult(
            tuple(changes), blobs, tuple(topmost(self.left_out)), tuple(net(self._adopted))
        )
