"""Handles code that cannot run as it is on the dry-run GPU."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..._torch import Patch
from ..pickling import UNCOMPILED_NOTE

notes: dict[str, None] = {}  # on what has been met


def prepare() -> None:
    if importlib.util.find_spec("triton"):
        _skip_triton_kernels(importlib.import_module("triton"))
    Patch(torch, "compile", _uncompiled).install()
    Patch(nn.init, _torch.TRUNCATED_NORMAL, _drawn_once).install()


def _skip_triton_kernels(triton: Any) -> None:
    """A kernel works in tensors that torch has allocated, so its launch changes no figure."""
    for launcher in (triton.runtime.JITFunction, triton.runtime.Autotuner):
        launcher.run = lambda *args, **kwargs: None


def _uncompiled(compile_: Callable[..., Any]) -> Callable[..., Any]:
    """Libraries compile some functions in advance, so the note waits for a call."""

    def leave(model: Any = None, *, disable: bool = False, **options: Any) -> Any:
        if model is None:
            return functools.partial(leave, disable=disable)
        if disable:
            return model
        if isinstance(model, nn.Module):  # its wrapper has attributes that scripts rely on
            notes[UNCOMPILED_NOTE] = None
            torch.compiler.set_stance("force_eager")
            return compile_(model, backend="eager")

        @functools.wraps(model)
        def call(*args: Any, **kwargs: Any) -> Any:
            notes[UNCOMPILED_NOTE] = None
            return model(*args, **kwargs)

        return call

    return leave


def _drawn_once(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch draws again until no element is out of range, which a dry run never sees."""

    def fill_once(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not tensor.is_cuda:
            return fill(tensor, *args, **kwargs)
        with torch.no_grad():
            rejected = tensor.normal_() > 0
            return tensor.copy_(torch.where(rejected, torch.empty_like(tensor), tensor))

    return fill_once
