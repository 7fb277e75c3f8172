"""The store in PostgreSQL, which several machines share. It needs the `fleet` extra.

`store` implements the contract. `database` runs its statements, and `heartbeat` shows others that
this process is alive. Blobs are in the database, or in a `bucket`.

The rules:

- Every write is one call of a function in `format-N.sql`, and is safe to repeat. So a statement is
  simply sent again after a lost connection or a restart of the server.
- No transaction waits for its client, so a paused process blocks nobody.
- No message holds a password or a key.
"""
