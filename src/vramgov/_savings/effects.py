"""Watches a block's Python code for effects beyond the block, which a second run would repeat."""

import dis
import functools
import io
import logging
import os
import queue
import socket
import sys
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch, dryrun
from .._state.attributes import Container, Contents, Slot
from .._state.forward_state import ALWAYS_COPIED_BYTES
from .._state.reach import Reach, is_library

_OUTPUTS = (io.IOBase, socket.socket, queue.SimpleQueue)
_FUNCTIONS = (print, open, os.write, os.system)
_CALLS = {logging.Logger.handle.__code__, queue.Queue.put.__code__, queue.Queue.get.__code__}
_PACKAGES = {"multiprocessing", "subprocess", "concurrent", "socket"}
_COMPILER = "torch._dynamo.convert_frame"  # too long to watch


@dataclass
class Surroundings:
    """What a block's code was seen to reach beyond the block."""

    containers: list[Container] = field(default_factory=list)
    tensors: list[weakref.ref[Tensor]] = field(default_factory=list)

    def versions(self) -> list[tuple[Tensor, int]]:
        alive = (one() for one in self.tensors)
        return [(one, _torch.version(one)) for one in alive if one is not None]


class _Names(NamedTuple):
    used: frozenset[str]
    stored: frozenset[str]
    rebinds_closure: bool


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> _Names:
    words = (one for one in code.co_consts if isinstance(one, str) and one.isidentifier())
    stores = [one for one in dis.get_instructions(code) if one.opname[:6] in ("STORE_", "DELETE")]
    return _Names(
        frozenset((*code.co_names, *words)),
        frozenset(one.argval for one in stores if one.opname.endswith(("_ATTR", "_GLOBAL"))),
        any(one.opname.endswith("_DEREF") and one.argval in code.co_freevars for one in stores),
    )


class Effects:
    """It sees each function before that runs, and notes what the function's names lead to."""

    def __init__(self, block: nn.Module, own: Contents, arguments: list[Any]) -> None:
        self.seconds = 0.0  # of its own, within the run
        self.mentions_data = False
        self._own_tensors = {id(one) for one in own.tensors}
        # What comes with one call is not kept for later ones.
        self._lasting, self._passing = Reach(own), Reach(own)
        self._lasting.add(block.modules())
        self._passing.add(arguments)
        self._ran: dict[int, CodeType] = {}  # by id, which is quicker than its hash
        self._nested: set[CodeType] = set()  # in code that has run, so its closure is new
        self._tensors: dict[int, tuple[Tensor, int, Tensor | None]] = {}
        self._arrays: dict[int, tuple[Any, int]] = {}
        self._is_seen = False
        self._note_values()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before: Any = sys.getprofile()
        if not (before is None or callable(before) or hasattr(before, "enable")):
            self._is_seen = True  # a profiler that could not be put back
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            self._is_seen |= sys.getprofile() != self._on_event
            sys.setprofile(before if callable(before) else None)
            if hasattr(before, "enable"):  # cProfile
                before.enable()

    def were_seen(self) -> bool:
        reaches = self._lasting, self._passing
        with _torch.unobserved():
            return (
                self._is_seen
                or any(one.has_hidden_state or one.snapshot.changed() for one in reaches)
                or any(_digest(one) != digest for one, digest in self._arrays.values())
                or any(
                    _torch.version(one) != version or (copy is not None and not _same(one, copy))
                    for one, version, copy in self._tensors.values()
                )
            )

    def surroundings(self) -> Surroundings:
        tensors = [one for one in self._lasting.tensors if id(one) in self._tensors]
        # Every name that was assigned to has an empty slot in every class, which is too many.
        containers = [
            one
            for one in self._lasting.snapshot.containers
            if not (isinstance(one, Slot) and isinstance(one.owner, type) and not one.read())
        ]
        return Surroundings(containers, [*map(weakref.ref, tensors)])

    @_torch.uncompiled
    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and id(frame.f_code) not in self._ran:
            began = time.thread_time()
            try:
                self._enter(frame)
            except Exception:  # an object that cannot be looked into may hide anything
                self._is_seen = True
            self.seconds += time.thread_time() - began
            if self._is_seen:
                sys.setprofile(None)
        elif event == "c_call":
            owner = type(getattr(function, "__self__", None))
            if function in _FUNCTIONS or issubclass(owner, _OUTPUTS):
                name = frame.f_globals.get("__name__")
                self._is_seen |= not is_library(name) or name in ("pathlib", "torch.serialization")

    def _enter(self, frame: FrameType) -> None:
        code, module_name = frame.f_code, str(frame.f_globals.get("__name__"))
        self._ran[id(code)] = code
        package = module_name.partition(".")[0]
        if package == "vramgov":
            return
        self._is_seen |= code in _CALLS or package in _PACKAGES or module_name == _COMPILER
        names = _names_in(code)
        self._lasting.add_names(names.used, names.stored)
        self._passing.add_names(names.used, names.stored)
        if not is_library(module_name):
            self.mentions_data |= "data" in code.co_names
            self._nested.update(one for one in code.co_consts if isinstance(one, CodeType))
            self._lasting.add_globals(frame.f_globals, names.used, names.stored)
            is_known = any(code in one.functions for one in (self._lasting, self._passing))
            if code.co_freevars and not is_known and code not in self._nested:
                self._is_seen |= names.rebinds_closure
                self._passing.add(map(frame.f_locals.get, code.co_freevars))
        self._note_values()

    def _note_values(self) -> None:
        for reach in self._lasting, self._passing:
            for one in reach.arrays:
                if id(one) not in self._arrays:
                    self._arrays[id(one)] = one, _digest(one)
            for one in reach.tensors:
                if id(one) not in self._tensors and id(one) not in self._own_tensors:
                    self._tensors[id(one)] = one, _torch.version(one), _copy_if_small(one)


def _copy_if_small(tensor: Tensor) -> Tensor | None:
    """Normalisation changes its statistics without a new version."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
    if not is_plain or tensor.nbytes > ALWAYS_COPIED_BYTES or (tensor.is_cuda and dryrun.active()):
        return None
    with _torch.unobserved():
        return tensor.to("cpu", copy=True)


def _same(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.shape == copy.shape and torch.allclose(tensor.cpu(), copy, 0, 0, equal_nan=True)


def _digest(values: Any) -> int:
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        values = values.tobytes()
    elif isinstance(values, np.ndarray):
        values = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return zlib.crc32(values)
