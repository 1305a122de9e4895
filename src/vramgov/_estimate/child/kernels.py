"""Handles kernels that the dry-run GPU does not know: Triton's, compiled ones and RNNs."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ..._torch import Patch


def prepare(refuse: Callable[[str], NoReturn]) -> None:
    _refuse_rnns(refuse)
    if importlib.util.find_spec("triton"):
        _skip_triton_kernels(importlib.import_module("triton"))
    if "1" not in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE")):
        _refuse_compiled_code(refuse)


def _skip_triton_kernels(triton: Any) -> None:
    """A kernel works in tensors that torch has allocated, so its launch changes no figure."""
    for launcher in (triton.runtime.JITFunction, triton.runtime.Autotuner):
        launcher.run = lambda *args, **kwargs: None


def _refuse_rnns(refuse: Callable[[str], NoReturn]) -> None:
    def check(rnn: torch.nn.RNNBase) -> None:
        """In place of the first call to cuDNN, which an RNN makes when it reaches the device."""
        if torch.backends.cudnn.enabled and any(
            parameter.is_cuda for parameter in rnn.parameters()
        ):
            refuse(
                f"RNNs such as this {type(rnn).__name__} cannot be estimated: cuDNN sizes their "
                "memory on a real GPU. With torch.backends.cudnn.enabled = False they can."
            )

    Patch(torch.nn.RNNBase, "flatten_parameters", lambda _: check).install()


def _refuse_compiled_code(refuse: Callable[[str], NoReturn]) -> None:
    """Refuses a compiled function only when it is called: libraries compile some in advance."""

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(
            "torch.compile cannot be estimated: what it allocates depends on kernels that need a "
            "real GPU. Set TORCHDYNAMO_DISABLE=1 to estimate the job uncompiled."
        )

    def compile_later(model: Any = None, *, disable: bool = False, **options: Any) -> Any:
        if model is None:
            return lambda later: compile_later(later, disable=disable)
        if isinstance(model, torch.nn.Module) and not disable:
            stop()
        return model if disable else lambda *args, **kwargs: stop()

    Patch(torch, "compile", lambda _: compile_later).install()
