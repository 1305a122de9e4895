"""Finds the axes along which a batch's samples are padded."""

import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from .. import _core
from .._core import LeafKind
from .batch import Batch

_NARROWEST = 8


@dataclass(frozen=True)
class Axis:
    """Past a sample's length, each of the leaves holds only its fill."""

    leaves: tuple[int, ...]  # those whose second dimension it is
    fills: tuple[float, ...]
    leaf_kinds: tuple[LeafKind, ...]
    length_leaves: tuple[int, ...]  # those that hold `lengths`
    width: int
    elements_per_position: int
    lengths: list[int]

    @property
    def kind(self) -> Hashable:
        """All that a proof of trimming takes from the batch. NaN is to equal itself."""
        return self.leaves, repr(self.fills), self.leaf_kinds, self.length_leaves


def find_axes(batch: Batch) -> list[Axis]:
    """Waits for the GPU at most once, and only if the batch is there."""
    leaves = batch.tree.leaves
    groups: dict[int, list[int]] = defaultdict(list)
    for i in batch.tensors:
        if leaves[i].ndim > 1 and leaves[i].shape[1] >= _NARROWEST:
            groups[leaves[i].shape[1]].append(i)
    groups = {
        width: group
        for width, group in groups.items()
        if _may_be_padded([leaves[i] for i in group])
    }
    if not groups:
        return []

    grids = {i: _grid(leaves[i]) for group in groups.values() for i in group}
    counts = [i for i in batch.tensors if leaves[i].ndim == 1 and _is_whole_number(leaves[i])]
    host = _to_host(grids | {i: leaves[i] for i in counts})
    stated = {i: host[i].tolist() for i in counts}
    axes = (_find_axis(batch, group, [host[i] for i in group], stated) for group in groups.values())
    return [axis for axis in axes if axis]


def _find_axis(
    batch: Batch, group: list[int], grids: list[Tensor], stated: dict[int, list[int]]
) -> Axis | None:
    tensors = [batch.tree.leaves[i] for i in group]
    width = tensors[0].shape[1]
    padding = _core.find_padding(list(map(_locate, grids)), batch.samples, width)
    # An integer for each sample may state its length, and real data may end like padding.
    lengths = found = padding.lengths
    for counts in stated.values():
        if all(least <= count <= width for least, count in zip(found, counts, strict=True)):
            lengths = counts
            break
    fills = tuple(map(_number, padding.fills, grids))
    has_features = [tensor.ndim > 2 for tensor in tensors]
    if min(lengths) >= width - 1 or any(map(bool, compress(fills, has_features))):
        return None

    kinds = []
    for grid, fill, mask, is_features in zip(
        grids, fills, padding.masks, has_features, strict=True
    ):
        if is_features or mask is None or {fill, _number(mask.present, grid)} != {0, 1}:
            kinds.append(LeafKind.PADDED)
        else:
            kinds.append(
                LeafKind.SOLID_MASK if mask.is_solid and lengths == found else LeafKind.MASK
            )
    length_leaves = tuple(i for i, counts in stated.items() if counts == lengths)
    elements = sum(tensor.numel() for tensor in tensors) // (batch.samples * width)
    return Axis(tuple(group), fills, tuple(kinds), length_leaves, width, elements, lengths)


def _number(bits: int, grid: Tensor) -> float:
    if not bits:
        return 0.0
    data = bytearray(bits.to_bytes(grid.itemsize, sys.byteorder))
    return float(torch.frombuffer(data, dtype=grid.dtype))


def _is_whole_number(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def _may_be_padded(group: list[Tensor]) -> bool:
    """Tokens or a mask are needed: images and tables of floats are not worth scanning."""
    flat = [tensor for tensor in group if tensor.ndim == 2]
    if any(type(tensor) is not Tensor or tensor.is_complex() or tensor.is_meta for tensor in group):
        return False
    return any(map(_is_whole_number, flat)) or 0 < len(flat) < len(group)


def _grid(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.flatten(2).any(2)


def _locate(grid: Tensor) -> _core.Grid:
    size = grid.itemsize
    row_stride, column_stride = grid.stride()
    return _core.Grid(grid.data_ptr(), row_stride * size, column_stride * size, size)


def _to_host(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """Only a device's last copy waits, and those before it are done by then."""
    last = {tensor.device: i for i, tensor in tensors.items() if not tensor.is_cpu}.values()
    if not last:
        return tensors
    return {i: tensor.to("cpu", non_blocking=i not in last) for i, tensor in tensors.items()}
