"""What tools can ask of a sandbox. Paths are absolute, as seen from inside it."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from redea.errors import RedeaError
from redea.settings.declare import Settings


class SandboxError(RedeaError):
    """The sandbox cannot start, or its stub died, hung or broke the protocol.

    What was asked of it may or may not have happened. The next request starts a new stub.
    """


class FileError(RedeaError):
    """A file operation failed and changed nothing."""


class AccessDenied(FileError):
    """The sandbox forbids the path or host. The message says how to grant it."""


class FileChanged(FileError):
    """The file was not the version that the writer expected."""


class Capabilities(Struct, frozen=True):
    """What a backend can do. The rest of the package asks this, and never which backend it is."""

    confined: bool = True  # commands are kept from the user's files and network
    remote: bool = False  # they run on another system, whose files the host cannot see
    enforces_zones: bool = False  # the kernel holds them to the layout, path by path
    # The sandbox has its own mounts: a private /tmp and home, and read-only protected files.
    can_mount: bool = False
    kills_orphans: bool = False  # the kernel ends every command when the stub dies
    shares_loopback: bool = False  # commands' servers listen on the user's own localhost


class Probe(Struct, frozen=True):
    """The environment as seen from inside."""

    system: str
    shell: str
    workspace: str
    programs: tuple[str, ...]  # the well-known ones that are on the path
    confinement: str  # the backend's name, to show to people
    confined: bool  # False if commands run with all of the user's rights
    can_mount: bool  # a subagent's copy can be mounted at the workspace's path
    outputs: str = ""  # the folder into which `Sandbox.save_output` writes
    caveat: str = ""  # what is weaker here than in the full sandbox, and how to get that
    ask_first: str = ""  # if the sandbox is too weak for commands to run unasked, the reason
    tracked_hidden: tuple[str, ...] = ()  # the hidden files that git tracks, from the workspace


class PathInfo(Struct, frozen=True):
    """What is at a path."""

    path: str  # with links resolved
    kind: Literal["file", "folder", "missing", "other"]
    size: int = 0
    digest: str | None = None  # SHA-256 of a whole file, in hex
    data: bytes | None = None  # None for a file over the limit that was asked for
    names: tuple[str, ...] = ()  # a folder's, sorted and capped; subfolders end with a slash


class Fingerprint(Struct, frozen=True):
    """The version of what is at a path. The matches of a pattern count as a folder."""

    path: str  # with links resolved
    kind: Literal["file", "folder", "missing", "other", "unreadable"]
    digest: str | None = None  # SHA-256 of a file's bytes, or of a folder's whole tree
    files: dict[str, str] = {}  # the versions of a folder's first files, by relative path
    whole: bool = True  # False if the tree has more entries than `digest` covers


class SearchQuery(Struct, frozen=True):
    """A search below a folder, or in one file."""

    path: str
    pattern: str = ""  # a regular expression; empty to list file names
    glob: str = ""
    limit: int = 200
    context: int = 0  # lines before and after each match
    ignore_case: bool = False  # in the pattern, or without one in the glob
    files_only: bool = False
    multiline: bool = False  # a match may span lines, and `.` matches a line break
    survey: bool = False  # list the first files, and report in `skipped` what a search leaves out


class SearchHit(Struct, frozen=True):
    """A line that matches or is near one that does, or else a file."""

    path: str
    line: int = 0
    text: str = ""  # of a very long line, only a wide margin on both sides of the match
    column: int | None = None  # where in `text` the match begins; None for a line of context
    others: int = 0  # how many more matches the line has, up to 99
    guessed: bool = False  # the file is not UTF-8, so `text` may be garbled


SkipReason = Literal["ignored", "binary", "large", "hidden", "unreadable", "link", "encoding"]


class SearchResult(Struct, frozen=True):
    """The first hits of a search, and whether there are more."""

    hits: tuple[SearchHit, ...]  # ordered by path, then line
    more: bool
    skipped: tuple[tuple[SkipReason, str], ...] = ()  # a folder's path ends with a slash


class Command(Struct, frozen=True):
    """A shell script to run."""

    script: str
    cwd: str  # if this is gone, `spawn` raises FileError and nothing runs
    env: Mapping[str, str] = {}
    deadline: float | None = None  # seconds, for the whole tree
    input: Literal["closed", "pipe", "terminal"] = "closed"
    stderr: bool = True  # merged into the output, or else dropped
    variables: Mapping[str, str | None] = {}  # exported by earlier commands, as in `Exit`
    spares_survivors: bool = False  # the deadline no longer applies once the shell has exited


class Exit(Struct, frozen=True):
    """How a command ended."""

    status: int  # as a shell reports it: 128 plus the number of a fatal signal
    cwd: str | None = None  # where the shell ended
    ended_by: Literal["deadline", "memory", "processes", "kill"] | None = None
    survivors: bool = False  # the shell left processes running
    notes: tuple[str, ...] = ()  # for the model and the user, such as a restored protected file
    # If the shell changed its exported variables: all that now differ from the sandbox's own.
    variables: dict[str, str | None] | None = None
    dropped_variables: tuple[str, ...] = ()  # left out of those, being too large or not UTF-8


class Process(Protocol):
    """A shell and all that it starts, detached or not."""

    async def exited(self) -> Exit:
        """Wait for the shell. All that it printed has reached the sink by then."""

    async def gone(self) -> Exit:
        """Wait until the shell and every process that it started have ended."""

    async def write(self, data: bytes, *, close: bool = False) -> None: ...

    async def signal(self, name: str) -> None:
        """Send a signal, such as SIGINT, to every process of the tree."""

    async def kill(self) -> None:
        """End the whole tree, and return once it is gone."""


Sink = Callable[[bytes], Awaitable[None]]
"""Takes a command's output. While it is awaited, the command is held back."""


