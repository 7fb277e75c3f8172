"""The program of a worker process, which loads the extension files and serves calls to them.

It serves one request at a time, in its main thread. So killing it costs one call, and whatever a
file opened as it loaded (a SQLite connection, say) is used from the thread that opened it.
"""

import ast
import asyncio
import contextvars
import functools
import inspect
import itertools
import linecache
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from types import CodeType, ModuleType
from typing import Any

import msgspec

from redea.directors.contract import ApprovalAnswer, CheckResult, Director, FinishedCall
from redea.directors.hosting import consult, known_classes
from redea.errors import RedeaError, UsageError
from redea.extensions import messages as m
from redea.extensions.calling import Channel, perform
from redea.extensions.declare import HOOK_PARAMETERS, UserFunction, declaration_of, loading_file
from redea.extensions.exceptions import describe_error
from redea.extensions.settings import DECLARED_SETTINGS, SettingValues
from redea.session.events import Frame

_DEFAULT_DEADLINE = 300.0  # seconds, for a tool that sets none
_PACKAGE = "redea_extensions"  # each file becomes a module in this package


def main() -> None:
    _Worker(socket.socket(fileno=int(sys.argv.pop()))).serve()


class _Worker:
    """Reads requests from the session's socket, and answers each."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.input = connection, connection.makefile("rb")
        self.loop = asyncio.Runner()  # one for all calls, so a client made in one works in the next
        self._channel = _SocketChannel(self)
        self._files: _LoadedFiles

    def serve(self) -> None:
        self.socket.set_inheritable(False)
        signal.signal(signal.SIGTERM, lambda *_: self._channel.cancel())
        os.register_at_fork(after_in_child=self._after_fork)
        while line := self.input.readline():
            self._channel = _SocketChannel(self)
            try:
                reply = _encode(self._answer(msgspec.json.decode(line, type=m.Request)))
            except (Exception, SystemExit) as error:
                reply = _encode(m.Finished(describe_error(error), "error"))
            self._channel.close()
            self.socket.sendall(reply)

    def _after_fork(self) -> None:
        # A forked child that held the socket open would hide this process's death.
        os.dup2(os.open(os.devnull, os.O_RDWR), self.socket.fileno(), inheritable=False)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _answer(self, request: m.Request) -> m.Reply:
        channel = self._channel
        if isinstance(request, m.Load):
            self._files = _LoadedFiles(request)
            return self._files.catalog
        if isinstance(request, m.Invoke):
            return perform(self._files.functions[request.kind, request.name], request, channel)
        if (director := _director_classes().get(request.frame.name)) is None:
            raise UsageError(f"No extension file defines the Director {request.frame.name}.")
        turn = _TurnProxy(channel)
        return m.Ruled(channel.wait_for(consult(director, request.frame, request.hook, turn)))


def _encode(message: m.Message) -> bytes:
    """Encode a message as one line. A result that is too long loses its middle."""
    data = msgspec.json.encode(message)
    if len(data) >= m.MAX_MESSAGE_BYTES and isinstance(message, m.Finished) and message.text:
        text, keep = message.text, m.MAX_MESSAGE_BYTES // 16
        gap = f"\n[… {len(text) - 2 * keep:,} characters were not kept …]\n"
        message.text = text[:keep] + gap + text[-keep:]
        data = msgspec.json.encode(message)
    if len(data) >= m.MAX_MESSAGE_BYTES:
        raise RedeaError(f"It cannot send more than {m.MAX_MESSAGE_BYTES >> 20} MiB at once.")
    return data + b"\n"


class _SocketChannel(Channel):
    """One request's use of the socket. A thread that outlives the request can no longer send."""

    def __init__(self, worker: _Worker) -> None:
        super().__init__()
        self._worker, self._is_open = worker, True
        self._sending, self._asking = threading.Lock(), threading.Lock()

    def close(self) -> None:
        with self._asking, self._sending:
            self._is_open, self.cancelled = False, True

    def send(self, message: m.Interim) -> None:
        with self._sending:
            if self._is_open:
                self._worker.socket.sendall(_encode(message))

    def ask(self, question: m.Interim) -> m.Answer:
        with self._asking:
            if not self._is_open:
                raise RedeaError("The call that started this thread has ended.")
            self.send(question)
            return msgspec.json.decode(self._worker.input.readline(), type=m.Answer)

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        run = functools.partial(self._worker.loop.run, context=contextvars.copy_context())
        return self._wait_on(run, awaitable)


class _TurnProxy:
    """A Director's `Turn`. Each use asks the session, since running a check can change the rest."""

    prompt = property(lambda self: self._get(str, "prompt"))
    answer = property(lambda self: self._get(str, "answer"))
    steps = property(lambda self: self._get(int, "steps"))
    changes = property(lambda self: self._get(int, "changes"))
    jobs = property(lambda self: self._get(list[str], "jobs"))
    todos = property(lambda self: self._get(list[tuple[str, str]], "todos"))

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _get(self, kind: Any, member: str, *arguments: str) -> Any:
        return msgspec.convert(self._channel.ask(m.AskTurn(member, list(arguments))).value, kind)

    def recent(self) -> Iterator[Sequence[FinishedCall]]:
        for index in itertools.count():
            if (calls := self._get(list[FinishedCall] | None, "recent", str(index))) is None:
                return
            yield calls

    async def run(self, command: str) -> Any:
        return self._get(CheckResult, "run", command)

    async def ask(self, question: str) -> Any:
        return self._get(str, "ask", question)

    async def approve(self, summary: str, text: str) -> Any:
        return self._get(ApprovalAnswer, "approve", summary, text)


