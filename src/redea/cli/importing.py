"""A short cut to redea's own bytecode.

A run imports 150 small modules before its first request, and Python's general search for them
takes a fifth of that time. This reads the same files with the same checks, and leaves whatever is
unusual, such as bytecode that is missing or stale, to Python.
"""

import marshal
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import MAGIC_NUMBER
from types import CodeType

_TOP = __file__.removesuffix("redea/cli/importing.py")


def install() -> None:
    if not (sys.flags.optimize or sys.pycache_prefix):
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("redea."):
            return None
        place = _TOP + name.replace(".", "/")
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
        with open(cached, "rb", buffering=0) as file:
            data = file.read()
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
