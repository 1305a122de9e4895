"""Tensors that ranks hold in parts. torch.distributed.checkpoint says which part goes where."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core import CheckpointError

# In a file's metadata. The first two are those of torch's own sharded safetensors.
PLACES, OFFSETS, WHOLES = "DCP_SHARDING_INFO", "saved_offsets", "wholes"

Part = tuple[Sequence[int], Tensor]  # with its offsets


def offsets_of(name: str, shard: Any) -> list[int] | None:
    """Nothing if this rank's part is empty, or a copy of an earlier rank's."""
    if any(placement.is_partial() for placement in shard.placements):
        raise CheckpointError(f"Cannot save {name}: its ranks' parts have yet to be summed.")
    places = zip(shard.placements, shard.device_mesh.get_coordinate(), strict=True)
    if any(how.is_replicate() and at for how, at in places) or not _torch.local(shard).numel():
        return None
    return list(shard.__create_chunk_list__()[0].offsets)


def in_parts(shape: Sequence[int], dtype: torch.dtype, parts: list[Part]) -> Tensor:
    """A tensor without elements that stands for the parts, for `fill`."""
    whole = torch.empty(shape, dtype=dtype, device="meta")
    is_inside = all(
        part.dtype == dtype and 0 <= begin <= size - length
        for offsets, part in parts
        for begin, length, size in zip(offsets, part.shape, shape, strict=True)
    )
    if not is_inside or sum(part.numel() for _, part in parts) != whole.numel():
        raise ValueError("the shards of a tensor do not make up the whole")
    vars(whole)["parts"] = parts
    return whole


def needs_filling(live: Any, saved: Any) -> bool:
    return isinstance(saved, Tensor) and (saved.is_meta or _torch.is_shard(live))


@torch.no_grad()
def fill(target: Any, saved: Tensor) -> Any:
    """Either may be whole or in parts. It reads only what this rank holds, and asks no other."""
    if _torch.is_shard(saved) or not needs_filling(target, saved):
        return target.copy_(saved)
    from torch.distributed.checkpoint import metadata, planner_helpers

    start = torch.Size([0] * saved.ndim)
    parts = {torch.Size(at): part for at, part in vars(saved).get("parts", [(start, saved)])}
    stored = metadata.TensorStorageMetadata(
        metadata.TensorProperties(saved.dtype),
        saved.shape,
        [metadata.ChunkStorageMetadata(at, part.shape) for at, part in parts.items()],
    )
    held = [metadata.ChunkStorageMetadata(start, target.shape)]
    if _torch.is_shard(target):
        held = target.__create_chunk_list__()
    for item in planner_helpers.create_read_items_for_chunk_list("", stored, held):
        source = parts[torch.Size(item.storage_index.offset or ())]
        place = _box(_torch.local(target), item.dest_offsets, item.lengths)
        place.copy_(_box(source, item.storage_offsets, item.lengths))
    return target


def _box(tensor: Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(offsets, lengths, strict=True))]


def joined(saved: Tensor) -> Tensor:
    return fill(torch.empty_like(saved, device="cpu"), saved) if saved.is_meta else saved


def sharded_like(shard: Any, saved: Tensor) -> Any:
    """One of another shape, such as Adafactor's sums, is whole on every rank."""
    if saved.shape == shard.shape:
        return fill(torch.empty_like(shard, dtype=saved.dtype), saved)
    return type(shard).from_local(joined(saved).to(shard.device, copy=True), shard.device_mesh)