class _LoadedFiles:
    """Runs the extension files, and holds what they declare. Raises UsageError."""

    def __init__(self, load: m.Load) -> None:
        self.catalog = m.Catalog(siblings=load.siblings)
        self.functions: dict[tuple[str, str], UserFunction] = {}  # by kind and name
        self._importer = _SiblingImporter(load.siblings)
        sys.meta_path.insert(0, self._importer)
        sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
        for file in load.files:
            self._load(file)
        for declared in DECLARED_SETTINGS.values():
            SettingValues(load.settings)[declared]  # raises for a value of the wrong type
        self.catalog.settings = list(DECLARED_SETTINGS)
        self.catalog.director_classes = list(_director_classes())

    def _load(self, file: m.ExtensionFile) -> None:
        try:
            for declared in self._run(file):
                if isinstance(declared, Frame):
                    self._add_director(declared)
                elif all(other.callee.function != declared for other in self.functions.values()):
                    self._add_function(UserFunction(declared), file.scope)
        except (Exception, SystemExit) as error:
            problem = describe_error(error)
            if isinstance(error, ModuleNotFoundError):
                problem += f". Install it for {sys.executable}"
            raise UsageError(f"The extension {file.path} cannot be loaded: {problem}") from None

    def _run(self, file: m.ExtensionFile) -> list[Any]:
        """Run a file as a new module, and return its Directors and declared functions."""
        stem = re.sub(r"\W", "_", os.path.basename(file.path).removesuffix(".py"))
        while (name := f"{_PACKAGE}.{stem}") in sys.modules:
            stem += "_"
        module = sys.modules[name] = ModuleType(name)
        module.__file__, folder = file.path, os.path.dirname(file.path)
        with loading_file() as declared:
            exec(self._importer.compile(file.path, file.code, folder), vars(module))
        own = [one for one in declared if isinstance(one, Frame) or _is_function_of(name, one)]
        # What another module declares counts only if this one imports it by name.
        return own + [value for value in vars(module).values() if declaration_of(value)]

    def _add_director(self, frame: Frame) -> None:
        if any(other.name == frame.name for other in self.catalog.directors):
            raise UsageError(f"There is already a Director `{frame.name}`. Rename one of them.")
        self.catalog.directors.append(frame)

    def _add_function(self, function: UserFunction, scope: str) -> None:
        kind = function.declaration.kind
        while (kind, name := function.name) in self.functions:
            if kind not in HOOK_PARAMETERS:
                raise UsageError(
                    f"There is already a {kind} `{name}`. Rename one, or pass `name=`."
                )
            function.name += "'"  # nobody calls a hook by name, so two may share one
        self.functions[kind, name] = function
        self.catalog.functions.append(function.describe(scope, _DEFAULT_DEADLINE))


def _is_function_of(module: str, function: Any) -> bool:
    """Whether a function was defined in this module, and is not an unbound method."""
    return function.__module__ == module and "self" not in inspect.signature(function).parameters


def _director_classes() -> dict[str, type[Director]]:
    return {k.__name__: k for k in known_classes() if not k.__module__.startswith("redea.")}


class _SiblingImporter:
    """Finds the modules beside an extension file, but only those that its `import` statements name.

    Their folder is often the workspace, where the model writes. On `sys.path`, a file planted there
    could answer some library's optional import. For the same reason each source is read only once,
    and later workers get it from `sources`.
    """

    def __init__(self, sources: dict[str, bytes]) -> None:
        self.sources = sources
        self._folders: dict[str, str] = {}  # where to look for each top-level name

    def compile(self, path: str, code: bytes, folder: str) -> CodeType:
        """Compile a source, and allow the modules that it names to be imported from `folder`."""
        tree = compile(code, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        for name in _imported_names(tree):
            self._folders.setdefault(name.partition(".")[0], folder)
        # With no modification time, tracebacks and `inspect` never read the file again.
        linecache.cache[path] = len(code), None, decode_source(code).splitlines(True), path
        return compile(code, path, "exec", dont_inherit=True)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        folder = self._folders.get(top := name.partition(".")[0])
        if folder is None or (path is None and self._is_installed(name)):
            return None
        spec, prefix = PathFinder.find_spec(name, path or [folder]), os.path.join(folder, top)
        if spec is None or not (spec.origin or prefix).startswith(prefix):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SiblingLoader(name, spec.loader.path, folder, self)
        return spec

    def _is_installed(self, name: str) -> bool:
        return any(finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)


class _SiblingLoader(SourceFileLoader):
    """Loads a module from the source that was first read, and never from a `.pyc` file."""

    def __init__(self, name: str, path: str, folder: str, importer: _SiblingImporter) -> None:
        super().__init__(name, path)
        self._folder, self._importer = folder, importer

    def get_code(self, fullname: str | None) -> CodeType:
        sources = self._importer.sources
        if self.path not in sources:
            sources[self.path] = self.get_data(self.path)
        return self._importer.compile(self.path, sources[self.path], self._folder)


def _imported_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
