"""Records git's own data, and puts it back.

- `repositories` is the entry point for reading, which `reading` does for one git folder.
- `writing` puts recorded entries back, through `refs` and `folder`.
- `objects` holds a repository's packs and loose objects in a folder of redea's, and reads them.
- `conversion` gives files the form in which git stores them, for a patch.
- `program` runs git on the host.

A command can write a repository's config, and git runs what the config names. So git on the host
is never pointed at the user's repository, only at a temporary one of redea's own.
"""
