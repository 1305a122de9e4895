"""Joins what the micro-batches hand back into what the whole batch would."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._batch.batch import Batch
from .._batch.tree import Tree
from .._memory.transfers import to_device
from .._trace.calls import Refusal
from .._trace.trace import Listing
from .function import Returned
from .generation import PaddingToken
from .spec import SplitSpec
from .tracer import take_apart


class Outputs:
    def __init__(self, spec: SplitSpec, batch: Batch) -> None:
        self._spec, self._samples, self._batch_leaves = spec, batch.samples, batch.tree.leaves
        self._joined: list[Tensor] = []
        self.padding = PaddingToken()
        # Python's own values are those of the whole batch's trace, if there is one.
        self._template: Tree | None = spec.template if spec.is_of_batch else None

    def add(
        self, returned: Returned, written: list[Tensor], rows: Sequence[int], weight: float | Tensor
    ) -> None:
        tree, tensors = take_apart(returned, written)
        tensors = [tensor.detach() for tensor in tensors]
        axes = self._spec.method.output_axes
        if len(tensors) != len(axes):
            raise Refusal("the function returns other values for other samples")
        if not self._spec.is_of_batch:
            self._require_same_values(tree)
        if not self._joined:
            pairs = zip(tensors, axes, strict=True)
            self._joined = [self._blank(tensor, axis, len(rows)) for tensor, axis in pairs]

        for index, (joined, tensor, axis) in enumerate(
            zip(self._joined, tensors, axes, strict=True)
        ):
            if axis >= 0:
                self._joined[index], tensor = self._equally_long(joined, tensor, axis)
                self._place(self._joined[index], tensor, axis, rows)
            elif joined.shape != tensor.shape:
                raise Refusal("the shape of an output depends on the samples")
            elif not (joined.is_floating_point() or joined.is_complex()):
                joined.copy_(tensor)
            elif isinstance(weight, Tensor):  # a micro-batch without targets returns NaN
                weight = to_device(weight, tensor.device)
                joined += tensor.where(weight != 0, 0) * weight
            elif weight:
                joined.add_(tensor, alpha=weight)

    def result(self) -> tuple[Returned, list[Tensor]]:
        """With the batch's tensors that were written to."""
        assert self._template is not None
        final = (
            (tensor.round() if _is_rounded(tensor, view.dtype) else tensor).to(view.dtype)
            for tensor, view in zip(self._joined, self._spec.outputs, strict=True)
        )
        leaves = [
            next(final) if leaf is Tensor else self._own(leaf) for leaf in self._template.leaves
        ]
        *returned, written = self._template.build(leaves)
        return Returned(*returned), written

    def _own(self, leaf: Any) -> Any:
        """The template serves many steps."""
        if type(leaf) is Listing:
            return self._batch_leaves[leaf.leaf]
        return copy.copy(leaf) if isinstance(leaf, list) else leaf

    def _require_same_values(self, tree: Tree) -> None:
        tree.replace([Tensor if isinstance(leaf, Tensor) else leaf for leaf in tree.leaves])
        self._template = self._template or tree
        if list(map(repr, tree.leaves)) != list(map(repr, self._template.leaves)):
            raise Refusal(
                "the function returns Python values that differ between micro-batches: return "
                "tensors instead"
            )

    def _blank(self, tensor: Tensor, axis: int, rows: int) -> Tensor:
        if axis < 0:
            # An integer that follows the samples has been scaled, and is no integer any more.
            if self._spec.is_of_batch and not (tensor.is_floating_point() or tensor.is_complex()):
                return torch.empty_like(tensor)
            return torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float64))
        if axis >= tensor.ndim or tensor.shape[axis] % rows:
            raise Refusal("an output loses its dimension of samples in a small micro-batch")
        shape = list(tensor.shape)
        shape[axis] = shape[axis] // rows * self._samples
        return tensor.new_empty(shape)

    def _equally_long(self, joined: Tensor, tensor: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Generated tokens."""
        token = self.padding.value
        if token is None or axis or (tensor.ndim, joined.ndim, tensor.dtype) != (2, 2, torch.long):
            return joined, tensor
        more = tensor.shape[1] - joined.shape[1]
        if more > 0:
            return functional.pad(joined, (0, more), value=token), tensor
        return joined, functional.pad(tensor, (0, -more), value=token) if more else tensor

    def _place(self, joined: Tensor, tensor: Tensor, axis: int, rows: Sequence[int]) -> None:
        target = joined.unflatten(axis, (self._samples, -1))
        expected = list(joined.shape)
        expected[axis] = target.shape[axis + 1] * len(rows)
        if list(tensor.shape) != expected:
            raise Refusal("the shape of an output depends on the samples")
        source = tensor.unflatten(axis, (len(rows), -1))
        if isinstance(rows, range):
            target.narrow(axis, rows.start, len(rows)).copy_(source)
        else:
            target.index_copy_(axis, to_device(torch.tensor(rows), joined.device), source)


def _is_rounded(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == torch.float64 and not (dtype.is_floating_point or dtype.is_complex)
