"""Compact mode: bfloat16 weights that keep small updates, and Adam's state in 8 bits."""

from torch import nn
from torch.optim import Optimizer

from .._arguments import check_training, require_sizes
from . import adam, kernels, weights
from .state import state_bytes, step_bytes

__all__ = ["make_compact", "state_bytes", "step_bytes", "undo_compact"]


def make_compact(model: nn.Module, optimizer: Optimizer) -> None:
    """Converts the model and optimizer in place. If it raises, nothing has changed."""
    check_training(model, optimizer, None, None, None)
    require_sizes(model)
    adam.check(optimizer)
    for device in {
        parameter.device for group in optimizer.param_groups for parameter in group["params"]
    }:
        kernels.check(device)
    weights.narrow(model)
    adam.convert(optimizer)


def undo_compact(model: nn.Module, optimizer: Optimizer | None) -> None:
    """If memory runs out half way, another call finishes the work."""
    weights.restore(model)
    if optimizer is not None:
        adam.restore(optimizer)


def is_compact(optimizer: Optimizer | None) -> bool:
    return isinstance(optimizer, adam.CompactAdam)
