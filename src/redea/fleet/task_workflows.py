"""Loads the `@redea.workflow` functions that a worker offers to tasks. These are not Temporal's."""

import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from redea.errors import RedeaError, UsageError
from redea.extensions.declare import loading_file
from redea.extensions.exceptions import describe_error
from redea.extensions.flow import Workflow, is_workflow
from redea.session.messages import Json


def load_workflows(paths: Iterable[str]) -> dict[str, Callable[..., Workflow]]:
    """The workflows that this worker offers, by name. They are its own files, never a task's."""
    offered: dict[str, Callable[..., Workflow]] = {}
    for path in paths:
        if not (found := _workflows_in(Path(path).expanduser().absolute())):
            raise UsageError(f"{path} has no function that is marked with @redea.workflow.")
        for one in found:
            if offered.setdefault(one.__name__, one) is not one:
                raise UsageError(f"Two workflows are called `{one.__name__}`. Rename one.")
    return offered


def _workflows_in(path: Path) -> list[Callable[..., Workflow]]:
    if not path.is_file():
        raise UsageError(f"fleet.workflows names {path}, which is no file.")
    sys.path.append(str(path.parent))
    try:
        with loading_file():  # so that it cannot start an agent
            names = runpy.run_path(str(path), run_name=f"redea_workflows_{path.stem}")
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} cannot be loaded: {describe_error(error)}") from None
    return list(filter(is_workflow, names.values()))


def bind_workflow(workflow: Callable[..., Workflow], arguments: Json) -> Workflow:
    try:
        return workflow(**arguments)
    except TypeError as error:
        name = workflow.__name__
        raise RedeaError(f"The workflow `{name}` was given wrong arguments: {error}.") from None
