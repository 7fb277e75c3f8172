"""Tracks the messages that wait for the model, so that the user can see them and take one back."""

from redea.config.paths import local_user
from redea.session.commands import Prompt
from redea.views.status import Status, WaitingMessage


class Waiting:
    """The status's messages, corrected for what this terminal has done since that was fetched."""

    def __init__(self) -> None:
        # All by id. The status has only redacted texts, so those that were typed here are kept.
        self._typed: dict[str, str] = {}
        self._unlisted: dict[str, WaitingMessage] = {}  # sent since the status was fetched
        self.stored: set[str] = set()  # those of `_unlisted` that have reached the inbox
        self.withdrawn: set[str] = set()

    def add(self, prompt: Prompt) -> None:
        self._typed[prompt.id] = prompt.text
        self._unlisted[prompt.id] = WaitingMessage.of(prompt)

    def forget(self, ids: set[str]) -> None:
        """Stop tracking messages that had reached the inbox before the status was fetched."""
        self._unlisted = {name: x for name, x in self._unlisted.items() if name not in ids}
        self.stored -= ids

    def all(self, status: Status) -> list[WaitingMessage]:
        found = {message.id: message for message in status.messages} | self._unlisted
        return [message for name, message in found.items() if name not in self.withdrawn]

    def own(self, status: Status) -> list[WaitingMessage]:
        """Those that this user sent, from here or from elsewhere on this machine."""
        actor = None if status.remote else local_user()
        return [x for x in self.all(status) if x.id in self._typed or x.actor == actor]

    def has_typed_steer(self, status: Status) -> bool:
        """Whether a message that was typed here waits for the next step."""
        return any(x.id in self._typed and not x.queue for x in self.all(status))

    def text_of(self, message: WaitingMessage) -> str:
        return self._typed.get(message.id, message.text)
