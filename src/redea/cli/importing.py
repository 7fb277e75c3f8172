"""A short cut to the bytecode of redea and of the libraries that it starts with.

A run imports 250 small modules before its first request, and Python's general search for them
takes a fifth of that time. This reads the same files with the same checks, and leaves whatever is
unusual, such as bytecode that is missing or stale, to Python.
"""

import marshal
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import MAGIC_NUMBER
from types import CodeType

_STANDARD = [os.path.dirname(getattr(os, "__file__", None) or "")]
# No compiled module stands beside a source file of these, which Python would prefer.
_PLAIN = {"redea", "msgspec", "prompt_toolkit", "rich", "wcwidth", *sys.stdlib_module_names}


def install() -> None:
    if not (sys.flags.optimize or sys.pycache_prefix):
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        folders = _STANDARD if name in sys.stdlib_module_names else path
        if not (folders and folders[0] and name.partition(".")[0] in _PLAIN):
            return None
        place = f"{folders[0]}/{name.rpartition('.')[2]}"
        if spec := _spec(name, *place.rsplit("/", 1)):
            return spec
        if spec := _spec(name, place, "__init__"):
            spec.submodule_search_locations = [place]
        return spec


def _spec(name: str, folder: str, stem: str) -> ModuleSpec | None:
    source = f"{folder}/{stem}.py"
    cached = f"{folder}/__pycache__/{stem}.{sys.implementation.cache_tag}.pyc"
    try:
        info = os.stat(source)
        file = os.open(cached, os.O_RDONLY)
        try:
            data = os.read(file, os.fstat(file).st_size)
        finally:
            os.close(file)
    except OSError:
        return None
    stamp = int(info.st_mtime) & 0xFFFFFFFF | info.st_size << 32  # the header of PEP 552
    if not data.startswith(MAGIC_NUMBER + bytes(4) + stamp.to_bytes(8, "little")):
        return None
    loader = _Loader(name, source)
    spec = ModuleSpec(name, loader, origin=source)
    loader.bytecode, spec.cached, spec.has_location = data[16:], cached, True
    return spec


class _Loader(SourceFileLoader):
    bytecode = b""

    def get_code(self, fullname: str) -> CodeType | None:
        data, self.bytecode = self.bytecode, b""
        code: CodeType | None = marshal.loads(data) if data else None
        # Python mends the file's name in code that was compiled somewhere else.
        return code if code and code.co_filename == self.path else super().get_code(fullname)
