"""The decorators and the `ctx` that users write against, and the inspection of what they decorate.

A decorator attaches a `Declaration` to a function. `UserFunction` checks it against the function's
signature, and derives the schema that the model is shown.
"""

import contextlib
import functools
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, Protocol, TypeVar, cast, get_args, overload

from msgspec import Struct

from redea.directors.contract import Director
from redea.directors.hosting import frame_of
from redea.errors import UsageError
from redea.extensions.messages import FunctionInfo, FunctionKind
from redea.extensions.settings import SettingValues
from redea.extensions.values import JsonType, to_text
from redea.session.events import EffectClass
from redea.session.messages import Json, ToolSpec

F = TypeVar("F", bound=Callable[..., Any])
D = TypeVar("D", bound=Director | type[Director])

HOOK_PARAMETERS = {
    "before_call": ("name", "arguments"),
    "after_call": ("name", "arguments", "result", "status"),
}
_files_loading: list[list[Any]] = []  # for each file that is loading, what it has declared


class Context(Protocol):
    """A call's view of its session. A parameter of this type, or named `ctx`, receives it."""

    @property
    def key(self) -> str:
        """The idempotency key, which every attempt at this call shares."""

    @property
    def state(self) -> dict[str, Any]:
        """JSON that is committed with the call's result, so it resumes, rewinds and forks."""

    @property
    def deps(self) -> Any:
        """What the program passed as `deps`, or None. It is never stored or shown to the model."""

    @property
    def session(self) -> str: ...

    @property
    def workspace(self) -> str: ...

    @property
    def settings(self) -> SettingValues:
        """The values under `ext`, by name or by what `redea.setting` returned."""

    @property
    def cancelled(self) -> bool:
        """True once the call was interrupted or overran its deadline, or its job was killed."""

    def progress(self, text: str) -> None:
        """Show watchers what the call is doing. The model sees it only from a job."""

    def view(self, type: str, **content: Any) -> None:
        """Attach JSON to the result, for clients to show. The model does not see it."""

    def background(self, message: str = "") -> None:
        """Give the call its result now, and run the rest of the function as a job."""


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    effect: EffectClass | None = None,
    reconcile: Callable[..., Any] | None = None,
    deadline: float | None = None,
    approval: bool | Callable[..., Any] = False,
    name: str | None = None,
    key: Callable[..., Any] | None = None,
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    effect: EffectClass | None = None,
    reconcile: Callable[..., Any] | None = None,
    deadline: float | None = None,
    approval: bool | Callable[..., Any] = False,
    name: str | None = None,
    key: Callable[..., Any] | None = None,
) -> Any:
    """Offer a function to the model. Its signature and docstring give the schema.

    Args:
        effect: What recovery may do with a call that has no result. "read" and "idempotent" run
            it again, "reconciled" asks `reconcile` first, and "opaque" (the default) never does.
        reconcile: Returns the result if the call landed, None if running it is safe, and raises
            if it cannot tell. It takes `ctx` and any of the tool's arguments, by name.
        deadline: Seconds that a call may take.
        approval: Whether a person must approve each call, or a function that says so.
        name: What the model calls it, if not the function's name.
        key: Derives `ctx.key` from the arguments, so that equal requests share it.
    """
    effect = effect or ("reconciled" if reconcile else "opaque")
    return _declare(function, Declaration("tool", name, effect, reconcile, deadline, approval, key))


@overload
def command(function: F, /) -> F: ...
@overload
def command(*, name: str | None = None) -> Callable[[F], F]: ...
def command(function: Any = None, /, *, name: str | None = None) -> Any:
    """Add a slash command. It may take the text after its name, and return a prompt."""
    return _declare(function, Declaration("command", name))


def before_call(function: F, /) -> F:
    """Run before each call, with any of `ctx`, `name` and `arguments`.

    Returning a reason refuses the call.
    """
    return cast(F, _declare(function, Declaration("before_call")))


def after_call(function: F, /) -> F:
    """Run after each call, with any of `ctx`, `name`, `arguments`, `result` and `status`.

    Returning text replaces the result.
    """
    return cast(F, _declare(function, Declaration("after_call")))


