"""Importing libraries without what they import and a launch never uses.

Only these libraries are given stand-ins, each of which imports the real module when it is asked
for something that it does not know. Everyone else gets the real one, and a program that uses redea
as a library is left alone.
"""

import os
import sys
import typing
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

_UNUSED = (
    *("asyncio.sslproto", "ssl"),  # the transport has its own TLS
    *("inspect", "linecache", "locale", "msgspec.inspect", "textwrap", "traceback"),
)


class _StandIn(ModuleType):
    def __init__(self, name: str, **known: object) -> None:
        super().__init__(name)
        vars(self).update(known)

    def __getattr__(self, attribute: str) -> object:
        if attribute == "__path__":  # which `from ... import` asks of every module
            raise AttributeError(attribute)
        self.step_aside()
        return getattr(import_module(self.__name__), attribute)

    def step_aside(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def import_libraries() -> None:
    backported = ("get_type_hints", "NotRequired", "Required")
    stand_ins = [
        *map(_StandIn, _UNUSED),
        _StandIn("platform", system=lambda: os.uname().sysname),  # all that uuid asks
        # Python has no translations for argparse to find.
        _StandIn("gettext", gettext=str, ngettext=lambda one, more, n: one if n == 1 else more),
        # msgspec prefers the backport, which adds nothing that our types need.
        _StandIn("typing_extensions", **{name: vars(typing)[name] for name in backported}),
    ]
    _import(("subprocess", "msgspec", "asyncio", "argparse"), stand_ins)


def import_toolkit() -> None:
    def width(character: str) -> int:
        narrow = " " <= character <= "~" or character in "❯─·…"  # all that a first frame has
        return 1 if narrow else int(import_module("wcwidth").wcwidth(character))

    def no_keys() -> object:
        return import_module("prompt_toolkit.key_binding").KeyBindings()

    vi = dict.fromkeys(("load_vi_bindings", "load_vi_search_bindings"), no_keys)
    exported = dict.fromkeys(("PromptSession", "choice", "print_formatted_text", "prompt"))
    stand_ins = [
        _StandIn("wcwidth", wcwidth=width),
        _StandIn("prompt_toolkit.key_binding.bindings.vi", **vi),  # the terminal has no vi mode
        _StandIn("prompt_toolkit.shortcuts", **exported),
    ]
    _import(["prompt_toolkit"], stand_ins)


def _import(libraries: Sequence[str], stand_ins: Sequence[_StandIn]) -> None:
    stand_ins = [module for module in stand_ins if module.__name__ not in sys.modules]
    sys.modules.update({module.__name__: module for module in stand_ins})
    try:
        for name in libraries:
            import_module(name)
    finally:
        for module in stand_ins:
            module.step_aside()
    for module in stand_ins:
        package, _, name = module.__name__.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).setdefault(name, module)
