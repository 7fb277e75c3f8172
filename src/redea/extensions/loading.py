"""Running extension files from given bytes, and gathering what they declare."""

import ast
import inspect
import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from types import CodeType, ModuleType
from typing import Any

from redea.directors.contract import Director
from redea.directors.hosting import known_classes
from redea.errors import UsageError
from redea.extensions import declare, failures
from redea.extensions.messages import Catalog, Load, Source
from redea.extensions.options import Values
from redea.extensions.signatures import Declared
from redea.session.events import Frame

DEADLINE = 300.0
_PACKAGE = "redea_extensions"


class Neighbours:
    """Imports the modules that lie beside an extension file.

    Their folder is often the workspace, where the model writes. So it is not on `sys.path`, where
    a planted file would answer some library's optional import, and a restart reads nothing anew.
    """

    def __init__(self, read: dict[str, bytes]) -> None:
        self.read = read
        self._folders: dict[str, str] = {}  # by the name that an import statement has

    def compile(self, path: str, code: bytes, folder: str) -> CodeType:
        tree = compile(code, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        for name in _imported(tree):
            self._folders.setdefault(name.partition(".")[0], folder)
        # With no time of change, tracebacks and `inspect` never read the file again.
        linecache.cache[path] = len(code), None, decode_source(code).splitlines(True), path
        return compile(code, path, "exec", dont_inherit=True)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        folder = self._folders.get(name.partition(".")[0])
        if folder is None or (path is None and _installed(name)):
            return None
        spec = PathFinder.find_spec(name, path or [folder])
        home = os.path.join(folder, name.partition(".")[0])
        if spec is None or not (spec.origin or home).startswith(home):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Pinned(name, spec.loader.path, folder, self)
        return spec


class _Pinned(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: str, neighbours: Neighbours) -> None:
        super().__init__(name, path)
        self._folder, self._neighbours = folder, neighbours

    def get_code(self, fullname: str | None) -> CodeType:
        read = self._neighbours.read
        if self.path not in read:
            read[self.path] = self.get_data(self.path)
        return self._neighbours.compile(self.path, read[self.path], self._folder)


def _installed(name: str) -> bool:
    others = (finder for finder in sys.meta_path if not isinstance(finder, Neighbours))
    return any(finder.find_spec(name, None) for finder in others)


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


class Loaded:
    """Everything that the files declare. Raises UsageError."""

    def __init__(self, load: Load) -> None:
        self._neighbours = Neighbours(load.neighbours)
        self.catalog = Catalog([], {}, {}, [], [], [], self._neighbours.read)
        self.functions: dict[tuple[str, str], Declared] = {}  # by kind and name
        self._seen: set[object] = set()
        sys.meta_path.insert(0, self._neighbours)
        sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
        for file in load.files:
            self._load(file)
        for option in declare.OPTIONS.values():
            Values(load.settings)[option]
        self.catalog.options = list(declare.OPTIONS)
        self.catalog.classes = list(self.classes())

    def classes(self) -> dict[str, type[Director]]:
        return {k.__name__: k for k in known_classes() if not k.__module__.startswith("redea.")}

    def _load(self, file: Source) -> None:
        try:
            for declared in self._run(file):
                if isinstance(declared, Frame):
                    self._stack(declared)
                elif declared not in self._seen:
                    self._seen.add(declared)
                    self._add(Declared(declared), file.scope)
        except (Exception, SystemExit) as error:
            problem = failures.explain(error)
            if isinstance(error, ModuleNotFoundError):
                problem += f". Install it for {sys.executable}"
            raise UsageError(f"The extension {file.path} cannot be loaded: {problem}") from None

    def _run(self, file: Source) -> list[Any]:
        stem = re.sub(r"\W", "_", os.path.basename(file.path).removesuffix(".py"))
        while (name := f"{_PACKAGE}.{stem}") in sys.modules:
            stem += "_"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file.path
        declare.collectors.append(made := list[Any]())
        try:
            folder = os.path.dirname(file.path)
            exec(self._neighbours.compile(file.path, file.code, folder), vars(module))
        finally:
            declare.collectors.pop()
        # What another module declares counts only if this one imports it by name.
        named = [value for value in vars(module).values() if declare.declaration_of(value)]
        return [
            *(one for one in made if isinstance(one, Frame) or _stands_in(one, name)),
            *named,
        ]

    def _stack(self, frame: Frame) -> None:
        if any(other.name == frame.name for other in self.catalog.directors):
            raise UsageError(f"There is already a Director `{frame.name}`. Rename one of them.")
        self.catalog.directors.append(frame)

    def _add(self, declared: Declared, scope: str) -> None:
        catalog, kind, name = self.catalog, declared.declaration.kind, declared.name
        if kind in ("before_call", "after_call"):
            while (kind, name) in self.functions:
                name += "'"
            catalog.hooks.setdefault(kind, []).append((name, scope))
        elif (kind, name) in self.functions:
            raise UsageError(f"There is already a {kind} `{name}`. Rename one, or pass `name=`.")
        elif kind == "tool":
            catalog.tools.append(declared.describe(scope, DEADLINE))
        else:
            catalog.commands[name] = declared.description.partition("\n")[0], scope
        self.functions[kind, name] = declared


def _stands_in(function: Any, module: str) -> bool:
    """Whether it is a function of this module, and not a method that lacks its object."""
    return function.__module__ == module and "self" not in inspect.signature(function).parameters