def director(director: D, /) -> D:
    """Put a Director, or one of this class, on the stack of a session that loads this file."""
    instance: object = director
    if isinstance(director, type) and issubclass(director, Director):
        try:
            inspect.signature(director).bind()
        except TypeError:
            example = f"redea.director({director.__name__}(...))"
            raise UsageError(f"{director.__name__} needs arguments. Write `{example}`.") from None
        instance = director()
    if not isinstance(instance, Director):
        raise UsageError(f"redea.director takes a subclass of redea.Director, not {director!r}.")
    _collect(frame_of(instance))
    return director


class Declaration(Struct):
    """The options that a decorator was given. The defaults describe an undecorated function."""

    kind: FunctionKind = "tool"
    name: str | None = None
    effect: EffectClass = "opaque"
    reconcile: Callable[..., Any] | None = None
    deadline: float | None = None
    approval: bool | Callable[..., Any] = False
    key: Callable[..., Any] | None = None
    local_names: Mapping[str, Any] = {}  # the declaring function's locals, for annotations


def declaration_of(function: object) -> Declaration | None:
    found = getattr(function, "__redea__", None) if inspect.isroutine(function) else None
    return found if isinstance(found, Declaration) else None


def _declare(function: Any, declaration: Declaration) -> Any:
    """Decorate a function, or return the decorator if `function` is None."""
    caller = sys._getframe(2)
    if caller.f_locals is not caller.f_globals:
        declaration.local_names = dict(caller.f_locals)

    def decorate(function: Any) -> Any:
        # A type may be defined further down the file. The check is repeated before the first use.
        with contextlib.suppress(_BadAnnotation):
            UserFunction(function, declaration)
        # The function itself is not marked: it may be a bound method, or be declared twice.
        marked = _wrap(function)
        marked.__redea__ = declaration
        _collect(marked)
        return marked

    return decorate if function is None else decorate(function)


