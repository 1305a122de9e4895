"""Finds the axes along which a batch's samples are padded."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from .. import _core
from .batch import Batch

_NARROWEST = 8


@dataclass(frozen=True)
class Axis:
    leaves: tuple[int, ...]  # those whose second dimension it is
    fills: tuple[int, ...]
    width: int
    elements_per_position: int
    lengths: list[int]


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
    axes = []
    for width, group in groups.items():
        fills, lengths = _core.find_padding([_locate(host[i]) for i in group], batch.samples, width)
        # An integer for each sample may state its length, and real data may look like padding.
        for stated in (host[i].tolist() for i in counts):
            if max(stated) <= width:
                lengths = list(map(max, lengths, stated))
        features_are_zero = not any(
            fill for i, fill in zip(group, fills, strict=True) if leaves[i].ndim > 2
        )
        if features_are_zero and min(lengths) < width - 1:
            elements = sum(leaves[i].numel() for i in group) // (batch.samples * width)
            axes.append(Axis(tuple(group), tuple(fills), width, elements, lengths))
    return axes


def _is_whole_number(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def _may_be_padded(group: list[Tensor]) -> bool:
    """Tokens or a mask are needed: images and tables of floats are not worth scanning."""
    flat = [tensor for tensor in group if tensor.ndim == 2]
    if any(type(one) is not Tensor or one.is_complex() or one.is_meta for one in group):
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
