"""torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def ignored_by_ddp(model: DistributedDataParallel) -> set[str]:
    return set(model.parameters_to_ignore)


@contextmanager
def bypassed(model: DistributedDataParallel) -> Iterator[None]:
    """Its `forward` calls the module, and neither makes a collective nor prepares one."""
    stand_ins = {"_pre_forward": lambda *args, **kwargs: (args, kwargs), "_post_forward": _same}
    vars(model).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(model)[name]


def _same(value: Any) -> Any:
    return value


def broadcast_buffers(model: DistributedDataParallel) -> None:
    model.require_forward_param_sync = True
    if model.will_sync_module_buffers():
        model._sync_buffers()
    model.require_forward_param_sync = False


def count_of_collectives(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def beneath_compile(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)
