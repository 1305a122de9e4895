"""Joins what the pieces return into what the whole batch would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._batch.tree import Tree
from .._memory.transfers import to_device
from .recipe import Method, Refusal
from .trace import output_leaves, require_same_constants


class Outputs:
    def __init__(self, method: Method, samples: int) -> None:
        self._method = method
        self._samples = samples
        self._tree: Tree | None = None
        self._joined: list[Tensor] = []
        self._dtypes = method.output_dtypes

    def add(self, output: Any, rows: Sequence[int], weight: float | Tensor) -> None:
        tree, tensors, constants = output_leaves(output)
        tensors = [one.detach() for one in tensors]
        axes = self._method.output_axes
        if len(tensors) != len(axes):
            raise Refusal("the function returns other values for other samples")
        if self._tree is None:
            self._dtypes = self._dtypes or tuple(one.dtype for one in tensors)
            self._joined = [
                self._blank(*pair, len(rows)) for pair in zip(tensors, axes, strict=True)
            ]
            tree.replace(_leaves_with(tree, self._joined))
            self._tree, self._constants = tree, constants
        require_same_constants(constants, self._constants)

        for joined, tensor, axis in zip(self._joined, tensors, axes, strict=True):
            if axis >= 0:
                self._place(joined, tensor, axis, rows)
            elif joined.shape != tensor.shape:
                raise Refusal("the shape of an output depends on the samples")
            elif isinstance(weight, Tensor):  # a piece without targets returns NaN
                weight = to_device(weight, tensor.device)
                joined += tensor.where(weight != 0, 0) * weight
            elif weight:
                joined.add_(tensor, alpha=weight)

    def result(self) -> Any:
        if self._tree is None or self._dtypes is None:
            raise Refusal("no piece was run")
        final = [
            (one.round() if one.dtype == torch.float64 and not dtype.is_floating_point else one).to(
                dtype
            )
            for one, dtype in zip(self._joined, self._dtypes, strict=True)
        ]
        return self._tree.build(_leaves_with(self._tree, final))

    def _blank(self, tensor: Tensor, axis: int, rows: int) -> Tensor:
        if axis < 0:
            return torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float64))
        if axis >= tensor.ndim or tensor.shape[axis] % rows:
            raise Refusal("an output loses its dimension of samples in a small piece")
        shape = list(tensor.shape)
        shape[axis] = shape[axis] // rows * self._samples
        return tensor.new_empty(shape)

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


def _leaves_with(tree: Tree, tensors: list[Tensor]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in tree.leaves]
