"""Errors that are shown to a person as a message, never as a traceback."""

from typing import Literal

# What failed in a task's environment: the provider is down, its key is refused, the disk is full,
# the set-up lacks a program, or this machine cannot fetch from or push to the repository.
Fault = Literal["outage", "key", "disk", "program", "fetch", "push"]


class RedeaError(Exception):
    """Something failed. The message names the cause and the remedy."""


class UsageError(RedeaError):
    """The arguments or settings are wrong, so trying again unchanged cannot help."""


class EnvironmentFault(RedeaError):
    """The task is not at fault, and may succeed later or on another machine."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault: Fault = fault


def cause_of(error: OSError) -> str:
    """Return the system's message for an error, with the file that it concerns, if any."""
    cause = error.strerror or str(error)
    return f"{cause} ({error.filename})" if error.filename else cause
