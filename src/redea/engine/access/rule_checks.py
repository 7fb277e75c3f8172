"""Refuses the rules that are well formed, but would miss what they seem to name in this session."""

import os
import shutil
from collections.abc import Collection, Iterable

from redea.errors import UsageError
from redea.policy.grammar import misread_path


def refuse_misread_paths(
    rules: Iterable[str], workspace: str, tools: Collection[str], search_path: str
) -> None:
    """Raise for a rule that seems to be about a file of the workspace, and would not match it."""

    def kind_of(path: str) -> str:
        whole = os.path.join(workspace, path)
        if path in tools or shutil.which(path, path=search_path) or shutil.which(whole):
            return "program"
        return "folder" if os.path.isdir(whole) else "file" if os.path.exists(whole) else ""

    for rule in rules:
        if problem := misread_path(rule, kind_of):
            raise UsageError(problem)
