"""Runs inside the sandbox, where it unpacks and calls what `remote.py` has packed.

Its source is sent there with each call, so it uses only the standard library of Python 3.9.
"""

from __future__ import annotations
import __future__

import ast
import importlib
import json
import marshal
import os
import re
import sys
import types
from pathlib import Path, PurePath
from typing import Any


def main(marker: str) -> None:
    """Run the program on standard input. The reply follows `marker`, after all that it prints."""
    program = json.loads(sys.stdin.readline(), object_hook=decode_path)
    out = os.fdopen(os.dup(1), "w")
    sys.path.insert(0, os.getcwd())
    try:
        reply = _encode_result(_call(program))
    except BaseException as error:
        reply = json.dumps({"kind": type(error).__name__, "message": str(error)})
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    out.write(f"{marker}{reply}\n")
    out.flush()
    os._exit(0)  # without waiting for threads that the function left running


def encode_path(value: Any) -> Any:
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    raise TypeError(f"{type(value).__name__} is not")  # callers say "must be JSON" before this


def decode_path(value: dict[str, Any]) -> Any:
    return Path(str(value["$path"])) if list(value) == ["$path"] else value


def _encode_result(value: Any) -> str:
    try:
        return json.dumps({"value": value}, default=encode_path)
    except TypeError as error:
        raise TypeError(f"the result must be JSON, and {error}") from None


def _call(program: Any) -> Any:
    names: dict[str, Any] = {"__name__": "remote", "__builtins__": __builtins__}
    for name, packed in program["names"].items():
        names[name] = _unpack(packed, names, tuple(program["python"]))
    value = names[program["name"]](*program["args"], **program["kwargs"])
    if isinstance(value, types.CoroutineType):
        import asyncio  # slow to import, and each remote call starts a new process

        return asyncio.run(value)
    return value


def _unpack(packed: Any, names: dict[str, Any], python: tuple[int, ...]) -> Any:
    """Rebuild a constant, a module, an imported name or a function, whose globals are `names`."""
    if "literal" in packed:
        return _literal(packed["literal"])
    if "module" in packed:
        module = importlib.import_module(packed["module"])
        for submodule in packed.get("submodules", ()):
            importlib.import_module(submodule)
        return getattr(module, packed["attribute"]) if "attribute" in packed else module
    if packed["source"]:
        defined: dict[str, Any] = {}
        flags = __future__.annotations.compiler_flag  # annotations may name what was not packed
        exec(compile(packed["source"], "<remote>", "exec", flags), names, defined)
        function = defined[packed["function"]]
    elif python == sys.version_info[:2]:  # it was typed at a prompt, so there is only bytecode
        function = types.FunctionType(marshal.loads(bytes.fromhex(packed["bytecode"])), names)
    else:
        raise RuntimeError("its source cannot be found. Define it in a file")
    function.__defaults__ = _literal(packed["defaults"])
    function.__kwdefaults__ = _literal(packed["kwdefaults"])
    return function


def _literal(packed: Any) -> Any:
    if isinstance(packed, dict):
        return re.compile(*ast.literal_eval(packed["pattern"]))
    return ast.literal_eval(packed) if isinstance(packed, str) else packed
