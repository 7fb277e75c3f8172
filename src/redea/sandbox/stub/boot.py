"""The first code that the stub's interpreter runs: it imports the rest from what the host sent."""

from __future__ import annotations

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class Importer:
    """Imports the modules that the host sent, as bytecode or as source. A package is empty."""

    def __init__(self, modules: dict[str, bytes | str]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        spec: type[ModuleSpec] = type(sys.__spec__)
        return spec(name, self, is_package=not self.modules[name])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        body = self.modules.pop(module.__name__)
        if isinstance(body, bytes):
            exec(marshal.loads(body), vars(module))
        elif body:
            exec(compile(body, module.__name__, "exec"), vars(module))


def boot(modules: dict[str, bytes | str]) -> None:
    sys.meta_path.insert(0, Importer(modules))
    from redea.sandbox.stub.main import main  # which only that importer can find

    main()
