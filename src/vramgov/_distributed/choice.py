"""Finds how a model is spread over ranks."""

from typing import Any

from torch import nn

from .. import _torch
from .data_parallel import DataParallel
from .ddp import Ddp
from .fsdp import Fsdp


def data_parallel_of(model: Any) -> DataParallel | None:
    model = _torch.beneath_compile(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return Ddp(model)
    if isinstance(model, nn.Module) and any(map(_torch.is_fully_sharded, model.modules())):
        return Fsdp(model)
    return None
