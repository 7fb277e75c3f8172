"""The one program inside the sandbox. It runs processes and file operations, and decides nothing.

The host sends these modules, `redea.checkouts` and `redea.globs` down a pipe to a fresh
interpreter, which may be on another machine. So they use only each other and the standard library
of Python 3.9.

Every import costs each sandbox time and memory. That is why they use the C modules behind `signal`,
`socket` and `ctypes`, import `typing` only for the type checker, and import what only some
sandboxes need where it is used.

`main` reads the host's plan, enters a `confinement`, and answers calls from `loop`. A
`supervisor` answers the system calls of commands. `wire` and `zones` are shared with the host.
"""
