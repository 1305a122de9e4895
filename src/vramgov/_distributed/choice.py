"""Finds how a model is spread over ranks."""

from typing import Any

from torch import nn

from .. import _torch
from .data_parallel import Team
from .ddp import Replicas
from .fsdp import Shards


def team_for(model: Any) -> Team | None:
    model = _torch.beneath_compile(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return Replicas(model)
    if isinstance(model, nn.Module) and any(map(_torch.is_fully_sharded, model.modules())):
        return Shards(model)
    return None
