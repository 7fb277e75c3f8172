"""Checks what a program passes to the library, and gives it the form that the service takes."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from redea.errors import UsageError
from redea.extensions.flow import Workflow
from redea.inference.auth.key import Key
from redea.service.client import envelope
from redea.session.changes import digest_of
from redea.session.commands import Prompt
from redea.session.messages import Said, valid

StrPath = str | os.PathLike[str]
Task = str | Workflow | Callable[[], Workflow]
History = Sequence[Mapping[str, Any]]  # each message has a "role" and a "content"


def as_prompt(text: str, *, queue: bool = False, id: str | None = None) -> Prompt:
    if not isinstance(text, str) or not text.strip():
        raise UsageError("A prompt is a string that says what to do.")
    if id is not None and not (isinstance(id, str) and id):
        raise UsageError(f"`id` is a string that names the message, not {id!r:.60}.")
    # As a digest, any id fits the store, and none can be that of another command.
    sender = envelope()
    if id:
        sender["id"] = digest_of(valid(id).encode())[:32]
    return Prompt(valid(text), queue=queue, **sender)


def as_history(history: History) -> list[Said]:
    """Check the messages, and join those of one role that follow each other."""
    history = list(history or ())
    for message in history:
        role = message.get("role") if isinstance(message, Mapping) else None
        if role in ("system", "developer"):
            raise UsageError(f"`history` takes no {role} message. Pass its text as `role=`.")
        is_text = role in ("user", "assistant") and isinstance(message.get("content"), str)
        if not is_text or message.get("tool_calls") or not message["content"].strip():
            raise UsageError(
                'Each message of `history` is {"role": "user" or "assistant", "content": "some '
                f'text"}}, with no tool calls. This is not: {message!r:.200}'
            )
    return [
        Said(role, valid("\n\n".join(message["content"] for message in messages)))
        for role, messages in itertools.groupby(history, lambda message: message["role"])
    ]


def as_key(value: str, model: str | None) -> Key:
    if not model:  # the default depends on the environment, and may be another provider's
        raise UsageError("`api_key` needs `model`, which says whose key it is.")
    value = value.strip() if isinstance(value, str) else ""
    if not (value and value.isascii() and value.isprintable()):
        raise UsageError("`api_key` must be a string that holds the key alone. Copy it again.")
    return Key(value, "api_key", "Check the key that is passed as `api_key`.")
