"""Works on stored sessions: `export`, `import`, `purge` and `gc`.

Each command has a module. They share `sessions`, which finds what belongs to a session, and
`blobs`, which knows the fields of events that refer to blobs.

The rules:

- Only this package rewrites or deletes events. It owns a session while it does, like any writer.
- Each step leaves the store consistent. After an interruption, the same command finishes the job.
- An archive is untrusted. It brings a conversation and files, but no settings, approvals or work.
- A new field of an event needs a case in `blobs` if it names a blob, and one in `importing` if it
  names a path or a session, or grants anything.
"""
