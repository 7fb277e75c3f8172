"""The one tool that each library peer is given."""

import subprocess


def bash(command: str) -> str:
    """Run a shell command."""
    printed = subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, text=True).stdout
    return printed or "Nothing was printed."
