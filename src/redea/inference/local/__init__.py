"""The embedded model: llama.cpp in a worker process, which also fetches and converts weights.

- `model` runs in redea's process, and reaches the worker over loopback HTTP with a random key.
- Only the worker loads the heavy libraries. `hub` and `convert` are imported only when the weights
  are not cached yet.
- A file in the cache is whole or absent, so the worker can be killed at any time.
"""