class NetworkDecision(Struct, frozen=True):
    """The proxy's decision on one connection."""

    host: str
    port: int
    allowed: bool
    reason: str  # for a refusal, with the way to grant it


class NetworkGate(Protocol):
    """How the proxy asks the session about a connection, and has its decisions recorded."""

    is_repeated: bool  # the session is one of several attempts, so a listed host is a question too

    async def ask(self, host: str, port: int) -> bool:
        """Return whether commands may reach a host that `network.allow` does not list."""

    async def record(self, decision: NetworkDecision) -> None:
        """Record a decision, before any byte leaves. If this raises, the connection is refused."""


class NoNetwork:
    """The gate of a sandbox that belongs to no run, so that nobody can be asked."""

    is_repeated = False

    async def ask(self, host: str, port: int) -> bool:
        return False

    async def record(self, decision: NetworkDecision) -> None:
        pass


class RefUpdate(NamedTuple):
    """What a push asks of one ref. An id of zeros is no commit."""

    old: str
    new: str
    ref: str

    @property
    def deletes(self) -> bool:
        return not self.new.strip("0")


class Grant(Struct, frozen=True):
    """Values to add to a setting, so that commands get something that one of them lacked."""

    key: str  # of the setting, or "" if none can give it here
    values: tuple[str, ...]
    cause: str  # a sentence on what is lacking
    exposes: str  # a sentence on what the grant gives away
    needs_restart: bool = True


class UserAccess(Protocol):
    """How the sandbox asks the session for access to the user's ports, variables and git login."""

    published_ports: set[int]  # by `Sandbox.publish`, and kept for the session's next sandbox

    async def offer(self, grant: Grant) -> bool:
        """Ask for a grant, if someone is there to give it. It holds from the next step on."""

    def other_hosts(self) -> list[str]:
        """Return the names that may be allowed although they are not listed, or "*" for any."""

    @property
    def uses_git_login(self) -> bool: ...

    def on_listening(self, port: int, published_at: int | None) -> None:
        """Report that a command listens on a port. `published_at` is where the user reaches it."""

    def has_approved_push_to(self, url: str) -> bool:
        """Return whether the user has approved pushing to this address, now or for good."""

    async def refusal_to_push(self, url: str, remote: str, updates: Sequence[RefUpdate]) -> str:
        """Return why a push may not be made, or "" if it may. `remote` is its name, if known."""


class FileState(Struct, frozen=True):
    """What is at one path."""

    mode: int  # with the bits for its type
    content: bytes  # a file's bytes or a link's target


class HeldChange(Struct, frozen=True):
    """A change to an auto-run file, such as a git hook, that waits for the user's approval."""

    id: str  # for `Sandbox.release`
    path: str
    diff: str
    in_git: tuple[str, ...] = ()  # where git has the new version, such as "the branch main"
    is_staged: bool = False  # the index is among those places


class ProposedChange(Struct, frozen=True):
    """A change to an auto-run file that is not made yet."""

    old: FileState | None
    new: FileState
    source: str = ""  # the file that is moved there, if any


class ChangeGate(Protocol):
    """How the sandbox asks the session about changes to auto-run files."""

    def allows_change(self, path: str, folder: str) -> bool:
        """Return whether a rule allows this file in particular, and not all files in `folder`."""

    def waiting(self) -> list[str]:
        """Return the ids of the changes about which a question is open."""

    def ask_about(self, changes: Sequence[HeldChange]) -> None:
        """Ask about exactly these changes, withdrawing other open questions. Does not wait."""


