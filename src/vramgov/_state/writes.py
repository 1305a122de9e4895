"""Sees the operators that write to tensors which are older than the call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .origin import Origin, is_parallel_wrapper, module_of, origin_of_frame
from .tensors import TensorCopies

_STATISTICS = ("running_mean", "running_var")  # which batch norm's schemas do not mark as written


class WriteWatcher:
    """`dispatch` is for a dispatch mode."""

    def __init__(self, copies: TensorCopies, on_generator: Callable[[Any], None]) -> None:
        self._copies = copies
        self._on_generator = on_generator
        self._new: set[int] = set()  # memory that was allocated within the call

    def dispatch(self, schema: _torch.Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        has_statistics = _STATISTICS[0] in schema.arguments and "backward" not in schema.name
        if schema.written or has_statistics or "generator" in schema.arguments:
            arguments = schema.bind(args, kwargs)
            if arguments.get("generator") is not None:
                self._on_generator(arguments["generator"])
            written = [*schema.written]
            if has_statistics and arguments.get("training", "no_training" not in schema.name):
                written += _STATISTICS
            for name in written:
                for tensor in _tensors(arguments.get(name)):
                    self._before_write(tensor, is_output=name == "out")
        result = schema.op(*args, **kwargs)
        if not (schema.written or schema.is_view):
            with _torch.without_function_modes():
                self._new.update(map(_torch.memory_id, _tensors(result)))
        return result

    def _before_write(self, tensor: Tensor, is_output: bool) -> None:
        with _torch.unobserved():
            if _torch.memory_id(tensor) in self._new:
                return
            # Gradients and compiled code's workspaces are not the user's state.
            is_reachable = bool(self._copies.sharing_memory_with(tensor))
            if not is_reachable and (is_output or _torch.in_backward()):
                return
            if not _is_wrappers_own():
                self._copies.before_write(tensor)


def _tensors(value: Any) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else (value,)
    return [item for item in values if isinstance(item, torch.Tensor)]


def _is_wrappers_own() -> bool:
    """FSDP fills the weights that it has gathered. A module beneath DDP is not DDP's."""
    for frame in _torch.frames():
        module = module_of(frame)
        if is_parallel_wrapper(module):
            return True
        is_plumbing = origin_of_frame(frame) in (Origin.RUNTIME, Origin.VRAMGOV)
        if not is_plumbing or module.startswith("torch.nn.modules"):
            break
    return False
