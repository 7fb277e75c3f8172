"""Talks to models: it finds what is known about one, encodes requests for it and reads its replies.

`catalog` turns a model's name into a `Profile`, and `connect` builds an `Encoder` and a `Model`
from that. `contract` has those interfaces.

- Differences between providers are data, in `data/*.toml`. No condition names a provider.
- A request is the previous request plus new bytes, so that the provider's cache holds. The same
  profile and history always encode to the same bytes; if that must change, raise
  `wire.ENCODER_VERSION`.
- Every failure is raised as a `ProviderError` with a typed cause. Nothing here retries.
"""
