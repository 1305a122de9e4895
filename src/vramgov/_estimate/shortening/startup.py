"""Runs as Python starts. The script and the modules beside it are then compiled rewritten."""

import builtins
import linecache
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from . import hooks
from .rewriting import compile_rewritten, short_path

# Even when they are installed from a checkout.
_LIBRARIES = {
    *("vramgov", "torch", "torchvision", "transformers", "accelerate", "peft", "trl", "diffusers"),
    *("datasets", "timm", "lightning", "pytorch_lightning", "bitsandbytes", "numpy", "triton"),
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_waiting: defaultdict[str, list[Callable[[Any], None]]] = defaultdict(list)
_rewritten: set[str] = set()


def install() -> None:
    setattr(builtins, hooks.NAME, hooks)
    get_code, execute = SourceFileLoader.get_code, SourceFileLoader.exec_module

    def get_rewritten_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        is_installed = "-packages/" in loader.path or loader.path.startswith(_STANDARD_LIBRARY)
        if is_installed or name.partition(".")[0] in _LIBRARIES:
            return get_code(loader, name)
        return _rewrite(loader.get_data(loader.path), loader.path) or get_code(loader, name)

    def execute_and_tell(loader: SourceFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        for function in _waiting.pop(loader.name, ()):
            function(module)

    SourceFileLoader.get_code = get_rewritten_code  # type: ignore[method-assign, assignment]
    SourceFileLoader.exec_module = execute_and_tell  # type: ignore[method-assign, assignment]
    sys.setprofile(_replace_main)


def when_imported(name: str, function: Callable[[Any], None]) -> None:
    module = sys.modules.get(name)
    if module is None or getattr(module.__spec__, "_initializing", False):
        _waiting[name].append(function)
    else:
        function(module)


def script_line(frames: list[tuple[FrameType, int]]) -> str:
    """The innermost of them, which come outermost first, that is in the script's own code."""
    own = [(frame, line) for frame, line in frames if frame.f_code.co_filename in _rewritten]
    frame, line = (own or frames)[-1]
    return f"{short_path(frame.f_code.co_filename)}:{line}"


def _rewrite(source: bytes, path: str) -> CodeType | None:
    if b"numba" in source:  # which compiles bytecode
        return None
    try:
        code = compile_rewritten(source, path)
    except (SyntaxError, ValueError, RecursionError):  # Python then reports it in its own way
        return None
    _rewritten.add(path)
    return code


def _replace_main(frame: FrameType, event: str, argument: object) -> None:
    """Python compiles a file or a -c itself, so this runs ours in its place and then exits."""
    names, path = frame.f_globals, frame.f_code.co_filename
    if event != "call" or names is not vars(sys.modules["__main__"]):
        return
    sys.setprofile(None)
    if names.get("__spec__") is not None:  # -m has gone through the loader
        return
    if sys.argv[0] == "-c":
        text = sys.orig_argv[-len(sys.argv)]
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        code = _rewrite(text.encode(), path) if not text.startswith("-") else None
    else:
        code = _rewrite(Path(path).read_bytes(), path) if os.path.isfile(path) else None
    if code is not None:
        sys.call_tracing(exec, (code, names))
        raise SystemExit
