"""The providers' APIs. Each has a module with an `Encoder` of requests and a `Reader` of streams.

- Codecs do no I/O.
- An encoder accepts any history, and makes a request that the provider accepts.
- A reader accepts any bytes, and ends with a `Reply` or a `ProviderError`.
"""
