"""Tells the files that make up a check from the code that it tests.

Watching the check cannot do that: it opens both kinds, and opens neither when they are cached or
deleted. So this goes by what the command runs, and by the names that test runners look for.
"""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from redea.policy.shell.analysis import analyse

_IN_TEST_FOLDER = r"(^|/)(tests?|specs?|__tests__|__snapshots__|testdata|e2e)/"
_TEST_FILE = r"(^|/)tests?[_.-][^/]*$|([_.-](tests?|spec)|[a-z]Tests?)\.\w+$|\.(bats|feature)$"
_EXPECTED_OUTPUT = r"(^|/)(expected|golden)\b[^/]*$|\.(snap|golden|expected)$"
# By program, the files that tell it what to run. Adding one changes the check as editing one does.
_RUNNER_FILES = {
    r"g?make": r"(GNUm|[Mm])akefile",
    r"just": r"[Jj]ustfile",
    r"npm|pnpm|yarn|bun": r"package\.json",
    r"tox|nox": r"tox\.ini|noxfile\.py",
}
# Those of test runners, which any script may start.
_TEST_SETTINGS = r"conftest\.py|pytest\.ini|(jest|vitest|playwright)\.config\.\w+|\.mocharc\.\w+"
_INTERPRETER = r"(ba|da|z)?sh|source|\.|python[\d.]*|node|tsx|ruby|perl|php|lua|Rscript"
# Programs that run no tests. The first group judges another's output or files.
_JUDGES = {"test", "[", "[[", "grep", "diff", "cmp"}
_INERT = _JUDGES | {"cd", "echo", "true", "false", "sleep", "ls", "cat", "exit"}


class Check:
    """The files of a shell command that starts in `workspace`. Paths are relative to that."""

    def __init__(self, command: str, workspace: str, exists: Callable[[str], bool]) -> None:
        analysis = analyse(command, workspace)
        commands = [found.words for found in analysis.commands if found.words]
        self._programs = {posixpath.basename(words[0]) for words in commands}
        # A test's id, as in `tests/a.py::test_b`, names its file.
        uses = (use.path.partition("::")[0] for use in analysis.uses)
        self._named = {posixpath.relpath(path, workspace) for path in uses}
        # The last word of `npm test` or `pytest -k test_a` is no path.
        paths = (path for path in self._named if posixpath.basename(path) != "test")
        self._named_tests = [p for p in paths if (_is_test(p) or _is_test(f"{p}/")) and exists(p)]
        # In `python app.py | grep 42` the script is what is tested, and not the test.
        is_judged = self._programs & _JUDGES or re.search(r"(^|\s)\[\[?\s", command)
        self._scripts = set() if is_judged else set(_scripts(commands))

    def is_steered_by(self, path: str) -> bool:
        """Whether the file says what the check does: a script that it runs, or a runner's file."""
        name = posixpath.basename(path)
        if name in self._scripts and (path in self._named or path == name):
            return True
        if self._programs - _INERT and re.fullmatch(_TEST_SETTINGS, name):
            return True
        return any(
            re.fullmatch(files, name) and any(re.fullmatch(runner, p) for p in self._programs)
            for runner, files in _RUNNER_FILES.items()
        )

    def runs_test(self, path: str) -> bool:
        """Whether the file is a test, or a test's data, that the check is taken to use."""
        if not _is_test(path):
            return False
        if any(f"{path}/".startswith(f"{named}/") for named in self._named_tests):
            return True
        # Tests that are named may use any helper or data, but no other test.
        is_other_test = self._named_tests and re.search(_TEST_FILE, path)
        return bool(self._programs - _INERT) and not is_other_test


def _is_test(path: str) -> bool:
    found = re.search(f"{_IN_TEST_FOLDER}|{_TEST_FILE}|{_EXPECTED_OUTPUT}", path)
    return bool(found) and "__pycache__/" not in path


def _scripts(commands: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the file name of each script that is run, by its path or by an interpreter."""
    for program, *arguments in commands:
        if re.fullmatch(_INTERPRETER, posixpath.basename(program)):
            operand = next((word for word in arguments if not word.startswith("-")), "")
            is_module = "-m" in arguments[: arguments.index(operand)] if operand else False
            yield f"{operand}.py" if is_module else posixpath.basename(operand)
        elif "/" in program:
            yield posixpath.basename(program)
