"""What a declared function takes, checked once, and the binding of values to it."""

import contextlib
import inspect
import json
import re
import typing
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_args

from redea.errors import UsageError
from redea.extensions import docstrings
from redea.extensions.declare import Context, Declaration, Effect, declaration_of, original
from redea.extensions.messages import Description
from redea.extensions.shapes import Shape
from redea.extensions.values import to_text
from redea.session.messages import Json, ToolSpec

_HOOK_TAKES = {
    "before_call": ("name", "arguments"),
    "after_call": ("name", "arguments", "result", "status"),
}


class _Unresolved(UsageError):
    """An annotation names something that does not exist, or not yet."""


class Callee:
    """A function that is handed values by name."""

    def __init__(self, function: Any, names: Mapping[str, Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise UsageError(f"Expected a function, and got {function!r}. Give options by name.")
        self.function, self._names, self._plain = function, names, original(function)
        self.label = str(getattr(function, "__name__", self._plain.__name__))
        if inspect.isgeneratorfunction(self._plain) or inspect.isasyncgenfunction(self._plain):
            raise UsageError(f"`{self.label}` is a generator. Use ctx.progress, and return once.")
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise UsageError(f"`{self.label}` has no signature. Wrap it in a function.") from None
        fixed = getattr(inspect.unwrap(function), "keywords", ())  # a partial's are not the model's
        self._all = [p for p in self._signature.parameters.values() if p.name not in fixed]
        for parameter in self._all:
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                raise UsageError(f"`{self.label}` cannot take `{parameter}`. Name each parameter.")
        self.parameters = {p.name: p for p in self._all if not self._is_context(p)}

    def _is_context(self, parameter: Parameter) -> bool:
        try:
            kind = self.resolve(parameter.annotation)
        except _Unresolved:  # perhaps imported only for type checkers
            return parameter.name == "ctx" or parameter.annotation in ("Context", "redea.Context")
        return parameter.name == "ctx" or kind is Context or Context in get_args(kind)

    def resolve(self, annotation: Any) -> Any:
        if annotation is Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        module = getattr(self._plain, "__globals__", {})
        try:
            return typing.get_type_hints(holder, module, self._names, include_extras=True)["it"]
        except Exception as error:
            raise _Unresolved(f"`{self.label}` has a bad annotation: {error}.") from None

    @property
    def returns(self) -> Any:
        return self.resolve(self._signature.return_annotation)

    def only(self, offered: Collection[str], role: str) -> "Callee":
        for name, parameter in self.parameters.items():
            if name not in offered and parameter.default is Parameter.empty:
                choices = ", ".join(["ctx", *offered])
                raise UsageError(f"{role} takes `{name}`, but may take only these: {choices}.")
        return self

    def __call__(self, ctx: Context, values: Mapping[str, Any]) -> Any:
        positional, named = [], {}
        for parameter in self._all:
            name = parameter.name
            value = values.get(name, parameter.default) if name in self.parameters else ctx
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[name] = value
        return self.function(*positional, **named)


class Declared:
    """A tool, command or hook. Raises UsageError for a mistake in it."""

    def __init__(self, function: Any, declaration: Declaration | None = None) -> None:
        self.declaration = declaration = declaration or declaration_of(function) or Declaration()
        self.callee = Callee(function, declaration.names)
        self.name = self.callee.label if declaration.name is None else declaration.name
        documented = function if inspect.isroutine(function) else original(function)
        self.description, self._notes = docstrings.parse(
            inspect.getdoc(documented), self.callee.parameters
        )
        if declaration.kind in _HOOK_TAKES:
            self.callee.only(_HOOK_TAKES[declaration.kind], f"The hook `{self.name}`")
        elif not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise UsageError(
                f"{self.name!r} cannot name a {declaration.kind}. "
                "Pass `name=` with up to 64 ASCII letters, digits, `_` and `-`."
            )
        if declaration.kind == "command" and len(self.callee.parameters) > 1:
            raise UsageError(f"The command `{self.name}` may take only `ctx` and its text.")
        self._check_options()
        self.reconcile = self._companion("reconcile", declaration.reconcile)
        self.key = self._companion("key", declaration.key)
        asks = declaration.approval
        self.approval = self._companion("approval", None if isinstance(asks, bool) else asks)
        self._shapes: dict[str, Shape] = {}
        self._defaults: dict[str, Callable[[], Any]] = {}
        if declaration.kind == "tool":
            for parameter in self.callee.parameters.values():
                self._learn(parameter)

    def _check_options(self) -> None:
        effect, deadline = self.declaration.effect, self.declaration.deadline
        if effect not in get_args(Effect):
            choices = ", ".join(get_args(Effect))
            raise UsageError(f"`{self.name}` has the effect {effect!r}. Choose from {choices}.")
        if (effect == "reconciled") != (self.declaration.reconcile is not None):
            raise UsageError(f'`{self.name}`: effect="reconciled" and `reconcile=` go together.')
        if deadline is not None and not (type(deadline) in (int, float) and deadline > 0):
            raise UsageError(f"The deadline of `{self.name}` must be a positive number of seconds.")

    def _companion(self, option: str, function: Any) -> Callee | None:
        if function is None:
            return None
        role = f"The `{option}` of `{self.name}`"
        if not callable(function):
            raise UsageError(f"{role} must be a function, not {function!r}.")
        return Callee(function, self.declaration.names).only(self.callee.parameters, role)

    def _learn(self, parameter: Parameter) -> None:
        name, default = parameter.name, parameter.default
        kind = self.callee.resolve(parameter.annotation)
        if type(default).__name__ == "FieldInfo":  # `count: int = pydantic.Field(3, gt=0)`
            kind = Annotated[kind, default]
            if not default.is_required():
                self._defaults[name] = lambda: default.get_default(call_default_factory=True)
        elif default is not Parameter.empty:
            self._defaults[name] = lambda: default
        try:
            self._shapes[name] = Shape(kind)
        except NameError as error:
            raise _Unresolved(f"`{self.name}` has a bad annotation: {error}.") from None
        except TypeError as error:
            raise UsageError(
                f"The model cannot supply `{name}` of `{self.name}`: {error}. Use JSON's types, "
                "a path, an enum, a dataclass, a TypedDict, or a msgspec or pydantic model."
            ) from None

    def describe(self, scope: str, deadline: float | None = None) -> Description:
        takes = tuple(self.reconcile.parameters) if self.reconcile else ()
        declared = self.declaration
        deadline = min(declared.deadline, 1e9) if declared.deadline else deadline
        return Description(self._spec(), declared.effect, deadline, takes, scope)

    def _spec(self) -> ToolSpec:
        properties: Json = {name: dict(shape.schema) for name, shape in self._shapes.items()}
        shared: Json = {}
        for name, schema in properties.items():
            shared |= schema.pop("$defs", {})
            if self._notes.get(name):
                schema["description"] = self._notes[name]
            default = self.callee.parameters[name].default
            if isinstance(default, str | int | float):
                schema["default"] = default if isinstance(default, str) else _plain(default)
        required = [name for name in properties if name not in self._defaults]
        whole = {"type": "object", "properties": properties, "required": required}
        return ToolSpec(self.name, self.description, whole | ({"$defs": shared} if shared else {}))

    def convert(self, given: Json, wanted: Collection[str]) -> dict[str, Any]:
        """The wanted arguments, as their types. Raises ValueError, naming all that is wrong."""
        problems = [f"there is no argument `{name}`" for name in given if name not in self._shapes]
        values = {}
        for name in filter(wanted.__contains__, self._shapes):
            try:
                if name in given:
                    values[name] = self._shapes[name].convert(given[name])
                elif name in self._defaults:
                    values[name] = self._defaults[name]()
                else:
                    problems.append(f"`{name}` is missing")
            except ValueError as error:
                problems.append(f"`{name}`: {str(error).replace('`$', f'`{name}')}")
        if problems:
            takes = ", ".join(self._shapes) or "no arguments"
            raise ValueError(f"{'; '.join(problems)}. Nothing ran. `{self.name}` takes: {takes}.")
        return values


def _plain(value: Any) -> Any:
    return json.loads(to_text(value))


def check(function: Any, declaration: Declaration) -> None:
    # A type may be defined further down the file. The check is made again before the tool is used.
    with contextlib.suppress(_Unresolved):
        Declared(function, declaration)
