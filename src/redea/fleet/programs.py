"""The users' workflows that a worker offers. They are the worker's own files, never a task's."""

import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from redea.errors import RedeaError, UsageError
from redea.extensions import declare, failures
from redea.extensions.flow import Workflow, is_workflow


class Programs:
    def __init__(self, paths: Iterable[str]) -> None:
        self._offered: dict[str, Callable[..., Workflow]] = {}
        for path in paths:
            if not (found := _load(Path(path).expanduser().absolute())):
                raise UsageError(f"{path} has no function that is marked with @redea.workflow.")
            for one in found:
                if self._offered.setdefault(one.__name__, one) is not one:
                    raise UsageError(f"Two workflows are called `{one.__name__}`. Rename one.")

    def bind(self, name: str, arguments: Mapping[str, Any]) -> Workflow:
        if name not in self._offered:
            known = ", ".join(self._offered) or "none"
            raise RedeaError(
                f"The worker has no workflow `{name}`. It has: {known}. "
                "Add its file to the workers' fleet.workflows, and resume."
            )
        try:
            return self._offered[name](**arguments)
        except TypeError as error:
            raise RedeaError(f"The workflow `{name}` was given wrong arguments: {error}.") from None


def _load(path: Path) -> list[Callable[..., Workflow]]:
    if not path.is_file():
        raise UsageError(f"fleet.workflows names {path}, which is no file.")
    sys.path.append(str(path.parent))
    declare.collectors.append([])  # while this is there, the file cannot start an agent
    try:
        names = runpy.run_path(str(path), run_name=f"redea_workflows_{path.stem}")
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} cannot be loaded: {failures.explain(error)}") from None
    finally:
        declare.collectors.pop()
    return list(filter(is_workflow, names.values()))
