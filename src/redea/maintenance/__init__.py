"""Works on stored sessions: `export`, `import`, `purge` and `gc`.

Each command has a module. They share `sessions`, which finds what belongs to a session, and
`blobs`, which finds the blobs that events refer to. `exporting` is helped by `archiving`,
`importing` by `sanitizing`, and `purging` by `secret` and `erasing`.

The rules:

- Only this package rewrites or deletes events. It owns a session while it does, like any writer.
- Each step leaves the store consistent. After an interruption, the same command finishes the job.
- An archive is untrusted. It brings a conversation and files, but no settings, approvals or work.
- What a field of an event holds is declared on its type (`session.fields`), and not listed here.
"""
