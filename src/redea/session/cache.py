"""What a session's requests imply about the provider's prompt cache."""

from msgspec import Struct

from redea.session.messages import Json


class Cache(Struct, frozen=True):
    """The last accepted request, and the totals by which the cache's lifetime is chosen."""

    sent_at: float = 0.0  # when that request began
    tokens: int = 0  # its size
    requests: int = 0  # since earlier content last changed, so at 0 no message is cached
    restored: bool = False  # a compaction has been undone since that request
    is_long: bool = False  # requests ask for the provider's longer lifetime
    written: int = 0  # tokens that were written, whichever lifetime was asked for
    lapsed: int = 0  # tokens that only the longer lifetime keeps from being written again

    def lifetime(self, profile: Json) -> float | None:
        """Seconds for which an unused prefix stays cached, if that is known."""
        if (long := profile.get("long_cache")) and (self.is_long or profile.get("uses_long_cache")):
            return float(long["seconds"])
        return profile.get("cache_seconds")

    def is_cold(self, profile: Json, now: float) -> bool:
        """Whether a request that is sent now must write all its messages to the cache."""
        lifetime = self.lifetime(profile)
        return not self.requests or (lifetime is not None and now - self.sent_at > lifetime)

    def after_request(self, profile: Json, began: float, tokens: int) -> "Cache":
        """The cache after one more request of this many tokens."""
        idle, repeated = began - self.sent_at, min(self.tokens, tokens)
        long, lapsed, read = profile.get("long_cache"), 0, 0
        if long and idle <= long["seconds"]:
            if idle > (profile.get("cache_seconds") or 0):
                lapsed = repeated
            elif self.requests:
                read = repeated
        return Cache(
            began,
            tokens,
            self.requests + 1,
            is_long=self.is_long,
            written=self.written + tokens - lapsed - read,
            lapsed=self.lapsed + lapsed,
        )
