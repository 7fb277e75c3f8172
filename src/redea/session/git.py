"""Git's own data as the log records it: named entries, in each folder that git keeps.

An entry is named after the file that git would keep it in, such as `HEAD`, `refs/heads/main` or
`index`, even if the ref is in fact packed or in a reftable. A linked work tree's folder counts as a
git folder of its own. So does the folder of a `.git` file, whose only entry that file is.
"""

import enum
import functools
import posixpath
import re

from msgspec import Struct

from redea.session.fields import DataBlob, Grant, Plain

REPOSITORY = ""  # the entry that exists while git recognises the folder; its id is the format
POINTER = ".git"
STASH = "refs/stash"
SYMBOLIC = "ref: "


class Kind(enum.Enum):
    """The kinds of entry, each with a pattern for its names, in the order of writing them."""

    REPOSITORY = r""
    SETUP = r"config(\.worktree)?|commondir|\.git|hooks/.+(?<!\.sample)"  # decides what git runs
    FILE = (
        r"description|gitdir|locked|shallow|sharedindex\.\w+|objects/info/alternates"
        r"|info/(exclude|attributes|sparse-checkout)"
    )
    REFLOG = r"logs/(HEAD|refs/heads/.+)"
    OPERATION = (  # of a merge, rebase or the like that is in progress
        r"MERGE_(HEAD|MSG|MODE|RR)|SQUASH_MSG|BISECT_(?!HEAD|EXPECTED)[A-Z_]+"
        r"|(rebase-merge|rebase-apply|sequencer)/.+"
    )
    STASH = STASH
    INDEX = "index"
    REF = r"refs/.+(?<!\.lock)|AUTO_MERGE|MERGE_AUTOSTASH|BISECT_\w+|(?!FETCH)([A-Z_]+_)?HEAD"


class GitValue(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One entry at one time. Two values count as the same if their ids are."""

    id: Plain[str]  # of a ref, what it points at
    blob: DataBlob[str] = ""  # its bytes in the store
    held: Grant[str] = ""  # or the name of its held file, since a config may hold a password


class GitChange(Struct, frozen=True, array_like=True):
    folder: Plain[str]  # from the workspace, and spelled as the path of a `Change`
    name: Plain[str]
    before: GitValue | None
    after: GitValue | None

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.folder, self.name)))

    @property
    def kind(self) -> Kind | None:
        return kind_of(self.name)

    @property
    def is_of_top_refs(self) -> bool:
        """Whether it changes HEAD, a ref or the stash of the repository at the workspace's top."""
        return self.folder == POINTER and self.kind in (Kind.REF, Kind.STASH)


Entries = dict[str, GitValue]  # by name
GitState = dict[str, Entries]  # by folder


def kind_of(name: str) -> Kind | None:
    """Return the kind of entry that a name is, or None if it is not recorded."""
    found = None if re.search(r"/(\.|/|$)", name) else _names().fullmatch(name)
    return Kind[found.lastgroup] if found and found.lastgroup else None


@functools.cache
def _names() -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{kind.name}>{kind.value})" for kind in Kind))


def id_of(value: GitValue | None) -> str:
    return value.id if value else ""


def common_folder(folder: str) -> str:
    """Return the git folder that has this one's objects and branches."""
    above, name = posixpath.split(folder)
    return posixpath.dirname(above) if above.endswith("/worktrees") and name != ".git" else folder


def differences(folder: str, old: Entries, new: Entries) -> list[GitChange]:
    names = sorted(name for name in {*old, *new} if id_of(old.get(name)) != id_of(new.get(name)))
    return [GitChange(folder, name, old.get(name), new.get(name)) for name in names]


def commit_of(state: GitState, folder: str, name: str) -> str:
    """Return the object that a ref leads to, or "" if it leads to none."""
    for _ in range(5):
        value = state.get(folder, {}).get(name) or state.get(common_folder(folder), {}).get(name)
        if not id_of(value).startswith(SYMBOLIC):
            return id_of(value).partition(" ")[0]
        name, folder = id_of(value).removeprefix(SYMBOLIC), common_folder(folder)
    return ""
