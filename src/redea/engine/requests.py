"""From state to the bytes of a request, for live runs and for replay alike."""

from collections.abc import Awaitable, Callable

import msgspec

from redea.inference.connect import open_encoder
from redea.inference.contract import Constraints, Encoder, Request
from redea.inference.profile import Profile
from redea.session.history import History, images_of, without_images
from redea.session.state import State


class Requests:
    """Keeps the encoder of the present epoch, and feeds it only the messages that are new."""

    def __init__(self, fetch: Callable[[str], Awaitable[bytes | None]]) -> None:
        self._fetch = fetch
        self._encoder: Encoder | None = None
        self._history: History | None = None  # a rewind replaces it
        self._revision = self._encoded = 0

    async def next(self, state: State) -> Request:
        history, epoch = state.history, state.epoch
        assert epoch is not None
        if not self._encoder or self._history is not history or self._revision != history.revision:
            profile = msgspec.convert(epoch.profile, Profile)
            self._encoder = open_encoder(profile, epoch.system, epoch.tools, state.nonce)
            self._history, self._revision, self._encoded = history, history.revision, 0
        messages, images = [], dict[str, bytes]()
        for message in history.messages[self._encoded :]:
            whole = True
            for image in images_of(message):
                if data := await self._fetch(image.blob):
                    images[image.blob] = data
                else:
                    whole = False
            messages.append(message if whole else without_images(message))
        self._encoder.extend(messages, images)
        self._encoded += len(messages)
        wish = state.direction.demand
        return self._encoder.request(Constraints(wish.tool, wish.schema) if wish else None)
