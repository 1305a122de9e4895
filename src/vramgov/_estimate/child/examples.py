"""Makes a batch of any size from the inputs that came with a live module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._batch.tree import Tree
from ..._core import InvalidInput
from ..pickling import batched_tensors, samples_in
from .batches import ModelInputs


def from_example(
    model: nn.Module, example: Any, size: int, dtype: torch.dtype | None
) -> ModelInputs:
    """The example with `size` samples in each tensor that has as many as its first."""
    tree = Tree(example, "inputs")
    samples = samples_in(example)
    if size != samples:
        _require_batch_first(model, batched_tensors(example))

    def resized(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        leaf = leaf.to("cuda", dtype if leaf.is_floating_point() else None)
        if leaf.dim() == 0 or len(leaf) != samples or size == samples:
            return leaf
        return leaf[torch.arange(size, device="cuda") % samples]

    inputs = tree.build([resized(leaf) for leaf in tree.leaves])
    if isinstance(inputs, Mapping):
        return ModelInputs((), dict(inputs))
    return ModelInputs(tuple(inputs) if isinstance(inputs, tuple) else (inputs,), {})


def _require_batch_first(model: nn.Module, tensors: list[Tensor]) -> None:
    for module in model.modules():
        if getattr(module, "batch_first", True) is False:
            raise InvalidInput(
                f"the inputs cannot be resized: a {type(module).__name__} has batch_first=False. "
                "Give inputs of the full size, without batch_size."
            )
    first = tensors[0]
    for tensor in tensors:
        if (
            len(first) > 1
            and tensor.shape != first.shape
            and tensor.shape == (len(first), len(first))
        ):
            raise InvalidInput(
                f"the inputs cannot be resized: one is {len(tensor)}x{len(tensor)}, and may be "
                "a mask without a batch. Give inputs whose batch size differs from their other "
                "sizes."
            )
