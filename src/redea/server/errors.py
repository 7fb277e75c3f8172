"""The errors that the server sends. `remote` reads them too, and must not load the server."""

from msgspec import Struct

from redea.errors import RedeaError


class Problem(Struct):
    """The body of an error response."""

    error: str


class Refusal(RedeaError):
    """An error with its own HTTP status."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status
