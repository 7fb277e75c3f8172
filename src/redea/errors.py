"""Errors that are shown to a person as a message, never as a traceback."""


class RedeaError(Exception):
    """Something failed. The message names the cause and the remedy."""


class UsageError(RedeaError):
    """The arguments or settings are wrong, so trying again unchanged cannot help."""


def cause_of(error: OSError) -> str:
    """What the system said, with the file that it said it of, if any."""
    cause = error.strerror or str(error)
    return f"{cause} ({error.filename})" if error.filename else cause
