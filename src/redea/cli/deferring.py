"""Importing asyncio, msgspec and argparse without what they import and a launch never uses.

Only these libraries are given stand-ins, each of which imports the real module when it is first
used. Everyone else gets the real one, and a program that uses redea as a library is left alone.
"""

import os
import sys
from importlib import import_module
from types import ModuleType

_LIBRARIES = ("subprocess", "msgspec", "asyncio", "argparse")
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
    stand_ins = [
        *map(_StandIn, _UNUSED),
        _StandIn("platform", system=lambda: os.uname().sysname),  # all that uuid asks
        # Python has no translations for argparse to find.
        _StandIn("gettext", gettext=str, ngettext=lambda one, more, n: one if n == 1 else more),
    ]
    stand_ins = [module for module in stand_ins if module.__name__ not in sys.modules]
    sys.modules.update({module.__name__: module for module in stand_ins})
    # msgspec prefers the backport, which has nothing that our types need.
    backport = sys.modules.setdefault("typing_extensions", import_module("typing"))
    try:
        for name in _LIBRARIES:
            import_module(name)
    finally:
        if backport is sys.modules["typing"]:
            del sys.modules["typing_extensions"]
        for module in stand_ins:
            module.step_aside()
    for module in stand_ins:
        package, _, name = module.__name__.rpartition(".")
        if package:
            vars(sys.modules[package]).setdefault(name, module)
