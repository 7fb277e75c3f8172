"""The interactive terminal. It works through a `Client`, so its sessions may be local or a
server's.

`session` follows one session and sends it commands, `feed` turns its events into blocks, and
`screen` draws them. Finished output is printed once, into the scrollback, and only the last few
rows are redrawn. Text that others wrote passes through `rows.plain`, so it cannot control the
terminal.
"""
