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
        idle, long = began - self.sent_at, profile.get("long_cache")
        is_kept = long and idle <= long["seconds"]
        repeated = min(self.tokens, tokens) if is_kept else 0
        lapsed = self.lapsed + (repeated if idle > (profile.get("cache_seconds") or 0) else 0)
        if not self.requests:
            # A cut can wait for a lapse and share its rewrite, so each one cancels a lapse.
            repeated, lapsed = 0, max(lapsed - tokens, 0)
        written = self.written + tokens - repeated
        return Cache(began, tokens, self.requests + 1, False, self.is_long, written, lapsed)