def _wrap(function: Callable[..., Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


@contextlib.contextmanager
def loading_file() -> Iterator[list[Any]]:
    """Collect the functions and Directors that a user's file declares while the block runs it."""
    _files_loading.append([])
    try:
        yield _files_loading[-1]
    finally:
        _files_loading.pop()


def refuse_while_loading() -> None:
    """Stop a file from starting an agent as it loads, which every new worker would repeat."""
    if _files_loading:
        raise UsageError('Put what starts an agent under `if __name__ == "__main__":`.')


def _collect(declared: object) -> None:
    if _files_loading:
        _files_loading[-1].append(declared)


class UserFunction:
    """A tool, slash command or hook. Raises UsageError for a mistake in its declaration."""

    def __init__(self, function: Any, declaration: Declaration | None = None) -> None:
        self.declaration = declaration = declaration or declaration_of(function) or Declaration()
        self.callee = Callee(function, declaration.local_names)
        self.name = self.callee.name if declaration.name is None else declaration.name
        self._check_declaration()
        self.reconcile = self._callback("reconcile", declaration.reconcile)
        self.key = self._callback("key", declaration.key)
        approval = declaration.approval
        self.approval = self._callback("approval", None if isinstance(approval, bool) else approval)
        self._types: dict[str, JsonType] = {}
        self._defaults: dict[str, Callable[[], Any]] = {}
        if declaration.kind == "tool":
            for parameter in self.callee.parameters.values():
                self._add_parameter(parameter)

    def _check_declaration(self) -> None:
        declaration = self.declaration
        kind, effect, deadline = declaration.kind, declaration.effect, declaration.deadline
        if kind in HOOK_PARAMETERS:
            self.callee.check_takes_only(HOOK_PARAMETERS[kind], f"The hook `{self.name}`")
        elif not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise UsageError(
                f"{self.name!r} cannot name a {kind}. "
                "Pass `name=` with up to 64 ASCII letters, digits, `_` and `-`."
            )
        if kind == "command" and len(self.callee.parameters) > 1:
            raise UsageError(f"The command `{self.name}` may take only `ctx` and its text.")
        if effect not in get_args(EffectClass):
            choices = ", ".join(get_args(EffectClass))
            raise UsageError(f"`{self.name}` has the effect {effect!r}. Choose from {choices}.")
        if (effect == "reconciled") != (declaration.reconcile is not None):
            raise UsageError(f'`{self.name}`: effect="reconciled" and `reconcile=` go together.')
        if deadline is not None and not (type(deadline) in (int, float) and deadline > 0):
            raise UsageError(f"The deadline of `{self.name}` must be a positive number of seconds.")

    def _callback(self, option: str, function: Any) -> "Callee | None":
        """Check the function that was given as `reconcile`, `key` or `approval`, if any."""
        if function is None:
            return None
        subject = f"The `{option}` of `{self.name}`"
        if not callable(function):
            raise UsageError(f"{subject} must be a function, not {function!r}.")
        callee = Callee(function, self.declaration.local_names)
        callee.check_takes_only(self.callee.parameters, subject)
        return callee

    def _add_parameter(self, parameter: Parameter) -> None:
        name, default = parameter.name, parameter.default
        kind = self.callee.resolve(parameter.annotation)
        if type(default).__name__ == "FieldInfo":  # `count: int = pydantic.Field(3, gt=0)`
            kind = Annotated[kind, default]
            if not default.is_required():
                self._defaults[name] = lambda: default.get_default(call_default_factory=True)
        elif default is not Parameter.empty:
            self._defaults[name] = lambda: default
        try:
            self._types[name] = JsonType(kind)
        except NameError as error:
            raise _BadAnnotation(f"`{self.name}` has a bad annotation: {error}.") from None
        except TypeError as error:
            raise UsageError(
                f"The model cannot supply `{name}` of `{self.name}`: {error}. Use JSON's types, "
                "a path, an enum, a dataclass, a TypedDict, or a msgspec or pydantic model."
            ) from None

    def describe(self, scope: str, default_deadline: float | None = None) -> FunctionInfo:
        declared = self.declaration
        # JSON has no infinity.
        deadline = min(declared.deadline, 1e9) if declared.deadline else default_deadline
        takes = tuple(self.reconcile.parameters) if self.reconcile else ()
        return FunctionInfo(declared.kind, self._spec(), scope, declared.effect, deadline, takes)

    def _spec(self) -> ToolSpec:
        function, parameters = self.callee.function, self.callee.parameters
        documented = function if inspect.isroutine(function) else underlying_function(function)
        description, notes = _parse_docstring(inspect.getdoc(documented) or "", parameters)
        properties: Json = {name: dict(kind.schema) for name, kind in self._types.items()}
        shared: Json = {}
        for name, schema in properties.items():
            shared |= schema.pop("$defs", {})
            if notes.get(name):
                schema["description"] = notes[name]
            if isinstance(default := parameters[name].default, str):
                schema["default"] = default
            elif isinstance(default, int | float):
                schema["default"] = json.loads(to_text(default))  # it may be an enum, or infinite
        required = [name for name in properties if name not in self._defaults]
        whole = {"type": "object", "properties": properties, "required": required}
        return ToolSpec(self.name, description, whole | ({"$defs": shared} if shared else {}))

    def convert(self, given: Json, wanted: Collection[str]) -> dict[str, Any]:
        """Return the wanted arguments as their types. Raises ValueError, naming every problem."""
        problems = [f"there is no argument `{name}`" for name in given if name not in self._types]
        values = {}
        for name in filter(wanted.__contains__, self._types):
            try:
                if name in given:
                    values[name] = self._types[name].convert(given[name])
                elif name in self._defaults:
                    values[name] = self._defaults[name]()
                else:
                    problems.append(f"`{name}` is missing")
            except ValueError as error:
                problems.append(f"`{name}`: {str(error).replace('`$', f'`{name}')}")
        if problems:
            takes = ", ".join(self._types) or "no arguments"
            raise ValueError(f"{'; '.join(problems)}. Nothing ran. `{self.name}` takes: {takes}.")
        return values


class Callee:
    """Calls a user's function with `ctx` and whichever of the available values it names."""

    def __init__(self, function: Any, local_names: Mapping[str, Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise UsageError(f"Expected a function, and got {function!r}. Give options by name.")
        plain = underlying_function(function)
        self.function, self.name = function, str(getattr(function, "__name__", plain.__name__))
        self._namespaces = getattr(plain, "__globals__", {}), local_names
        if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise UsageError(f"`{self.name}` is a generator. Use ctx.progress, and return once.")
        try:
            self.signature = inspect.signature(function)
        except ValueError:
            raise UsageError(f"`{self.name}` has no signature. Wrap it in a function.") from None
        fixed = getattr(inspect.unwrap(function), "keywords", ())  # by a `functools.partial`
        self._unbound = [p for p in self.signature.parameters.values() if p.name not in fixed]
        for parameter in self._unbound:
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                raise UsageError(f"`{self.name}` cannot take `{parameter}`. Name each parameter.")
        self.parameters = {p.name: p for p in self._unbound if not self._is_context(p)}

    def _is_context(self, parameter: Parameter) -> bool:
        try:
            kind = self.resolve(parameter.annotation)
        except _BadAnnotation:  # perhaps it is imported only for type checkers
            return parameter.name == "ctx" or parameter.annotation in ("Context", "redea.Context")
        return parameter.name == "ctx" or kind is Context or Context in get_args(kind)

    def resolve(self, annotation: Any) -> Any:
        """Return the type that one of the function's annotations names, even in a string."""
        if annotation is Parameter.empty:
            return Any
        annotated = SimpleNamespace(__annotations__={"it": annotation})
        try:
            return typing.get_type_hints(annotated, *self._namespaces, include_extras=True)["it"]
        except Exception as error:
            raise _BadAnnotation(f"`{self.name}` has a bad annotation: {error}.") from None

    def check_takes_only(self, available: Collection[str], subject: str) -> None:
        for name, parameter in self.parameters.items():
            if name not in available and parameter.default is Parameter.empty:
                choices = ", ".join(["ctx", *available])
                raise UsageError(f"{subject} takes `{name}`, but may take only these: {choices}.")

    def __call__(self, ctx: Context, values: Mapping[str, Any]) -> Any:
        positional, named = [], {}
        for parameter in self._unbound:
            name = parameter.name
            value = values.get(name, parameter.default) if name in self.parameters else ctx
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[name] = value
        return self.function(*positional, **named)


class _BadAnnotation(UsageError):
    """An annotation names something that does not exist, or not yet."""


def underlying_function(function: Any) -> Any:
    """Return the plain function behind wrappers, partials, methods and callable objects."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return underlying_function(function.func)
    if inspect.ismethod(function):
        return underlying_function(function.__func__)
    return function if inspect.isroutine(function) else underlying_function(type(function).__call__)


_SECTION_HEADING = (
    r"(?m)^(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments)(?::|\n-{3,})[ \t]*\n"
)
_GOOGLE_NOTE = r"(?s)(\w+)(?: *\(.*?\))? *:(.*)"
_NUMPY_NOTE = r"(?s)(\w+)[^\n]*(.*)"
_SPHINX_NOTE = r"(?m)^:(param|type) (?:[^:\n]* )?(\w+):(.*(?:\n[ \t]+.*)*)\n?"


def _parse_docstring(docstring: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """Cut Google, NumPy or Sphinx parameter notes out of a docstring. Return the rest, and them.

    The rest is kept word for word, since the model must read it. docstring-parser drops prose that
    follows the parameters, and sections that it does not know, such as "Note:".
    """
    text = inspect.cleandoc(docstring)
    notes = {name: note for tag, name, note in re.findall(_SPHINX_NOTE, text) if tag == "param"}
    text = re.sub(_SPHINX_NOTE, "", text)
    while heading := re.search(_SECTION_HEADING, text):
        pattern = _NUMPY_NOTE if "---" in heading[0] else _GOOGLE_NOTE
        rest = text[heading.end() :]
        indent = re.findall(r"^\n*([ \t]*)", rest)[0]
        entry = rf"\n*{indent}(\S.*(?:\n+{indent}[ \t]+.*)*)\n?"  # a line, and those indented below
        while (found := re.match(entry, rest)) and (parts := re.match(pattern, found[1])):
            if not indent and parts[1] not in parameters:  # the next section has begun
                break
            notes[parts[1]], rest = parts[2], rest[found.end() :]
        text = text[: heading.start()] + rest.lstrip("\n")
    return text.strip(), {name: " ".join(note.split()) for name, note in notes.items()}
