"""Stores sessions: their logs, inboxes and snapshots, and the blobs that their events refer to.

The rest of redea sees only `contract.Store`. `sqlite` implements it for one machine and `postgres`
for several. Both keep the same bytes (`records`), and one suite of tests runs against both.

The rules:

- A session has one writer at a time, its *owner*. Each new owner gets a higher fencing token, and a
  write with an older one is refused. Anyone may read a log, or send a command to its inbox.
- A write is atomic, and is on disk when it returns.
- Each record has its own checksum. A damaged one is read as a `Damaged` event, never skipped.
- A blob is stored before the event that refers to it. To keep it from the garbage collector in
  between, a process *pins* each blob that it stores or finds, until it has released its sessions.
- A large blob is a list of `chunks`, which are blobs too. Callers see only the whole.
- Snapshots and summaries are caches. One that is missing or damaged is rebuilt from the log.
- What one release stored, every later one must open. A store of a newer format is left untouched.
  A migration is one transaction, and an older process can then only finish the sessions it has.
"""