Preserve = Callable[[Sequence[str]], Awaitable[None]]
"""Takes the paths of large files that a command is about to change. The command waits for it."""


class Sandbox(Protocol):
    """Runs commands and file operations. Methods raise FileError or SandboxError."""

    async def probe(self) -> Probe:
        """Wait for the sandbox to start, and describe it."""

    async def look(self, path: str, *, limit: int = 0) -> PathInfo:
        """Resolve and describe a path. A file's bytes come along if they are within `limit`."""

    async def fingerprints(self, paths: Sequence[str], *, trees: bool) -> list[Fingerprint]:
        """Return the version of each path, whose last name may have the wildcard `*`.

        Without `trees`, what is in a folder does not count.
        """

    async def untouched(self, paths: Sequence[str]) -> set[str]:
        """Return those resolved paths that no command has written since this was last asked.

        It is empty where the sandbox cannot tell. A change of mode does not count as writing.
        """

    async def resolve(self, path: str) -> str:
        """Return a path with its links resolved, without reading anything."""

    async def lines(self, path: str, first: int, limit: int) -> bytes:
        """Return up to `limit` bytes from the start of line `first` (from 1), of any file."""

    async def write(self, path: str, data: bytes, *, expect: str | None) -> None:
        """Replace or create a file, atomically and synced, if its digest is `expect`.

        None expects no file. Missing folders are made. Mode, owner and links survive.
        """

    async def remove(self, path: str, *, expect: str) -> None: ...

    async def save_output(self, name: str, data: bytes) -> None:
        """Make a read-only file in `Probe.outputs`, which lasts as long as the sandbox."""

    async def search(self, query: SearchQuery) -> SearchResult: ...

    async def spawn(self, command: Command, sink: Sink, *, intended: Sequence[str] = ()) -> Process:
        """Start a command. Its changes at and below the `intended` paths are the user's own."""

    async def adopt(self, settings: Settings) -> bool:
        """Put changed settings into effect while commands run, or return False if it cannot."""

    async def admit(self, host: str, port: int) -> Sequence[object]:
        """Judge and record a connection as a command's. Returns the addresses that it may use."""

    async def publish(self, port: int) -> None:
        """Open a port on which a command listens on the user's loopback."""

    async def explain(self, output: str, command: Command | None = None) -> str | None:
        """Return what the sandbox denied, going by a command's errors, and the remedy.

        With the `command`, that covers what else it lacked, and the user may be asked for it.
        """

    async def refusal_to_write(self, path: str) -> str | None:
        """Return why a resolved path in the workspace is hidden or protected, if it is."""

    async def needs_approval(
        self, path: str, *, is_link: bool = False, content: bytes | None = None
    ) -> bool:
        """Return whether a resolved path is an auto-run file that no rule lets the agent change.

        Commands' changes to those are held back. Whoever calls `write` must have asked first.
        With the new `content`, it is False if that would run nothing new.
        """

    async def hold(
        self, changes: Mapping[str, ProposedChange]
    ) -> tuple[Collection[str], list[str]]:
        """Hold those of these changes that need approval. Returns their paths, and notes."""

    async def describe_held(self, changes: Sequence[str]) -> list[HeldChange]:
        """Describe held changes, by their ids, as they stand now."""

    def release(self, changes: Sequence[str]) -> list[tuple[bool, str]]:
        """Make held changes, by their ids. Returns whether each was made, and a sentence on it."""

    async def close(self) -> None: ...


class SandboxOptions(Struct, frozen=True):
    """What one sandbox is made from."""

    settings: Settings
    workspace: str
    read_only: bool
    private: Sequence[str]  # redea's own folders, to hide wherever they are
    cache: str  # holds the workspace's package caches and its held changes
    environ: Mapping[str, str]
    gate: NetworkGate = NoNetwork()
    namespace: int | None = None  # a process whose mounts show a copy at the workspace's path
    tmp: str | None = None  # keeps the temporary files, so that a later sandbox finds them
    original: str | None = None  # the real folder, if the workspace is a copy of it
    shared: bool = True  # the user works in the workspace too, which is no copy or task's checkout
    changes: ChangeGate | None = None
    preserve: Preserve | None = None
    user: UserAccess | None = None
    shared_cache: str = ""  # if set, holds the package caches, which other workspaces use too

    @property
    def package_cache(self) -> str:
        """The only part of the cache that commands can see and change."""
        return f"{self.shared_cache or self.cache}/box"

    def __repr__(self) -> str:
        return f"SandboxOptions({self.workspace})"  # the environment holds keys
