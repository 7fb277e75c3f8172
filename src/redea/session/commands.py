"""What clients can ask of a session. A command waits in the inbox until the owner takes it."""

from typing import Literal

from msgspec import Struct

from redea.session.events import Scope
from redea.session.fields import Id, Plain
from redea.session.messages import Image, Json

SubagentAction = Literal["steer", "stop", "resume"]


class _Base(Struct, frozen=True, kw_only=True, tag_field="kind"):
    id: Id[str]  # a second command with the same id does nothing
    actor: Plain[str]


class Prompt(_Base, frozen=True, tag="prompt"):
    text: str
    images: tuple[Image, ...] = ()
    queue: bool = False  # wait for the run to be done, and not just for its next step


class Interrupt(_Base, frozen=True, tag="interrupt"):
    limit: str = ""  # if it is sent because the task's batch is at its limit, what to say of that


class Approve(_Base, frozen=True, tag="approve"):
    request: int
    scope: Scope = "once"
    answer: str = ""  # to the model's question


class Deny(_Base, frozen=True, tag="deny"):
    request: int
    reason: str = ""


class Settle(_Base, frozen=True, tag="settle"):
    """Says whether a call with an unknown outcome took effect."""

    started: int
    happened: bool
    note: str = ""


class Compact(_Base, frozen=True, tag="compact"):
    focus: str = ""
    undo: bool = False
    compaction: int = 0  # the `seq` of the one to undo, with all later ones; by default the latest


class Set(_Base, frozen=True, tag="set"):
    values: Json  # settings by key


class Resume(Set, frozen=True, tag="resume"):
    """Asks for a run, with these settings. A run that is under way only takes the settings."""

    if_waiting: bool = False  # it counts only if the last run ended as waiting


class Shell(_Base, frozen=True, tag="shell"):
    """A person's own command. It runs in the sandbox or `outside`. The model sees its output."""

    command: str
    outside: bool = False


class Slash(_Base, frozen=True, tag="slash"):
    """A slash command of an extension or a Markdown file."""

    name: str
    argument: str = ""


class Withdraw(_Base, frozen=True, tag="withdraw"):
    """Takes back a prompt that still waits. A `message_withdrawn` event says that it did."""

    message: Id[str]


class Background(_Base, frozen=True, tag="background"):
    """Lets the running command go on as a job, for which the run does not wait."""


class ControlJob(_Base, frozen=True, tag="job"):
    job: int
    action: Literal["write", "stop"]
    input: str = ""  # writing nothing closes the job's input


class ControlSubagent(_Base, frozen=True, tag="subagent"):
    """Sent to the parent. A subagent that was stopped can be resumed, with its files."""

    subagent: str  # its id, such as s1, or its session
    action: SubagentAction
    text: str = ""


class Revoke(_Base, frozen=True, tag="revoke"):
    """Takes back a rule that an approval allowed, for the session or for good."""

    rule: str


class Rename(_Base, frozen=True, tag="rename"):
    name: str


WorkControl = Background | ControlJob | ControlSubagent
Decision = Approve | Deny | Settle
UserCommand = Compact | Shell | Slash  # work that a person asks for directly, between steps
Command = (
    Prompt
    | Interrupt
    | Decision
    | Set
    | Resume
    | UserCommand
    | WorkControl
    | Withdraw
    | Revoke
    | Rename
)
