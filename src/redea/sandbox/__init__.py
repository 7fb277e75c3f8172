"""Runs the agent's commands and file operations in a sandbox.

Tools see only `contract.Sandbox`, which `client` implements on the host. It starts one small Python
program, the *stub* (`stub/`), and sends it requests over a `connection`. The stub confines itself
and then does the work. A backend (`backends/`) says where the stub runs and how it is confined.
`layout` decides which paths commands may see and change, and `network/` is their only way out.
`guard/` undoes their changes to files that would make something run outside the sandbox.

The rules:

- The host decides, and the stub only carries out. A command may have taken the stub over, so
  everything that it sends is limited in size and checked against a type.
- There is no silent fallback. A sandbox that cannot start is an error, and one that is weaker than
  usual says so in its `Probe`.
- Every denial names the setting that would allow it (`denials`).
- The rest of this package asks what one of the `backends` can do, and never which one it is.
"""
