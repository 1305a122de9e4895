"""Copies between the host and a GPU that stall neither, and still cannot race."""

import torch
from torch import Tensor

_reading_pinned: dict[torch.cuda.Stream, torch.cuda.Event] = {}


def to_device(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """A copy to the host has arrived when this returns. One to a GPU is ordered before its use, but
    it reads pinned memory later: call `finish_uploads` before the owner may change that."""
    is_upload = tensor.is_cpu and device.index is not None
    moved = tensor.to(device, non_blocking=is_upload, copy=copy)
    if is_upload and moved.is_cuda and tensor.is_pinned():
        stream = torch.cuda.current_stream(device)
        _reading_pinned[stream] = stream.record_event()
    return moved


def finish_uploads() -> None:
    """The work that was queued after the last upload keeps the GPU busy meanwhile."""
    while _reading_pinned:
        _reading_pinned.popitem()[1].synchronize()
