"""The settings of runs, subagents, workers and the store, which no lower package declares."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from redea.settings.declare import Setting, lower, subset
from redea.tools.catalog import NAMES


def _check_tools(names: tuple[str, ...] | None) -> None:
    for name in set(names or ()) - set(NAMES):
        raise ValueError(f"there is no tool `{name}`. They are: {', '.join(NAMES)}")


def _check_environments(tables: tuple[dict[str, Any], ...]) -> None:
    if not all(isinstance(table.get("repo"), str) for table in tables):
        raise ValueError('give each table a `repo`, such as "https://github.com/acme/*"')


GRACE: Setting[float] = Setting(
    "run.grace",
    Annotated[float, Meta(ge=0, le=1e9)],
    10.0,
    "Seconds that the running step gets to finish after SIGTERM.",
)
ATTENDED: Setting[bool] = Setting(
    "run.attended",
    bool,
    False,
    "Someone will answer with `redea approve`: wait for them instead of exiting, "
    "and ask about unlisted hosts instead of refusing them.",
    recorded=False,
)
STANDALONE: Setting[bool] = Setting(
    "run.standalone",
    bool,
    False,
    "Use none of your own or the project's settings files, MCP servers, extensions and commands. "
    "The library's coding_tools=False sets this.",
)
FOREIGN_FILES: Setting[bool] = Setting(
    "project.foreign_files",
    bool,
    True,
    "Whether Claude Code's and Codex's files are read, your own and the project's.",
)
ENGINE: Setting[str | None] = Setting(
    "fleet.engine",
    Annotated[str, Meta(pattern=r"\A([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}\Z")],
    None,
    "Where workers find Temporal, as HOST:PORT. By default TEMPORAL_ADDRESS, or 127.0.0.1:7233.",
    recorded=False,
)
FLEET_FOLDER: Setting[str | None] = Setting(
    "fleet.folder",
    Annotated[str, Meta(pattern=r"\A/[^\x00-\x1f]+\Z")],
    None,
    "The absolute path where a worker keeps its workspaces. By default /var/tmp/redea-UID.",
    recorded=False,
)
FLEET_REPOS: Setting[tuple[str, ...]] = Setting(
    "fleet.repos",
    tuple[str, ...],
    ("*",),
    'The repositories that a worker may fetch, as patterns such as "https://github.com/acme/*".',
    recorded=False,
)
FLEET_ENVIRONMENTS: Setting[tuple[dict[str, Any], ...]] = Setting(
    "fleet.environments",
    tuple[dict[str, Any], ...],
    (),
    "Tables of settings that a worker adds to its own for the repositories that match their "
    "`repo`, such as hosts, variables and `setup.command`.",
    check=_check_environments,
    recorded=False,
)
FLEET_FREE_MB: Setting[int] = Setting(
    "fleet.min_free_mb",
    Annotated[int, Meta(ge=0)],
    200,
    "With less room than this in `fleet.folder`, a worker hands its tasks back and takes none.",
    recorded=False,
)
FLEET_PATIENCE: Setting[float] = Setting(
    "fleet.patience",
    Annotated[float, Meta(ge=0, le=1e9)],
    600.0,
    "Seconds after which a task fails if every worker still hands it back.",
    recorded=False,
)
FLEET_WORKFLOWS: Setting[tuple[str, ...]] = Setting(
    "fleet.workflows",
    tuple[str, ...],
    (),
    "Python files whose workflows a worker offers. They run outside the sandbox.",
    recorded=False,
)
QUOTA: Setting[str | None] = Setting(
    "storage.quota",
    Annotated[str, Meta(pattern=r"(?i)\A\d{1,15}(\.\d+)? ?([kmgt]i?)?b?\Z")],
    None,
    'The size that `redea gc` brings the store down to, such as "5GB". By default, any.',
    recorded=False,
)
# These configure a worker or a command, so a session refuses a change to them.
PROCESS_SETTINGS = (
    *(ENGINE, FLEET_FOLDER, FLEET_REPOS, FLEET_ENVIRONMENTS, FLEET_FREE_MB, FLEET_PATIENCE),
    *(FLEET_WORKFLOWS, QUOTA),
)

BATCH_COST: Setting[float | None] = Setting(
    "batch.cost",
    Annotated[float, Meta(gt=0, le=1e9)],
    None,
    "For a task in a batch: stop once the batch has cost this many US dollars in all.",
    guard=lower,
    inherited=False,
)
BATCH_CONCURRENCY: Setting[int | None] = Setting(
    "batch.concurrency",
    Annotated[int, Meta(ge=1)],
    None,
    "For a task in a batch: start only while fewer than this many of its tasks are under way.",
    guard=lower,
    inherited=False,
)
SETUP: Setting[str | None] = Setting(
    "setup.command",
    str,
    None,
    "Runs in the sandbox before the first step of a task or an isolated session, and after its "
    "files are rebuilt. In your own folder it runs only if you give it with --set.",
    inherited=False,
)

BUILTIN_TOOLS: Setting[tuple[str, ...] | None] = Setting(
    "tools.builtin",
    tuple[str, ...],
    None,
    "The built-in tools to offer. By default all; with none, there is no sandbox or recording.",
    check=_check_tools,
    guard=lambda current, wanted: current is None or subset(current, wanted),
)
ROLE: Setting[str | None] = Setting(
    "prompt.role",
    str,
    None,
    "Text that replaces the opening of the system prompt, which says what the agent is.",
    inherited=False,
)
APPENDED: Setting[str] = Setting("prompt.append", str, "", "Text for the system prompt's end.")
UNAPPROVED: Setting[Literal["wait", "deny"]] = Setting(
    "run.unapproved",
    Literal["wait", "deny"],
    "wait",
    "Whether a call that needs approval waits for it, or is denied so that the run goes on.",
    recorded=False,
)
ISOLATE: Setting[bool] = Setting(
    "isolate",
    bool,
    False,
    "A new session works in its own copy of the files, until `redea merge` brings its work in.",
    flag="--isolate",
    guard=lambda current, wanted: wanted or not current,
    recorded=False,
    inherited=False,
)
ATTEMPT_MODELS: Setting[tuple[str, ...]] = Setting(
    "attempts.models",
    tuple[str, ...],
    (),
    "With --attempts, the models that the attempts take in turn. By default the session's own.",
    flag="--attempt-model",
    metavar="PROVIDER/MODEL",
    inherited=False,
)
SUBAGENT: Setting[dict[str, Any]] = Setting(
    "subagent",
    dict[str, Any],
    {},
    "Settings for every subagent, on top of its parent's. None can widen its authority.",
)
AGENTS: Setting[dict[str, dict[str, Any]]] = Setting(
    "agents",
    dict[str, dict[str, Any]],
    {},
    "Named subagents: a `description`, and settings on top of those of `subagent`.",
)
TASK_DEPTH: Setting[int] = Setting(
    "task.depth",
    Annotated[int, Meta(ge=0, le=8)],
    2,
    "How many levels of subagents there may be below this session.",
    guard=lower,
)
TASK_PARALLEL: Setting[int] = Setting(
    "task.parallel",
    Annotated[int, Meta(ge=1)],
    4,
    "How many subagents of one session work at once. Others wait their turn.",
    guard=lower,
)
TASK_TOTAL: Setting[int] = Setting(
    "task.total",
    Annotated[int, Meta(ge=0)],
    100,
    "How many subagents one session may start in all.",
    guard=lower,
)
