"""The tools that read, search and change files, all through the sandbox."""
