"""One call for many tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def add_one(counts: list[Tensor]) -> None:
    if counts and counts[0].is_cpu:  # where a number would be made a tensor for each
        torch._foreach_add_(counts, torch.ones((), device="cpu"), alpha=1)
    elif counts:
        torch._foreach_add_(counts, 1)


def copy(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(targets, list(sources))


def scale_each(tensors: list[Tensor], factor: Tensor | float) -> None:
    torch._foreach_mul_(tensors, factor)


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_add_(targets, sources)


def views_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """One after another from its start, with their shapes."""
    views: list[Tensor] = torch._C._nn.unflatten_dense_tensors(flat, tensors)
    return views
